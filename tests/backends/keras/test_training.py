"""Keras models, built for Keras: the saved model must train as its source does."""

import json

import keras
import numpy as np
import pytest
from keras import constraints, layers, ops, regularizers
from keras_training import assert_trains_as_keras, built, chain, normal, randomised

import irconv
from irconv.backends.keras import snippets


def test_frozen_layers_penalties_and_momentum(tmp_path):
    source = chain(
        (6, 6, 4),
        layers.Conv2D(4, 2, trainable=False, name="stem"),
        layers.BatchNormalization(trainable=False),
        layers.Conv2D(
            4,
            2,
            kernel_regularizer=regularizers.L1(0.01),
            kernel_constraint=constraints.MaxNorm(1, axis=[0, 1, 2]),
            bias_constraint=constraints.NonNeg(),
        ),
        layers.BatchNormalization(momentum=0.7, scale=False, beta_regularizer="l2"),
        layers.SeparableConv2D(4, 2, depth_multiplier=2, depthwise_constraint="unit_norm"),
        layers.DepthwiseConv2D(1, depthwise_regularizer=regularizers.L1L2(0.01, 0.02)),
        layers.Conv2DTranspose(4, 2, kernel_constraint=constraints.MinMaxNorm(0.2, 0.4, axis=2)),
        layers.PReLU(shared_axes=[1, 2], alpha_constraint="non_neg"),
        layers.GroupNormalization(2, gamma_regularizer="l1"),
        layers.ActivityRegularization(l2=0.001),
        layers.Flatten(),
        layers.Dense(3, kernel_regularizer=regularizers.OrthogonalRegularizer(0.5), name="head"),
    )
    net, _ = built(source, tmp_path)
    assert not net.get_layer("stem").trainable
    assert (
        "kernel_regularizer=keras.regularizers.L1(0.01)" in (tmp_path / "out/model.py").read_text()
    )
    assert_trains_as_keras(source, net, normal(5, 6, 6, 4))


def test_constraints_on_the_kernels_of_attention(tmp_path):
    x = keras.Input((None, 6))
    attention = layers.MultiHeadAttention(
        2,
        3,
        kernel_regularizer=regularizers.L2(0.03),
        kernel_constraint=constraints.MaxNorm(0.5),
        bias_constraint=constraints.UnitNorm(-1),
    )
    source = randomised(keras.Model(x, layers.LayerNormalization()(attention(x, x))))
    net, module = built(source, tmp_path)
    assert np.isfinite(module["build"]()(normal(2, 3, 6))).all()
    assert_trains_as_keras(source, net, normal(4, 5, 6), compiled=True)


def test_batchnorm_that_keeps_its_statistics_and_trains_its_gain(tmp_path):
    x = keras.Input((3,))
    y = layers.BatchNormalization(gamma_regularizer="l2")(layers.Dense(3)(x), training=False)
    source = randomised(keras.Model(x, y + ops.stop_gradient(layers.Dense(3)(y))))
    assert_trains_as_keras(source, built(source, tmp_path)[0], normal(6, 3))


def test_noise_and_augmentation_are_stock_layers_again(tmp_path):
    steps = [
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.1, fill_mode="nearest"),
        layers.SpatialDropout2D(0.2),
        layers.GaussianNoise(0.3),
        layers.GaussianDropout(0.4),
        layers.AlphaDropout(0.1, noise_shape=(None, 1, 1, None)),
        layers.Dropout(0.25, noise_shape=(None, 1, 1, 1)),
        layers.Reshape((16, 2)),
        layers.LSTM(2, dropout=0.2, recurrent_dropout=0.3),
    ]
    net, _ = built(chain((4, 4, 2), *steps), tmp_path)
    keys = (
        "mode",
        "factor",
        "fill_mode",
        "rate",
        "stddev",
        "noise_shape",
        "dropout",
        "recurrent_dropout",
    )

    def described(found):
        kinds = tuple(type(step) for step in steps if not isinstance(step, layers.Reshape))
        configs = ((type(x), x.get_config()) for x in found if isinstance(x, kinds))
        return [(kind, json.dumps([config.get(key) for key in keys])) for kind, config in configs]

    assert described(net.layers) == described(steps)


def test_a_new_model_has_the_constants_of_the_source(tmp_path):
    scale = layers.Normalization(mean=normal(20), variance=np.abs(normal(20)) + 1)
    adapted = layers.Normalization()
    adapted.adapt(3 * normal(50, 20) + 1)
    source = keras.Sequential([keras.Input((20,)), scale, adapted])
    net, module = built(source, tmp_path)
    assert not net.trainable_weights
    np.testing.assert_allclose(module["build"]()(normal(2, 20)), source(normal(2, 20)), atol=1e-5)


def test_statistics_are_applied_inside_nested_models_and_branches():
    scope = {"keras": keras, "layers": layers, "ops": ops, "PACKAGE": "nested_statistics"}
    exec(snippets.WITH_STATISTICS + snippets.COMPUTED + snippets.NESTED + snippets.IF, scope)
    norm, x = layers.Normalization(), keras.Input((2,))
    inner = keras.Model(x, keras.Model(x, norm(x))(x))
    net = keras.Model(x, scope["If"](((None, 2), "float32"), models=[inner, inner])(x))
    norm.weights[0].assign([1.0, 2.0])
    scope["with_statistics"](net)
    np.testing.assert_allclose(inner(np.zeros((1, 2))), [[-1, -2]])


class Shrink(constraints.Constraint):
    def __call__(self, w):
        return w / 2


def test_a_constraint_that_keras_does_not_have_is_refused(tmp_path):
    source = chain((2,), layers.Dense(2, kernel_constraint=Shrink(), name="head"))
    with pytest.raises(irconv.UnsupportedError, match="--drop-training head"):
        built(source, tmp_path)
