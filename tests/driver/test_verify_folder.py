"""`verify` on a built folder, as it was written and as users edit it."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from debug_sources import change_constant, cnn, mismatch, node_of, set_attribute
from helpers import parse

import irconv
from irconv.api import verify
from irconv.debug import spans

NET = """(float[N,3,8,8] x) => (float[N,5] y)
    <float[4,3,3,3] w1, float[4,4,3,3] w2, float[4,5] m> {
    first = Conv <pads = [1,1,1,1]> (x, w1)  r = Relu(first)
    second = Conv <pads = [1,1,1,1]> (r, w2)  t = Tanh(second)  s = Add(t, r)
    p = GlobalAveragePool(s)  f = Flatten(p)  logits = MatMul(f, m)  y = Softmax(logits) }"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folders = {}

    def built(target):
        if target not in folders:
            folders[target] = tmp_path_factory.mktemp(target) / "built"
            irconv.build(parse(NET), target, folders[target], verify=False)
        return folders[target]

    return built


@pytest.fixture
def edited(built, tmp_path):
    def edited(*changes, target="torch"):
        folder = shutil.copytree(built(target), tmp_path / "moved")
        text = (folder / "model.py").read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new, 1)
        (folder / "model.py").write_bytes(text.encode())
        return folder

    return edited


def line_with(folder, text):
    lines = (folder / "model.py").read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return number


def test_edits_that_change_nothing_pass_with_the_logits_compared(edited):
    folder = edited(("\nclass ", "\n# é\n\n\nclass "), ("F.relu(", "nn.functional.relu(\n"))
    path = folder / "model.py"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    result = verify(parse(NET), folder)
    assert {item.name for item in result.tensors} == {"y", "logits"}


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_an_edit_is_found_at_its_new_line(edited, target):
    wrong = {"torch": ("torch.tanh", "torch.sigmoid"), "keras": ('"tanh"', '"sigmoid"')}[target]
    folder = edited(("\nfrom pathlib", "\n# moved\n# down\nfrom pathlib"), wrong, target=target)
    report = mismatch(parse(NET), folder)
    assert report.first_divergence == "t"
    assert report.divergence.line == line_with(folder, wrong[1])
    assert f"model.py, line {report.divergence.line}" in report.message


def test_an_edited_layer_is_found_where_it_is_called(edited):
    folder = edited(("Conv2d(4, 4, 3, padding=1", "Conv2d(4, 4, 3, padding=2, dilation=2"))
    report = mismatch(parse(NET), folder)
    assert (report.first_divergence, report.divergence.operator) == ("second", "Conv")
    assert report.divergence.line == line_with(folder, "self.second(")
    assert f"edited at line {line_with(folder, 'dilation')}." in report.message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("torch.tanh", "torch.tahn"), r"model.py, line \d+: AttributeError"),
        (("):", ")"), "Syntax"),
    ],
)
def test_code_that_does_not_run_fails(edited, change, words):
    with pytest.raises(irconv.VerificationError, match=words):
        verify(parse(NET), edited(change))


def test_a_fault_in_a_block_that_runs_several_times(tmp_path):
    faulty = cnn(4)
    change_constant(faulty, "wb2", lambda w: w.fill(0.1))
    irconv.build(faulty, "torch", tmp_path / "out", verify=False)
    path = tmp_path / "out/model.py"
    path.write_text("# moved down\n" + path.read_text())
    found = mismatch(cnn(4), tmp_path / "out").divergence
    assert (found.tensor, found.call, found.line_is_certain) == ("conv_b2", 3, True)
    assert found.line == line_with(tmp_path / "out", found.code)


def test_a_layer_in_a_sequential_is_found_where_it_is_made(tmp_path):
    from torch import nn

    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    irconv.build(net, "torch", tmp_path / "out", inputs=["input:Nx4"], verify=False, trainable=True)
    path = tmp_path / "out/model.py"
    path.write_text(path.read_text().replace("nn.Tanh()", "\nnn.Sigmoid()"))
    found = mismatch(net, tmp_path / "out").divergence
    assert (found.operator, found.layer) == ("Tanh", "3")
    assert found.line == line_with(tmp_path / "out", "Sigmoid")


WRITTEN = """
def forward(self, x):
    x = F.relu(self.a(x))
    x = x + 1
    x = x + 1
    return self.b(x)
"""


