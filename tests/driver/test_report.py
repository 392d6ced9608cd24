"""What `report.json` says of a build, its schema, and the reports that users have stored."""

import hashlib
import importlib.resources
import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from helpers import parse

import irconv

SCHEMA = json.loads((importlib.resources.files("irconv") / "report.schema.json").read_text())
NET = "(float[N,4] x, float k) => (y) <float[4,3] w> { m = MatMul(x, w)  y = Min(m, k) }"
STORED = Path(__file__).with_name("stored_build")  # never rebuild it: add another beside it
STORED_SOURCE = "(float[N,2] x) => (y) <float[2] w = {2, -3}> { m = Mul(x, w)  y = Relu(m) }"
WRONG_PASS = """
def register(plugin):
    @plugin.graph_pass("wrong")
    def wrong(model):
        for node in model.graph:
            node.op_type = node.op_type.replace("Min", "Max")
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def closed(schema):
    """The schema lets unknown keys pass, but it must know all that a report has today."""
    if isinstance(schema, dict):
        inner = {key: closed(item) for key, item in schema.items()}
        return inner | ({"additionalProperties": False} if "properties" in schema else {})
    return schema


def valid_report(folder):
    text = Path(folder, "report.json").read_text()
    report = json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    jsonschema.validate(report, closed(SCHEMA))
    return report


def test_every_file_that_was_read_is_hashed_and_no_folder_is_named(tmp_path):
    (tmp_path / "parts").mkdir()
    external = {"save_as_external_data": True, "location": "parts/w.bin", "size_threshold": 0}
    onnx.save(parse(NET), tmp_path / "net.onnx", **external)
    np.savez("feed.npz", x=np.ones((2, 4), np.float32))
    Path("edit.py").write_text("def nothing(graph): pass\n")
    Path("plugin.py").write_text("def register(plugin): pass\n")
    irconv.build(
        tmp_path / "net.onnx",
        "onnx",
        tmp_path / "built",
        fix={"k": np.float32("inf")},
        data=tmp_path / "feed.npz",
        edit=f"{tmp_path}/edit.py:nothing",
        plugins=[tmp_path / "plugin.py"],
    )
    report = valid_report("built")
    roles = {"feed.npz": "data", "edit.py": "edit", "net.onnx": "model", "parts/w.bin": "model"}
    assert report["sources"] == [
        {"role": role, "name": name, "sha256": hashlib.sha256(Path(name).read_bytes()).hexdigest()}
        for name, role in (roles | {"plugin.py": "plugin"}).items()
    ]
    given = {"fix": {"k": "inf"}, "data": "feed.npz", "edit": "edit.py:nothing", "verify": True}
    assert given.items() <= report["options"].items()
    assert report["libraries"]["onnx"] == onnx.__version__
    assert tmp_path.name not in json.dumps(report)


def test_the_weights_of_a_pytorch_class_are_hashed():
    import torch

    Path("net.py").write_text("import torch\ndef make(size): return torch.nn.Linear(size, 2)\n")
    torch.save(torch.nn.Linear(3, 2).state_dict(), "net.pt")
    irconv.build("net.py:make", "npy", "built", weights="net.pt", arguments={"size": 3})
    report = valid_report("built")
    named = [(item["role"], item["name"]) for item in report["sources"]]
    assert named == [("model", "net.py"), ("weights", "net.pt")]
    assert report["options"]["arguments"] == {"size": 3}


def test_reports_of_every_other_status_fit_the_schema():
    irconv.build(parse(NET), "torch", "skipped", verify=False)
    Path("plugin.py").write_text(WRONG_PASS)
    with pytest.raises(irconv.VerificationError):
        irconv.build(parse(NET), "onnx", "wrong", plugins=["plugin.py"])
    with pytest.raises(irconv.VerificationError):
        irconv.build(parse("(float[2] x) => (y) {a = Exp(x) b = Neg(a) y = Log(b)}"), "onnx", "nan")
    found = [valid_report(x)["verification"] for x in ("skipped", "wrong.failed", "nan.failed")]
    assert [item["status"] for item in found] == ["skipped", "failed", "inconclusive"]
    assert found[1]["divergence"] and found[1]["blame"]


def test_a_stored_build_still_verifies_and_is_still_protected():
    source = parse(STORED_SOURCE)
    for name in ("kept", "edited"):
        shutil.copytree(STORED, name)
    jsonschema.validate(json.loads((STORED / "report.json").read_text()), SCHEMA)
    assert irconv.verify(source, "kept").status == "passed"
    irconv.build(source, "onnx", "kept", verify=False)

    code = Path("edited/model.py")
    code.write_text(code.read_text().replace("relu", "elu"))
    with pytest.raises(irconv.VerificationError) as caught:
        irconv.verify(source, "edited")
    assert caught.value.report.first_divergence == "y"
    with pytest.raises(irconv.UsageError, match=r"did not write: model\.py\.\n"):
        irconv.build(source, "onnx", "edited", verify=False)
