"""A trainable build of a Keras model reads as its source does, and its weights can go back."""

import random
import runpy

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from keras_training import built, chain, normal, randomised

import irconv


def adapted(shape, **settings):
    layer = layers.Normalization(name="scale", **settings)
    layer.adapt(3 * normal(20, *shape) + 1)
    return layer


@pytest.mark.parametrize("settings", [{}, {"axis": None}, {"axis": (1, 2), "invert": True}])
def test_a_normalization_is_the_stock_layer_again(settings, tmp_path):
    source = keras.Sequential([keras.Input((2, 3)), adapted((2, 3), **settings), layers.Flatten()])
    net, module = built(source, tmp_path)
    x = normal(4, 2, 3)
    for model in (net, module["load"](), module["build"]()):
        assert isinstance(model.get_layer("scale"), layers.Normalization)
        np.testing.assert_allclose(model(x), source(x), atol=1e-5)


def test_a_normalization_that_is_called_at_two_ranks_stays_one(tmp_path):
    x, scale = keras.Input((2, 3)), adapted((3,))
    source = keras.Model(x, scale(x) + scale(x[:, 0])[:, None])
    net, _ = built(source, tmp_path)
    assert net.count_params() == 6
    np.testing.assert_allclose(net(normal(4, 2, 3)), source(normal(4, 2, 3)), atol=1e-5)


def test_the_statistics_are_named_alike_in_pytorch(tmp_path):
    source = keras.Sequential([keras.Input((3,)), adapted((3,))])
    irconv.build(source, "torch", tmp_path, trainable=True, verify=False)
    net = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    assert set(dict(net.named_buffers())) == {"scale_mean", "scale_variance"}


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], name="gain")

    def call(self, x):
        return ops.tanh(x) * self.gain


def test_weights_outside_stock_layers_go_back_into_the_source(tmp_path):
    x = keras.Input((4, 4, 3))
    y = layers.BatchNormalization()(layers.Conv2D(4, 2)(x), training=False)
    y = layers.BatchNormalization(scale=False)(layers.Conv2D(5, 2)(y), training=False)
    source = keras.Model(x, Gain()(y))
    net = randomised(built(source, tmp_path)[0])
    irconv.transfer(net, source, tmp_path / "tuned.weights.h5")
    source.load_weights(tmp_path / "tuned.weights.h5")
    np.testing.assert_allclose(source(normal(2, 4, 4, 3)), net(normal(2, 4, 4, 3)), atol=1e-5)


def test_tracing_a_layer_leaves_the_random_state(tmp_path):
    class Noisy(keras.Layer):
        def build(self, shape):
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            return x + keras.random.normal(ops.shape(x), seed=self.seeds)

    source, before = chain((3,), Noisy()), random.getstate()
    irconv.build(source, "torch", tmp_path, trainable=True, verify=False)
    assert random.getstate() == before


def test_a_vector_quantiser_passes_its_gradient_straight_through(tmp_path):
    class Quantiser(keras.Layer):
        def build(self, shape):
            self.codes = self.add_weight(shape=(shape[-1], 6), name="codes")

        def call(self, x):
            nearest = ops.argmin(ops.sum(self.codes**2, 0) - 2 * x @ self.codes, 1)
            return x + ops.stop_gradient(ops.one_hot(nearest, 6) @ ops.transpose(self.codes) - x)

    source = chain((3,), Quantiser())
    irconv.build(source, "torch", tmp_path, trainable=True)
    x = torch.from_numpy(normal(9, 3)).requires_grad_()
    y = runpy.run_path(str(tmp_path / "model.py"))["load"]().train()(x)
    np.testing.assert_allclose(y.detach(), source(normal(9, 3)), atol=1e-5)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()