@pytest.mark.parametrize(
    ("old", "new", "expression", "found"),
    [
        ("x", "hidden", "self.b(x)", ("self.b(hidden)", True)),
        ("F.relu(self.a(x))", "self.a(x)", "F.relu(self.a(x))", ("self.a(x)", True)),
        ("F.relu(self.a(x))", "2 * F.relu(self.a(x))", "self.a(x)", ("self.a(x)", True)),
        ("F.relu(self.a(x))", "self.a(x)\n    x = F.relu(x)", "self.a(x)", ("self.a(x)", False)),
        ("    x = x + 1\n    return", "    return", "x + 1", ("x + 1", False)),
        ("forward", "call", "self.b(x)", ("self.b(x)", True)),
        ("    x = F.relu(self.a(x))\n", "", "self.a(x)", None),
    ],
)
def test_an_expression_is_followed_or_doubted(old, new, expression, found):
    def texts(text):
        nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.expr))
        return {
            (n.lineno, n.col_offset, n.end_lineno, n.end_col_offset): ast.unparse(n) for n in nodes
        }

    text = WRITTEN.replace(old, new)
    span = min(span for span, code in texts(WRITTEN).items() if code == expression)
    moved = spans.follow(ast.parse(WRITTEN), ast.parse(text)).get(span)
    assert (moved and (texts(text)[moved.span], moved.is_certain)) == found


def test_a_folder_remembers_its_ports(tmp_path):
    text = "(float[N,4] x, float k) => (y) { a = Neg(x)  b = Mul(a, k)  c = Exp(b)  y = Abs(c) }"
    options = {"inputs": ["a:3x4"], "fix": {"k": np.float32(2)}, "rename": {"a": "in"}}
    irconv.build(parse(text), "onnx", tmp_path / "out", output_tensors=["c"], **options)
    np.savez(tmp_path / "data.npz", **{"in": np.eye(3, 4)})
    result = verify(parse(text), tmp_path / "out", data=tmp_path / "data.npz")
    assert result.input_shapes == [{"in": [3, 4]}]
    assert mismatch(parse(text), tmp_path / "out", fix={"k": 3}).first_divergence == "b"


def test_an_edited_onnx_file_is_a_second_model(tmp_path):
    irconv.build(cnn(1), "onnx", tmp_path / "out", verify=False)
    model = onnx.load(tmp_path / "out/model.onnx")
    set_attribute(node_of(model, "gate0"), "axis", 2)
    onnx.save(onnx.compose.add_prefix(model, "new_"), tmp_path / "out/model.onnx")
    assert mismatch(cnn(1), tmp_path / "out").first_divergence == "gate0"


@pytest.mark.parametrize("target", ["tflite", "torchscript"])
def test_a_compiled_file_is_imported_to_look_inside(target, tmp_path):
    irconv.build(parse(NET.replace("Tanh", "Sigmoid")), target, tmp_path / "out", verify=False)
    assert mismatch(parse(NET), tmp_path / "out").first_divergence == "t"


def test_a_folder_of_weights(tmp_path):
    irconv.build(parse(NET), "npy", tmp_path / "out")
    assert verify(parse(NET), tmp_path / "out").status == "passed"
    np.save(tmp_path / "out/weights/w2.npy", np.zeros(3))
    assert mismatch(parse(NET), tmp_path / "out").first_divergence == "w2"


def test_wrong_folders_and_sources(edited):
    folder = edited()
    with pytest.raises(irconv.UsageError, match="has 2 inputs"):
        verify(parse("(float[2] a, float[2] b) => (y) { y = Add(a, b) }"), folder)
    with pytest.raises(irconv.UsageError, match="for a second model"):
        verify(parse(NET), folder, other_inputs=["x"])
    (folder / "report.json").write_text("{")
    with pytest.raises(irconv.SourceError, match=r"report\.json"):
        verify(parse(NET), folder)


def test_the_command_prints_json_on_a_mismatch_too(tmp_path):
    onnx.save(parse(NET), tmp_path / "a.onnx")
    onnx.save(parse(NET.replace("Tanh", "Sigmoid")), tmp_path / "b.onnx")
    command = [Path(sys.executable).with_name("irconv"), "verify", "a.onnx", "b.onnx", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, json.loads(done.stdout)["first_divergence"]) == (1, "t")
    assert "The first tensor that differs is 't', from Tanh 't'" in done.stderr
