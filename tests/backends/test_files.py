"""What a user finds in the folder, and can do with it."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import assert_close, build, check, feed_for, parse, run

import irconv
from irconv.backends.runners import model_file

CNN = """(float[N,3,H,W] x) => (float[N,5] y)
    <float[4,3,3,3] w, float[4] bias, float[4,1,3,3] v, float[4] gain, float[4] var, float[4,5] m,
     float[4,1,1] scale> {
    c = Conv <strides = [2,2], pads = [1,1,1,1]> (x, w, bias)  r = Relu(c)
    p = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (r)
    n = BatchNormalization(p, gain, bias, bias, var)  d = Conv <group = 4, pads = [1,1,1,1]> (n, v)
    s = Add(d, r)  k = Mul(s, scale)  g = GlobalAveragePool(k)
    f = Flatten(g)  y = MatMul(f, m) }"""
TOKENS = """(float[N,2,H,W] x) => (float[N,2,H,W] y) <float[2,2] m, int64[3] flat = {0,2,-1}> {
    s = Shape(x)  f = Reshape(x, flat)  t = Transpose <perm = [0,2,1]> (f)  d = MatMul(t, m)
    u = Transpose <perm = [0,2,1]> (d)  y = Reshape(u, s) }"""


def as_a_user(folder, code, **environment):
    """Runs in the folder, where irconv and onnx cannot be imported."""
    barred = "import sys; sys.modules.update(irconv=None, onnx=None, onnxruntime=None)\n"
    command = [sys.executable, "-c", barred + code]
    job = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr


def test_pytorch_source_reads_as_written_by_hand(tmp_path):
    source = check(CNN, "torch", tmp_path).source
    assert "nn.Conv2d(3, 4, 3, stride=2, padding=1)" in source
    assert "nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False)" in source
    assert "x = F.relu(self.conv1(x)" in source


def test_changing_a_result_leaves_the_pytorch_model_as_it_was(tmp_path):
    import torch

    text = "(float[2] x) => (float[2] y, float[9] z) <float[9] w> { y = Neg(x)  z = Identity(w) }"
    net = model_file.run(check(text, "torch", tmp_path).folder).load()
    with torch.no_grad():
        net(torch.ones(2))[1].numpy().fill(0)
        assert net(torch.ones(2))[1].all()


def test_keras_source_is_stock_layers_and_no_transpose(tmp_path):
    built = check(CNN, "keras", tmp_path)
    assert 'layers.Conv2D(4, 3, strides=2, activation="relu", name="conv1")' in built.source
    assert "layers.DepthwiseConv2D(3" in built.source
    assert "transpose" not in built.source
    assert not built.report.custom_layers


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_keras_file_runs_on_the_other_back_ends(tmp_path, backend):
    model = parse(CNN)
    folder, feed = build(model, "keras", tmp_path).folder, feed_for(model)
    np.save(folder / "x.npy", feed["x"].transpose(0, 2, 3, 1))
    code = "import keras, numpy as np; net = keras.saving.load_model('model.keras')\n"
    as_a_user(
        folder, code + "np.save('y.npy', net.predict(np.load('x.npy')))", KERAS_BACKEND=backend
    )
    assert_close(np.load(folder / "y.npy"), run(model, feed)[0])


def test_a_moved_pytorch_folder_stands_alone(tmp_path):
    model = parse(CNN)
    folder, feed = (
        build(model, "torch", tmp_path).folder.rename(tmp_path / "moved"),
        feed_for(model),
    )
    np.save(folder / "x.npy", feed["x"])
    code = "import model, numpy as np, torch; x = torch.from_numpy(np.load('x.npy'))\n"
    as_a_user(folder, code + "np.save('y.npy', model.load()(x).detach().numpy())")
    assert_close(np.load(folder / "y.npy"), run(model, feed)[0])


def test_sizes_that_keras_cannot_know_go_into_a_registered_layer(tmp_path):
    built, feed = check(TOKENS, "keras", tmp_path), feed_for(parse(TOKENS))
    assert built.report.custom_layers == ["ReshapeLike"]
    assert "Lambda" not in built.source
    got = model_file.run(built.folder).load().predict(feed["x"], verbose=0)
    assert_close(got, run(parse(TOKENS), feed)[0])


def test_a_very_deep_keras_model_is_nested_and_loads(tmp_path):
    steps = " ".join(f"t{i + 1} = {'Sin' if i % 2 else 'Neg'}(t{i})" for i in range(1300))
    text = f"(float[N,2] t0) => (float[N,2] y) {{ {steps} y = Add(t1300, t1) }}"
    assert "def part_2()" in check(text, "keras", tmp_path).source


@pytest.mark.parametrize("target", ["torch", "keras", "tf", "onnx", "savedmodel"])
def test_any_text_can_be_a_name(tmp_path, target):
    model = parse("""(float[2,3] a, float[2,3] b) => (float[2,3] y, float[2,3] z) <float[3,3] w> {
        m = MatMul(a, w)  y = Add(m, b)  z = Softmax(y) }""")
    names = {
        "a": "in.put",
        "b": 'IN_PUT"""\\',
        "w": "forward.weight",
        "m": "é\nexit(1)",
        "y": "add",
        "z": "class",
    }
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names[item.name]
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = map(names.get, list(side))
    report = check(model, target, tmp_path).report
    assert len({port.name for port in report.inputs + report.outputs}) == 4


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_generated_source_is_clean_under_ruff(tmp_path, target):
    path = build(parse(CNN), target, tmp_path).folder / "model.py"
    for command in (["check", "--select=E,F,I"], ["format", "--check"]):
        options = "--isolated", "--no-cache", "--line-length=100", path
        subprocess.run([sys.executable, "-m", "ruff", *command, *options], check=True)


@pytest.mark.parametrize("target", ["torch", "torchscript"])
def test_a_reshape_to_the_sizes_in_a_tensor(tmp_path, target):
    text = "(float[4,3] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }"
    check(text, target, tmp_path, [{"shape": shape} for shape in ([2, -1], [0, 3], [6, 2])])


@pytest.mark.parametrize("target", ["torchscript", "savedmodel", "tflite"])
@pytest.mark.parametrize("text", [CNN, TOKENS], ids=["cnn", "tokens"])
def test_formats_for_deployment_keep_sizes_free(tmp_path, target, text):
    report = check(text, target, tmp_path).report
    assert [port.name for port in report.inputs + report.outputs] == ["x", "y"]


def test_what_tflite_lacks_is_named(tmp_path):
    with pytest.raises(irconv.UnsupportedError, match="Det with matrices"):
        build(parse("(float[5,5] x) => (float y) { y = Det(x) }"), "tflite", tmp_path)


def test_npy_files_hold_the_sources_weights_under_safe_names(tmp_path):
    model = parse(
        "(float[2] x) => (float[2] y) <float[2] a, float[2] b> { s = Add(x, a)  y = Mul(s, b) }"
    )
    for node, weight, name in zip(
        model.graph.node, model.graph.initializer, ["../up/k", "up.k"], strict=True
    ):
        weight.name = node.input[1] = name
    built = build(model, "npy", tmp_path, verify=True)
    stored = {origin["name"]: path for path, origin in built.provenance["weights"].items()}
    assert sorted(stored.values()) == ["weights/up.k.npy", "weights/up.k_2.npy"]
    for weight in model.graph.initializer:
        np.testing.assert_array_equal(
            np.load(built.folder / stored[weight.name]), onnx.numpy_helper.to_array(weight)
        )
