"""What the stock layers and the weights of either Keras do in training reaches the IR."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_imports import Imported, chain
from keras_sources import noise

import irconv
from irconv.core.training import Kind

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


@both
def test_weights_train_as_keras_lists_them(k):
    base = k.Sequential([k.Input((4,)), k.layers.Dense(4, name="a")], name="base")
    base.trainable = False
    norm = k.layers.BatchNormalization(name="fixed", trainable=False)
    source = chain(k, (4,), base, norm, k.layers.BatchNormalization(name="live"))
    got = Imported(source)
    buffers = {name for name, value in got.weights.items() if "buffer" in value.meta}
    assert buffers == {f"{n}/moving_{s}" for n in ("fixed", "live") for s in ("mean", "variance")}
    assert len(got.behaviours(Kind.FROZEN)) == 4
    assert got.owners(Kind.FROZEN) == ["base/a", "fixed"]
    assert len(got.weights) - len(buffers) - 4 == len(source.trainable_weights)
    assert got.owners(Kind.FIXED_STATISTICS) == ["fixed"]
    assert got.owners(Kind.BATCH_STATISTICS) == ["live"]


def test_lora_freezes_the_base_kernel():
    got = Imported(chain(keras, (4,), keras.layers.Dense(3, lora_rank=2, name="d")))
    assert [n for n, x in got.weights.items() if x.meta["training"]] == ["d/kernel"]
    assert got.owners(Kind.FROZEN) == ["d"]


@both
def test_each_call_has_the_mode_that_keras_gives_it(k):
    """The versions differ in whether a stated mode lasts, so the statistics are the reference."""
    norms = [k.layers.BatchNormalization(name=name) for name in "abc"]
    x = k.Input((4,))
    inner = k.Sequential([k.Input((4,)), norms[1]], name="inner")
    source = k.Model(x, norms[2](inner(norms[0](x), training=False)))
    got = Imported(source)
    before = [np.array(norm.moving_mean) for norm in norms]
    source(noise(5, 4), training=True)
    moved = [
        n.name for n, old in zip(norms, before, strict=True) if (n.moving_mean != old).numpy().any()
    ]
    assert got.owners(Kind.BATCH_STATISTICS) == moved
    assert "inner/b" in got.owners(Kind.FIXED_STATISTICS)


@both
def test_regularisers_and_constraints_are_configs_of_keras_3(k):
    dense = k.layers.Dense(
        3,
        kernel_regularizer=k.regularizers.L1L2(0.1, 0.2),
        bias_regularizer="l1",
        kernel_constraint=k.constraints.MinMaxNorm(0.2, 0.4, axis=[0, 1]),
        activity_regularizer=k.regularizers.L2(0.3),
    )
    source = chain(k, (4,), dense)
    got = Imported(source)
    y, (kernel, bias) = source(got.feed[0], training=True), dense.get_weights()
    first, second = map(keras.regularizers.get, got.configs(Kind.REGULARIZER))
    activity = keras.layers.ActivityRegularization(**got.configs(Kind.KERAS_LAYER)[0])
    activity(y.numpy())
    assert np.isclose(first(kernel) + second(bias) + activity.losses[0], sum(source.losses))
    constraint = keras.constraints.get(got.configs(Kind.CONSTRAINT)[0])
    assert np.allclose(constraint(kernel), dense.kernel.constraint(kernel))
    assert not got.refused


@both
def test_a_users_own_penalties_are_refused(k):
    layers = [
        k.layers.Dense(3, name="a", kernel_regularizer=lambda w: tf.reduce_sum(w)),
        k.layers.Dense(3, name="b", bias_constraint=lambda w: w * 0),
        k.layers.Dense(3, name="c", activity_regularizer=lambda y: tf.reduce_sum(y)),
    ]
    assert set(Imported(chain(k, (4,), *layers)).refused) == {"a", "b", "c"}


def test_losses_added_to_a_model_of_keras_2_are_refused():
    source = chain(tf_keras, (4,), dense := tf_keras.layers.Dense(3, name="d"))
    source.add_loss(tf.reduce_mean(source.outputs[0]))
    dense.add_loss(lambda: tf.reduce_sum(dense.kernel))
    refused = Imported(source).refused
    assert len(refused) == 2
    assert "add_loss" in refused["d"]


@both
def test_a_penalty_on_an_unused_result_is_refused(k):
    gru = k.layers.GRU(2, return_state=True, activity_regularizer="l2", name="g")
    x = k.Input((3, 4))
    assert "g" in Imported(k.Model(x, gru(x)[0])).refused


@both
def test_noise_layers(k):
    layers = k.layers
    got = Imported(
        chain(
            k,
            (4, 5, 6),
            layers.Dropout(0.1),
            layers.Dropout(0.2, noise_shape=(None, 1, 1, 1)),
            layers.Dropout(0.3, noise_shape=(5, 6)),
            layers.SpatialDropout2D(0.4),
            layers.SpatialDropout2D(0.5, data_format="channels_first"),
            layers.AlphaDropout(0.6),
            layers.GaussianDropout(0.7),
            layers.GaussianNoise(0.15),
            lambda x: layers.Dropout(0.8)(x, training=False),
            lambda x: layers.GaussianNoise(0.9)(x, training=False),
        )
    )
    assert got.rates == [0.1]
    assert [(x["rate"], x["shared"]) for x in got.settings(Kind.SHARED_DROPOUT)] == [
        (0.2, [1, 2, 3]),
        (0.3, [0, 1]),
        (0.4, [1, 2]),
        (0.5, [2, 3]),
    ]
    assert got.settings(Kind.ALPHA_DROPOUT) == [{"rate": 0.6}]
    assert got.settings(Kind.GAUSSIAN_DROPOUT) == [{"rate": 0.7}]
    assert got.settings(Kind.GAUSSIAN_NOISE) == [{"stddev": 0.15}]


@both
def test_dropout_in_attention(k):
    steps = [
        lambda x: k.layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x),
        lambda x: k.layers.Attention(dropout=0.2)([x, x]),
        lambda x: k.layers.AdditiveAttention(dropout=0.3)([x, x]),
    ]
    if k is keras:
        steps.append(lambda x: k.layers.GroupQueryAttention(2, 2, 1, dropout=0.4)(x, x))
    rates = [0.1, 0.2, 0.3, 0.4][: len(steps)]
    steps.append(lambda x: k.layers.MultiHeadAttention(2, 2, dropout=0.5)(x, x, training=False))
    got = Imported(chain(k, (3, 4), *steps))
    assert (got.rates, got.refused) == (rates, {})


@both
def test_dropout_in_recurrent_layers(k):
    layers, whole = k.layers, {"return_sequences": True}
    got = Imported(
        chain(
            k,
            (3, 4),
            layers.SimpleRNN(2, dropout=0.1, name="plain", **whole),
            layers.Bidirectional(layers.GRU(2, recurrent_dropout=0.2, **whole), name="both"),
            layers.RNN(layers.LSTMCell(2, dropout=0.3, implementation=1), name="gates", **whole),
            layers.LSTM(2, dropout=0.4, name="fast", **whole),
            layers.RNN([layers.GRUCell(2, dropout=0.5), layers.GRUCell(2)], name="stack"),
        )
    )
    assert got.settings(Kind.RECURRENT_DROPOUT) == [{"rate": 0.2}]
    assert set(got.refused) == {"gates", "stack"}
    # The fast path of Keras 2 draws a new mask for each step.
    assert got.rates == ([] if k is keras else [0.4])
    assert got.owners(Kind.STEP_DROPOUT) == ["fast", "gates", "plain"][k is tf_keras :]


@both
def test_time_distributed(k):
    wrap = k.layers.TimeDistributed
    source = chain(
        k,
        (3, 4),
        wrap(k.layers.Dense(4, activity_regularizer="l2")),
        wrap(k.layers.Dropout(0.2, noise_shape=(None, 1))),
        wrap(k.layers.BatchNormalization(), name="norm"),
    )
    got = Imported(source)
    source(got.feed[0], training=True)
    assert len(got.behaviours(Kind.KERAS_LAYER)) == len(source.losses)
    assert got.settings(Kind.SHARED_DROPOUT) == [{"rate": 0.2, "shared": [1]}]
    assert set(got.refused) == ({"norm"} if k is keras else set())  # which goes step by step


@both
def test_batchnorm_that_differs_only_in_training_is_refused(k):
    layers = [
        k.layers.BatchNormalization(renorm=True, name="renorm"),
        k.layers.BatchNormalization(axis=0 if k is keras else [1, 2], name="axes"),
        k.layers.Masking(),
        k.layers.BatchNormalization(name="masked"),
    ]
    x = y = k.Input((3, 4), batch_size=3)
    for layer in layers:
        y = layer(y)
    assert set(Imported(k.Model(x, y)).refused) == {"renorm", "axes", "masked"}


@both
def test_augmentation_is_a_layer_of_keras_3_or_refused(k):
    layers = [
        k.layers.RandomFlip("horizontal"),
        k.layers.RandomRotation(0.2, fill_mode="nearest"),
        k.layers.RandomContrast(0.3, name="contrast"),
        *([k.layers.RandomErasing(0.5), k.layers.RandomCrop(6, 6)] if k is keras else []),
    ]
    got = Imported(chain(k, (6, 6, 3), *layers))
    built = [
        getattr(keras.layers, item["layer"])(**json.loads(item["config"]))
        for item in got.settings(Kind.KERAS_LAYER)
    ]
    assert got.configs(Kind.KERAS_LAYER)[0] == {"mode": "horizontal"}
    assert (built[1].factor, built[1].fill_mode) == ((-0.2, 0.2), "nearest")
    assert len(built) == (4 if k is keras else 2)
    assert list(got.refused) == [layers[-1].name]


def test_a_keras_build_augments_only_in_training(tmp_path):
    layers = [tf_keras.layers.RandomFlip(), tf_keras.layers.Dense(2)]
    irconv.build(chain(tf_keras, (4, 4, 3), *layers), "keras", tmp_path / "out", trainable=True)
    built, x = keras.saving.load_model(tmp_path / "out" / "model.keras"), noise(32, 4, 4, 3)
    assert not np.allclose(built(x, training=True), built(x, training=False))


@both
def test_stop_gradient(k):
    stop = keras.ops.stop_gradient if k is keras else tf.stop_gradient
    source = chain(k, (4,), stop, k.layers.Lambda(lambda x: x + tf.stop_gradient(x), name="l"))
    assert len(Imported(source).behaviours(Kind.STOP_GRADIENT)) == 2
