"""Keras models, built for Keras: the saved model must train as its source does."""

import json
import runpy

import keras
import numpy as np
import pytest
from keras import constraints, layers, ops, regularizers

import irconv


def built(source, folder, **options):
    """The saved model, and what `model.py` defines."""
    irconv.build(source, "keras", folder / "out", trainable=True, verify=False, **options)
    module = runpy.run_path(str(folder / "out/model.py"))
    return keras.saving.load_model(folder / "out/model.keras"), module


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomised(model):
    for seed, variable in enumerate(model.weights):
        values = normal(*variable.shape, seed=seed) / 2
        variable.assign(np.abs(values) + 0.5 if "variance" in variable.name else values)
    return model


def size(variables):
    return sum(int(np.prod(variable.shape)) for variable in variables)


def assert_trains_alike(source, net, x, compiled=False):
    """Equal counts, equal losses in three steps, and equal results after them."""
    assert net.count_params() == source.count_params()
    assert size(net.trainable_weights) == size(source.trainable_weights)
    y, results = normal(*source(x).shape, seed=1), []
    for model in (source, net):
        model.compile(
            keras.optimizers.SGD(0.05), "mse", run_eagerly=not (compiled and model is net)
        )
        results.append(model.fit(x, y, epochs=3, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4)
    np.testing.assert_allclose(net(x), source(x), rtol=1e-4, atol=1e-4)


def chain(shape, *steps):
    return randomised(keras.Sequential([keras.Input(shape), *steps]))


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
    assert_trains_alike(source, net, normal(5, 6, 6, 4))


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
    assert_trains_alike(source, net, normal(4, 5, 6), compiled=True)


def test_batchnorm_that_keeps_its_statistics_and_trains_its_gain(tmp_path):
    x = keras.Input((3,))
    y = layers.BatchNormalization(gamma_regularizer="l2")(layers.Dense(3)(x), training=False)
    source = randomised(keras.Model(x, y + ops.stop_gradient(layers.Dense(3)(y))))
    assert_trains_alike(source, built(source, tmp_path)[0], normal(6, 3))


def test_recurrent_layers_keep_their_weights_and_penalties(tmp_path):
    penalties = {
        "kernel_constraint": constraints.MaxNorm(0.5, axis=1),
        "recurrent_regularizer": regularizers.OrthogonalRegularizer(0.1),
        "bias_regularizer": "l2",
        "return_sequences": True,
    }
    frozen = layers.GRU(2, return_sequences=True, go_backwards=True, trainable=False)
    source = chain(
        (None, 3),
        layers.Bidirectional(layers.LSTM(2, **penalties)),
        layers.Bidirectional(layers.GRU(2, **penalties), backward_layer=frozen),
        layers.SimpleRNN(2, activation="relu", return_sequences=True),
        layers.GRU(2, recurrent_activation="hard_sigmoid", reset_after=False, **penalties),
    )
    net, _ = built(source, tmp_path)
    for got, want in zip(net.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_array_equal(got, want)
    assert_trains_alike(source, net, normal(4, 3, 3))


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


class Shrink(constraints.Constraint):
    def __call__(self, w):
        return w / 2


def test_a_constraint_that_keras_does_not_have_is_refused(tmp_path):
    source = chain((2,), layers.Dense(2, kernel_constraint=Shrink(), name="head"))
    with pytest.raises(irconv.UnsupportedError, match="--drop-training head"):
        built(source, tmp_path)
