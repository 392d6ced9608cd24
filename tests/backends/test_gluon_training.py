"""The gluon target trains as a Keras source does, in real MXNet, or refuses by name."""

import os
import subprocess

import keras
import numpy as np
import pytest
from helpers import build, parse
from keras import layers

import irconv

PYTHON = os.environ.get("IRCONV_MXNET_PYTHON")

STEP = """
import mxnet as mx, numpy as np, model
net, x = model.load(), mx.nd.array(np.load("x.npy"))
net.hybridize()
with mx.autograd.record():
    y, dropped = net(x)
    loss = y.sin().sum()
loss.backward()
slopes = [p.grad().norm().asscalar() for p in net.collect_params().values() if p.grad_req != "null"]
np.savez("found.npz", y=y.asnumpy(), dropped=dropped.asnumpy(), slopes=slopes)
"""


@pytest.mark.skipif(not PYTHON, reason="IRCONV_MXNET_PYTHON is not set")
def test_frozen_layers_stopped_gradients_and_dropout_of_channels(tmp_path):
    import tensorflow as tf

    given = keras.Input((3, 4))
    x = layers.BatchNormalization(trainable=False)(layers.Dense(4, trainable=False)(given))
    x = layers.BatchNormalization(scale=False)(layers.Dense(4)(x))
    y = layers.Dense(2)(x * keras.ops.stop_gradient(x))
    source = keras.Model(given, [y, layers.SpatialDropout1D(0.25)(given)])
    folder = build(source, "gluon", tmp_path, trainable=True, io_layout="keep").folder
    x = np.random.default_rng(0).normal(2, 3, size=(500, 3, 4)).astype(np.float32)
    np.save(folder / "x.npy", x)
    subprocess.run([PYTHON, "-E", "-B", "-c", STEP], cwd=folder, check=True)
    with tf.GradientTape() as tape:
        y = source(x, training=True)[0]
        loss = tf.reduce_sum(tf.sin(y))
    slopes = [np.linalg.norm(slope) for slope in tape.gradient(loss, source.trainable_weights)]
    with np.load(folder / "found.npz") as found:
        np.testing.assert_allclose(found["y"], y, atol=1e-3)
        assert sorted(found["slopes"]) == pytest.approx(sorted(slopes), rel=1e-3, abs=1e-2)
        dropped = found["dropped"] == 0
    assert (dropped.all(1) == dropped.any(1)).all() and 0.2 < dropped.mean() < 0.3


def test_noise_is_refused_until_it_is_let_go(tmp_path):
    source = keras.Sequential([keras.Input((3,)), layers.GaussianNoise(0.1, name="jitter")])
    with pytest.raises(irconv.UnsupportedError, match="--drop-training jitter"):
        build(source, "gluon", tmp_path, trainable=True)
    built = build(source, "gluon", tmp_path, trainable=True, drop_training=["jitter"])
    assert "Gaussian noise, in jitter" in built.source


def test_a_weight_is_never_stored_twice(tmp_path):
    tied = """(int64[N] ids) => (float[N,6] y) <float[6,4] table> {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"""
    assert len(build(parse(tied), "gluon", tmp_path, trainable=True).provenance["weights"]) == 1
    turned = """(float[N,4] x) => (float[N,4] y) <float[4,3] kernel> {
        h = MatMul(x, kernel)  t = Transpose(kernel)  y = MatMul(h, t) }"""
    with pytest.raises(irconv.UnsupportedError, match=r"tied.*'kernel'"):
        build(parse(turned), "gluon", tmp_path, trainable=True)
