"""A built model states the conditions of --assume, and refuses sizes outside them."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest
from helpers import assert_close, build, feed_for, parse, run

import irconv
from irconv import backends
from irconv.backends.runners import model_file

TEXT = """(float[N,3,H,W] x, int64[L] ids) => (float[N,2,H,W] y, int64[L] z) <float[2,3,1,1] w> {
    y = Conv(x, w)  z = Neg(ids) }"""
CONDITIONS = ["H > 5", "W % 4 == 0 or 2 < L - W <= 4", "(L - 9) // 2 != -2"]
INSIDE = [{"N": 1, "H": 6, "W": 8, "L": 2}, {"N": 2, "H": 9, "W": 5, "L": 8}]
OUTSIDE = [
    {"N": 1, "H": 5, "W": 8, "L": 2},
    {"N": 1, "H": 8, "W": 5, "L": 10},
    {"N": 1, "H": 8, "W": 8, "L": 6},
]
MXNET = os.environ.get("IRCONV_MXNET_PYTHON")


@pytest.mark.parametrize(
    "target", ["torch", "torchscript", "keras", "tf", "savedmodel", "tflite", "onnx"]
)
def test_sizes_outside_a_condition_raise_an_error(target, tmp_path):
    model = parse(TEXT)
    built = build(model, target, tmp_path, assume=CONDITIONS)
    call = built.runner()
    for sizes in INSIDE:
        feed = feed_for(model, sizes)
        for got, want in zip(call(feed)[0], run(model, feed), strict=True):
            assert_close(got, want)
    for sizes, condition in zip(OUTSIDE, CONDITIONS, strict=True):
        with pytest.raises(Exception) as raised:
            call(feed_for(model, sizes))
        assert ("GATHER" if target == "tflite" else condition) in str(raised.value)
    if target in ("torch", "keras"):
        docstring = built.source.split('"""')[1]
        assert all(condition in docstring for condition in CONDITIONS)
    if target == "onnx":
        written = onnx.load(built.folder / "model.onnx")
        onnx.checker.check_model(written, full_check=True)
        assert [json.loads(item.value) for item in written.metadata_props] == [CONDITIONS]


def test_keras_checks_in_a_graph_that_knows_no_sizes(tmp_path):
    import tensorflow as tf

    built = build(parse(TEXT), "keras", tmp_path, assume=CONDITIONS)
    assert built.report.custom_layers == ["CheckSizes"]
    specs = [tf.TensorSpec([None, None, None, 3]), tf.TensorSpec([None], tf.int64)]
    call = tf.function(model_file.run(built.folder).load()).get_concrete_function(specs)
    assert call([tf.ones((1, 6, 8, 3)), tf.ones(2, tf.int64)])[0].shape == (1, 6, 8, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="H > 5"):
        call([tf.ones((1, 5, 8, 3)), tf.ones(2, tf.int64)])


def test_a_size_that_a_condition_fixes_is_checked(tmp_path):
    text = "(float[N,L] x) => (float[N,L] y) { y = Relu(x) }"
    call = build(parse(text), "torch", tmp_path, assume=["L == 4"]).runner()
    with pytest.raises(ValueError, match="L == 4"):
        call({"x": np.ones((2, 5), np.float32)})


def test_a_target_that_checks_no_conditions_refuses_them(tmp_path, monkeypatch):
    monkeypatch.setattr(backends.target("onnx"), "checks_conditions", False)
    with pytest.raises(irconv.UnsupportedError, match="cannot check a condition on sizes: 'H > 5'"):
        build(parse(TEXT), "onnx", tmp_path, assume=["H > 5"])


@pytest.mark.skipif(not MXNET, reason="IRCONV_MXNET_PYTHON is not set")
def test_gluon_checks_after_hybridize(tmp_path):
    built = build(parse(TEXT), "gluon", tmp_path, assume=CONDITIONS)
    script = """import mxnet as mx, model
net, ids = model.load(), mx.nd.ones(2, dtype="int64")
net.hybridize()
print(net(mx.nd.ones((1, 3, 6, 8)), ids)[0].shape)
net(mx.nd.ones((1, 3, 5, 8)), ids)"""
    command = [MXNET, "-E", "-B", "-c", script]
    done = subprocess.run(command, cwd=built.folder, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "(1, 2, 6, 8)"
    assert "ValueError: This model needs H > 5" in done.stderr


def test_keras_checks_a_multiple_with_stock_layers(tmp_path):
    import keras

    text = "(float[N,H,3] x) => (float[N,H,3] y) { y = Relu(x) }"
    built = build(parse(text), "keras", tmp_path, assume=["H % 4 == 0"])
    assert built.report.custom_layers == []
    model = keras.saving.load_model(built.folder / "model.keras")
    for call in (model, model.predict_on_batch):
        x = np.linspace(-1, 1, 48, dtype="float32").reshape(2, 8, 3)
        np.testing.assert_array_equal(call(x), np.maximum(x, 0))
        with pytest.raises(Exception, match=r"(?i)reshape"):
            call(x[:, :6])
