"""Only the tests marked `gpu` use one. The others take the same steps with a stand-in."""

import shutil
import sys

import numpy as np
import pytest
from helpers import build, feed_for, parse
from onnx_sources import CNN

from irconv import SetupError, VerificationError
from irconv.backends.runners import model_file
from irconv.backends.torch.target import TorchTarget
from irconv.cli import display
from irconv.core.onnx_io import runtime
from irconv.verification import cuda, graph_runtime
from irconv.verification.checks import run_modes
from irconv.verification.result import VerifyReport

HAS_PROVIDER = runtime.CUDA in runtime.onnxruntime.get_available_providers()
HAS_DRIVER = shutil.which("nvidia-smi") is not None
# It makes tensors as it runs, and holds constants that are no weights.
MAKES_TENSORS = """(float[N,L] x) => (float[N,L] y, int64[2] s) <int64 zero = {0}, int64 one = {1},
    float[2,1,1] k = {1, 2}, int64[1] first = {0}> {
    s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  f = Cast<to=1>(r)
    c = ConstantOfShape<value=float[1] {2}>(s)  all = Sum(x, f, c)  m = Mul(all, k)
    y = ReduceSum<keepdims=0>(m, first) }"""


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU provider counts as CUDA's, and PyTorch gets the device that is given."""
    monkeypatch.setattr(run_modes, "CUDA", runtime.CPU)
    return lambda device: monkeypatch.setattr(TorchTarget, "gpu", device)


def subjects(result):
    return [(pair.subject, pair.agrees) for pair in result.compared]


def test_a_pytorch_model_is_checked_on_the_second_device_too(verify, stand_in, capsys):
    stand_in("cpu")
    result = verify(CNN, target="torch")
    assert result.status == "passed"
    assert subjects(result) == [("built files", True), ("built files on cpu", True)]
    display.verdict(VerifyReport(**vars(result)), None)
    assert "built files on cpu against imported graph" in capsys.readouterr().out
    assert subjects(verify(CNN, target="onnx")) == [("built files", True)]


def test_a_difference_on_the_second_device_alone_fails(verify, stand_in):
    def damage(folder, emitted):
        """Only the second load turns TF32 off."""
        with (folder / "model.py").open("a") as file:
            file.write(
                "\nimport torch\nif not torch.backends.cudnn.allow_tf32:\n"
                "    right = Model.forward\n"
                "    Model.forward = lambda self, x: right(self, x) * 1.1\n"
            )

    stand_in("cpu")
    result = verify(CNN, target="torch", damage=damage)
    assert subjects(result) == [("built files", True), ("built files on cpu", False)]
    assert result.status == "failed" and "It matches on the CPU" in result.message


@pytest.mark.parametrize("device", ["cuda:99", "meta"], ids=["does not load", "does not run"])
def test_a_device_that_pytorch_cannot_use_is_noted(verify, stand_in, device):
    stand_in(device)
    result = verify(CNN, target="torch")
    assert (result.status, subjects(result)) == ("passed", [("built files", True)])
    assert any("checked on the CPU alone" in note for note in result.notes)


def test_with_device_cuda_a_model_that_does_not_run_there_fails(stand_in, monkeypatch, tmp_path):
    stand_in("meta")
    monkeypatch.setattr(graph_runtime, "CUDA", runtime.CPU)
    with pytest.raises(VerificationError, match="built model on meta fails") as caught:
        build(parse(CNN), "torch", tmp_path, verify=True, device="cuda")
    assert caught.value.report.verification.status == "failed"


def test_a_moved_model_leaves_no_tensor_behind(tmp_path):
    """PyTorch's meta device refuses to mix with the CPU, as a GPU does."""
    import torch

    model = parse(MAKES_TENSORS)
    net = model_file.run(build(model, "torch", tmp_path).folder).load().to("meta")
    results = net(torch.from_numpy(feed_for(model)["x"]).to("meta"))
    assert [(y.device.type, np.shape(y)) for y in results] == [("meta", (3, 7)), ("meta", (2,))]


@pytest.mark.skipif(HAS_PROVIDER and HAS_DRIVER, reason="CUDA may work here")
def test_both_packages_are_named(verify, tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"site/{name}-1.0.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    with pytest.raises(SetupError, match="Both onnxruntime and onnxruntime-gpu are installed"):
        verify(CNN, device="cuda")
    result = verify(CNN)
    assert result.provider == runtime.CPU and "Both onnxruntime" in result.notes[-1]


def test_the_missing_library_is_read_from_the_log():
    logged = (  # by onnxruntime-gpu 1.32
        "FAIL : Failed to load library /capi/libonnxruntime_providers_cuda.so with error: "
        "libcublasLt.so.13: cannot open shared object file: No such file or directory\n\x1b[m\n"
    )
    assert cuda.cause(RuntimeError("it could not start"), logged).endswith(
        "library: libcublasLt.so.13: cannot open shared object file: No such file or directory"
    )


@pytest.mark.skipif(not HAS_PROVIDER or HAS_DRIVER, reason="needs onnxruntime-gpu, and no GPU")
def test_onnxruntime_gpu_on_a_machine_without_cuda(verify):
    cause = "cannot load a CUDA library: lib|CUDA failure"  # the second with a driver and no card
    with pytest.raises(SetupError, match=cause):
        verify(CNN, device="cuda")
    result = verify(CNN)
    assert (result.status, result.provider) == ("passed", runtime.CPU)
    assert result.notes[0].startswith("The source did not run on CUDA")


@pytest.mark.gpu
@pytest.mark.skipif(not (HAS_PROVIDER and HAS_DRIVER), reason="needs onnxruntime-gpu and a GPU")
@pytest.mark.parametrize("text", [CNN, MAKES_TENSORS], ids=["cnn", "makes tensors"])
def test_a_pytorch_model_runs_on_the_gpu(verify, text):
    result = verify(text, target="torch", device="cuda", tolerance=2e-5)
    assert (result.status, result.provider) == ("passed", runtime.CUDA)
    assert subjects(result) == [("built files", True), ("built files on cuda", True)], result.notes
