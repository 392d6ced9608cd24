"""What a build does not need, neither it nor its children import."""

import os
import subprocess
import sys

import onnx
from onnx_sources import CNN, model_of

# Each process of the build notes its modules as they load, since a child may be killed.
SPY = """import sys
def note(event, arguments):
    if event == "import":
        with open({log!r}, "a") as log:
            log.write(arguments[0] + "\\n")
sys.addaudithook(note)
"""


def imported_by_build(folder, *flags):
    onnx.save(model_of(CNN), folder / "net.onnx")
    (folder / "sitecustomize.py").write_text(SPY.format(log=str(folder / "modules")))
    command = [sys.executable, "-c", "from irconv.cli import main; main()", "build", "net.onnx"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([*command, "-t", "torch", *flags], cwd=folder, env=environment, check=True)
    names = (folder / "modules").read_text().split()
    assert names.count("onnx_ir") == 1, "only the parent needs the compiler"
    return {*names, *(name.partition(".")[0] for name in names)}


def test_onnx_to_pytorch_never_imports_tensorflow(tmp_path):
    modules = imported_by_build(tmp_path)
    assert {"onnxruntime", "torch"} <= modules, "the children were not watched"
    assert not modules & {"tensorflow", "keras", "tf_keras", "tf2onnx"}


def test_a_plain_unchecked_build_imports_no_runtime(tmp_path):
    modules = imported_by_build(tmp_path, "--no-verify")
    assert not modules & {"torch", "onnxruntime", "scipy", "irconv.passes.decompose"}
