"""`--edit` and plugins. The plugins are those of docs/extending.md."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import build, feed_for, parse, run

import irconv
from irconv import backends
from irconv.api import verify

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"(?s)```python\n# (\w+\.py)\n(.*?)```", PAGE))
PLAIN = "(float[N,4] x) => (y) <float[4,4] w> { h = MatMul(x, w)  r = Relu(h)  y = Neg(r) }"
CUSTOM = PLAIN.replace("Relu(h)", "acme.Snake <alpha = 2.0> (h)")


@pytest.fixture(autouse=True)
def _among_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in EXAMPLES.items():
        Path(name).write_text(text)


def change(name, old, new):
    assert old in EXAMPLES[name]
    Path(name).write_text(EXAMPLES[name].replace(old, new))


def test_the_edited_graph_is_built_and_is_the_reference():
    built = build(parse(PLAIN), "onnx", ".", edit="edit.py:leaky", rename={"y": "z"}, verify=True)
    wanted, feed = parse(PLAIN.replace("Relu", "LeakyRelu <alpha = 0.1> ")), feed_for(parse(PLAIN))
    np.testing.assert_allclose(built.runner()(feed)[0][0], run(wanted, feed)[0], rtol=1e-5)
    assert built.report.outputs[0].name == "z"
    assert verify(parse(PLAIN), "onnx", edit="edit.py:leaky").status == "passed"
    with pytest.raises(irconv.UsageError, match=r"--edit FILE\.py:leaky"):
        verify(parse(PLAIN), "onnx")


def test_the_import_is_checked_before_an_edit():
    import torch

    class Net(torch.nn.Module):
        slip = 0

        def forward(self, x):
            return x.relu() + self.slip * torch.compiler.is_exporting()

    net, options = Net(), {"target": "onnx", "inputs": ["x:2x4"], "edit": "edit.py:leaky"}
    report = irconv.build(net, output="right", **options).verification
    assert (report.status, report.framework) == ("passed", "torch")
    net.slip = 1
    with pytest.raises(irconv.VerificationError, match="The import is at fault"):
        irconv.build(net, output="wrong", **options)


def test_an_edited_graph_has_its_batch_freed():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, 2, 3], "x")
        tf.nn.relu(tf.reshape(x, [1, -1]), name="y")
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    ports = {"inputs": ["x:Nx2x3"], "output_tensors": ["y"]}
    irconv.build("graph.pb", target="onnx", output="built", edit="edit.py:leaky", **ports)
    (y,) = run(onnx.load("built/model.onnx"), {"x": np.full((3, 2, 3), -10, np.float32)})
    np.testing.assert_allclose(y, np.full((3, 6), -1), rtol=1e-6)


def test_an_edit_sees_shapes_and_may_change_the_ports():
    def shorten(graph):
        graph.outputs = [graph.tensors()["h"]]
        assert graph.outputs[0].shape == ["N", 4]

    built = build(parse(CUSTOM), "onnx", ".", edit=shorten, verify=True)
    assert [port.name for port in built.report.outputs] == ["h"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("edit.py", "FILE.py:FUNCTION"),
        ("absent.py:leaky", "no file"),
        ("edit.py:other", "no function 'other'"),
        (lambda graph: graph.missing, "--edit function failed: AttributeError"),
        (lambda graph: graph.nodes[0].inputs.pop(), "invalid model"),
    ],
)
def test_wrong_edits(edit, words):
    with pytest.raises(irconv.UsageError, match=words):
        build(parse(PLAIN), "onnx", ".", edit=edit)


def test_an_unknown_operator_points_to_plugins_which_last_for_one_call():
    built = build(parse(CUSTOM), "torch", ".", plugins=["snake.py"], verify=True)
    assert "agrees with the plugin's NumPy reference" in built.report.verification.notes[-1]
    feed = feed_for(parse(PLAIN))
    h = feed["x"] @ onnx.numpy_helper.to_array(parse(PLAIN).graph.initializer[0])
    wanted = -(h + np.sin(2 * h) ** 2 / 2)
    np.testing.assert_allclose(built.runner()(feed)[0][0], wanted, atol=1e-5)
    assert verify(parse(CUSTOM), "torch", plugins=["snake.py"]).status == "passed"
    with pytest.raises(irconv.UsageError, match=r"plugin for acme\.Snake"):
        verify(parse(CUSTOM), "torch")
    with pytest.raises(irconv.UnsupportedError, match=r"(?s)acme\.Snake.*--plugin.*--edit"):
        build(parse(CUSTOM), "torch", ".")


def test_a_wrong_decomposition_is_caught_by_its_reference():
    change("snake.py", "b.Sin", "b.Cos")
    with pytest.raises(irconv.VerificationError, match=r"decomposition of acme\.Snake 'r' differs"):
        build(parse(CUSTOM), "onnx", ".", plugins=["snake.py"], verify=True)


def test_a_decomposition_without_a_reference_is_said_to_be_unchecked():
    change("snake.py", ", reference=in_numpy", "")
    built = build(parse(CUSTOM), "onnx", ".", plugins=["snake.py"], verify=True)
    assert "taken on trust" in built.report.verification.notes[-1]


def test_a_pass_runs_in_its_place_and_is_blamed_like_any_other():
    source, options = parse(PLAIN.replace("Relu", "Neg")), {"plugins": ["negations.py"]}
    built = build(source, "onnx", ".", verify=True, dump_passes="dumps", **options)
    names = [record.name for record in built.report.passes]
    assert names[names.index("cancel-negations") + 1] == "legalise"
    assert "Neg" not in built.operators()
    assert "cancel-negations" in [item["name"] for item in irconv.list_passes(**options)]
    change("negations.py", 'before.op_type == "Neg"', "True")
    with pytest.raises(irconv.VerificationError, match="--skip-pass cancel-negations"):
        build(parse(PLAIN), "onnx", ".", verify=True, **options)


def test_a_target_is_verified_in_the_child():
    report = irconv.build(parse(PLAIN), "textproto", "out", plugins=["textproto.py"])
    assert report.verification.status == "passed"
    assert verify(parse(PLAIN), "out", plugins=["textproto.py"]).status == "passed"
    assert "textproto" not in backends.names()


def test_an_installed_plugin_needs_no_flag(monkeypatch, tmp_path):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[irconv.plugins]\nacme = snake:register\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Sin" in build(parse(CUSTOM), "onnx", ".").operators()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1", "no function 'register'"),
        ("def register(plugin): plugin.graph_pass('legalise')", "needs a new name"),
        ("def register(plugin): plugin.target('mine')", "instance of a Target"),
        ("def register(plugin): plugin.graph_pass('mine')(len)", "pass mine in bad.py failed"),
    ],
)
def test_wrong_plugins(text, words):
    Path("bad.py").write_text(text)
    with pytest.raises(irconv.UsageError, match=words):
        build(parse(PLAIN), "onnx", ".", plugins=["bad.py"])


def test_an_edit_may_mend_the_import():
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return x.relu() if torch.compiler.is_exporting() else torch.where(x < 0, x / 10, x)

    report = irconv.build(Net(), "onnx", "built", inputs=["x:2x4"], edit="edit.py:leaky")
    assert (report.verification.status, report.verification.framework) == ("passed", "torch")
