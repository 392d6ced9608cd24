"""A weight that several nested Keras models read is one variable, also after loading."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build, check, feed_for, parse, run
from onnx import numpy_helper

import irconv
from irconv.backends.keras import models

FLOW = """(float[N,3] x, bool c) => (float[N,3] y) <float[3,3] kernel, int64 trips = {2}> {
    a = MatMul(x, kernel)
    b = If(c) <
        then_branch = yes () => (float[N,3] p) { t = Transpose(kernel) p = MatMul(a, t) },
        else_branch = no () => (float[N,3] q) { q = Tanh(a) }>
    y = Loop(trips, , b) <body = step (int64 i, bool on, float[N,3] s) => (bool go, float[N,3] r) {
        go = Identity(on) m = MatMul(s, kernel) r = Tanh(m) }>
}"""
CHAIN = """(float[N,3] x) => (float[N,3] y) <float[3,3] kernel> {
    a = MatMul(x, kernel) b = Sin(a) c = MatMul(b, kernel) d = Sin(c) y = MatMul(d, kernel)
}"""


def slopes(model, feed, step=1e-2):
    """Of the output's sum by the kernel, from onnxruntime."""
    (stored,) = (item for item in model.graph.initializer if item.name == "kernel")
    kernel, found = numpy_helper.to_array(stored), []
    for change in step * np.eye(9, dtype="float32").reshape(9, 3, 3):
        sums = []
        for moved in (kernel + change, kernel - change):
            stored.CopyFrom(numpy_helper.from_array(moved, "kernel"))
            sums.append(run(model, feed)[0].sum())
        found.append((sums[0] - sums[1]) / (2 * step))
    return found


@pytest.mark.parametrize("text", [FLOW, CHAIN], ids=["branches and loops", "parts of a deep model"])
def test_the_gradient_comes_from_every_use(text, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "DEEPEST", 3)
    folder = check(text, "keras", tmp_path, trainable=True).folder
    runpy.run_path(str(folder / "model.py"))
    net = keras.saving.load_model(folder / "model.keras")
    assert net.count_params() == 9
    feed = feed_for(model := parse(text), c=True)
    inputs = [tf.constant(x) for x in feed.values()]

    @tf.function(autograph=False)  # as in `fit`
    def gradient():
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(net(inputs if inputs[1:] else inputs[0], training=True))
        return tf.convert_to_tensor(tape.gradient(total, net.trainable_weights[0]))

    np.testing.assert_allclose(gradient()[0], slopes(model, feed), atol=2e-3)


def test_statistics_that_two_layers_would_update_are_refused(tmp_path):
    text = """(float[N,3] x) => (float[N,3] y)
        <float[3] g, float[3] b, float[3] mean, float[3] var> {
        a = BatchNormalization<momentum = 0.5>(x, g, b, mean, var)
        y = BatchNormalization(a, g, b, mean, var)
    }"""
    with pytest.raises(irconv.UnsupportedError, match="tied: 'mean', 'var'"):
        build(parse(text), "keras", tmp_path, trainable=True)


def test_recurrent_layers_that_share_only_some_weights_are_refused(tmp_path):
    text = """(float[L,N,2] x) => (float[L,1,N,2] y)
        <float[1,2,2] w, float[1,2,2] r, float[1,2,2] s> {
        a = RNN<hidden_size = 2>(x, w, r)
        b = RNN<hidden_size = 2>(x, w, s)
        y = Add(a, b)
    }"""
    with pytest.raises(irconv.UnsupportedError, match="cannot keep these weights tied"):
        build(parse(text), "keras", tmp_path, trainable=True)


def test_a_number_is_no_variable_and_keeps_its_dtype(tmp_path):
    text = """(float[N,3] x) => (int64[N,3] i, double[N,3] y)
        <int64 val_1 = {123456}, double val_2 = {0.1}> {
        s = Shape(x)  i = Expand(val_1, s)  y = Expand(val_2, s)
    }"""
    folder = check(text, "keras", tmp_path, trainable=True).folder
    assert not runpy.run_path(str(folder / "model.py"))["load"]().weights
