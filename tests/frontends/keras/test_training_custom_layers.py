"""What a user's own Keras code does in training is carried, or refused by the layer's name."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_imports import Imported, chain, custom
from keras_sources import noise

import irconv
from irconv.core.interfaces.source import Reading
from irconv.core.training import Kind, Training
from irconv.frontends import identify

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def _turned(x):
    """It needs a free size, so the layer around it is traced."""
    return tf.reshape(x, [tf.shape(x)[0], -1, 4])[:, ::-1]


@both
@pytest.mark.parametrize("between", [lambda x: x + x, _turned], ids=["expanded", "traced"])
def test_inner_layers_keep_their_modes(k, between):
    def call(self, x, training):
        x = self.drop(between(self.passed(x, training=training)))
        return self.off(self.fixed(self.implied(x), training=False), training=False)

    norms = {n: k.layers.BatchNormalization(name=n) for n in ("passed", "implied", "fixed")}
    layer = custom(k, call, drop=k.layers.Dropout(0.25), off=k.layers.Dropout(0.5), **norms)
    got = Imported(chain(k, (2, 4), layer))
    assert got.owners(Kind.BATCH_STATISTICS) == ["own/implied", "own/passed"]
    assert got.owners(Kind.FIXED_STATISTICS) == ["own/fixed"]
    assert (got.rates, got.refused, len(got.weights)) == ([0.25], {}, 12)
    assert "If" not in got.operators


@both
def test_a_layer_called_only_in_training(k):
    def call(self, x, training):
        return self.dense(self.drop(x, training=True) if training else x)

    layer = custom(k, call, drop=k.layers.Dropout(0.25), dense=k.layers.Dense(2))
    got = Imported(chain(k, (4,), layer))
    assert (got.rates, got.refused) == ([0.25], {})
    assert "If" not in got.operators


@both
def test_a_layer_in_inference_mode_has_no_training_code(k):
    layer = custom(k, lambda self, x, training: tf.nn.dropout(x, 0.5) if training else x + 1)
    got = Imported(chain(k, (4,), lambda x: layer(x, training=False)))
    assert (got.rates, got.behaviours(*Kind)) == ([], [])


@both
def test_stochastic_depth_is_dropout_of_samples(k):
    kind = importlib.import_module(f"{k.__name__}.src.applications.convnext").StochasticDepth

    def call(self, x, training):
        mask = tf.floor(0.75 + tf.random.uniform([tf.shape(x)[0], 1, 1, 4]))
        return x + (x / 0.75 * mask if training else x)

    got = Imported(chain(k, (2, 3, 4), kind(0.2), kind(0.0), custom(k, call)))
    assert got.settings(Kind.SHARED_DROPOUT) == [
        {"rate": 0.2, "shared": [1, 2, 3]},
        {"rate": 0.25, "shared": [1, 2]},
    ]
    assert not {"If", "RandomUniformLike"} & set(got.operators)


def test_spelled_out_noise_is_told():
    def call(self, x, training):
        if training:
            x = x + keras.random.normal(keras.ops.shape(x), stddev=0.3)
            x = x * tf.random.normal(tf.shape(x), 1, 0.5)
        x = keras.ops.tanh(x)
        return keras.random.dropout(x, 0.1) if training else x

    got = Imported(chain(keras, (4,), custom(keras, call)))
    assert got.settings(Kind.GAUSSIAN_NOISE) == [{"stddev": 0.3}]
    assert got.settings(Kind.GAUSSIAN_DROPOUT) == [{"rate": 0.2}]
    assert got.rates == [0.1]
    assert "If" not in got.operators


def test_other_noise_stays_as_it_is_written():
    """One mask for two tensors is not two dropouts."""

    def call(self, x, training):
        y = tf.exp(x)
        if training:
            mask = tf.cast(keras.random.uniform(tf.shape(x)) >= 0.5, x.dtype) * 2
            x, y = x * mask, y * mask
        return tf.stack([x, y])

    got = Imported(chain(keras, (50,), custom(keras, call)))
    ((x, y),) = got.in_training()
    assert (got.rates, got.refused) == ([], {})
    assert np.array_equal(x == 0, y == 0)
    assert 0.3 < np.mean(x == 0) < 0.7


@both
def test_code_under_if_training_is_a_small_if(k):
    def call(self, x, training):
        x = self.a(x)
        x = self.b(tf.tanh(x) * self.gain if training else tf.exp(x))
        return self.c(x) if training else x - 1

    dense = {name: k.layers.Dense(4, name=name) for name in "abc"}
    dense["c"](noise(1, 4))  # no call in inference builds it
    got = Imported(chain(k, (4,), custom(k, call, weights={"gain": {"shape": ()}}, **dense)))
    assert np.allclose(got.in_training()[0], got.source(got.feed[0], training=True), atol=1e-5)
    outside = [node.op_type for node in got.model.graph if node.op_type != "Identity"]
    assert outside == ["MatMul", "Add", "If", "MatMul", "Add", "If"]
    assert (got.owners(Kind.MODE), got.refused, len(got.weights)) == (["own"], {}, 7)


def test_the_learning_phase_of_keras_2():
    layer = tf_keras.layers.Lambda(lambda x: tf_keras.backend.in_train_phase(x * 2, x))
    got = Imported(chain(tf_keras, (4,), layer))
    assert np.allclose(got.in_training()[0], got.feed[0] * 2)


@both
def test_each_variable_is_one_weight(k):
    """Equal values, scalars, and variables that are only read through a formula."""

    def call(self, x, training):
        ops = keras.ops if k is keras else tf
        return ops.matmul(x * ops.exp(self.a) + self.b, ops.transpose(self.w)) * self.s + self.t

    shapes = {"a": (), "b": (), "w": (4, 4), "s": (4,), "t": (4,)}
    weights = {name: {"shape": shape, "trainable": name != "t"} for name, shape in shapes.items()}
    layer = custom(k, call, weights=weights)
    source = chain(k, (4,), layer, layer)
    layer.b.assign(layer.a)
    got = Imported(source)
    assert set(got.weights) == {f"own/{name}" for name in shapes}
    assert [name for name, value in got.weights.items() if "buffer" in value.meta] == ["own/t"]
    assert not got.refused


@both
def test_the_weights_of_a_loop_are_kept(k):
    layer = k.layers.RNN([k.layers.LSTMCell(2), k.layers.GRUCell(2)])
    got = Imported(chain(k, (3, 4), layer))
    assert (len(got.weights), got.refused) == (6, {})


@tf.custom_gradient
def _reversed_gradient(x):
    return tf.identity(x), lambda gradient: -gradient


def _adds_loss(self, x, training):
    self.add_loss(tf.reduce_sum(self.w**2))
    return x + x


def _counts(self, x, training):
    if training:
        self.w.assign(self.w + 1)
    return x * self.w


LOST = {
    "custom gradient": lambda self, x, training: _reversed_gradient(x),
    "add_loss": _adds_loss,
    "assigned": _counts,
    "NumPy": lambda self, x, training: x * (np.random.uniform() if training else 0.5),
    "no translation": lambda self, x, training: x * tf.random.gamma([], 2.0) if training else x,
    "another shape": lambda self, x, training: x[:, :2] if training else x,
}


@both
def test_what_cannot_be_carried_is_refused_by_name(k):
    weights = {"w": {"shape": (), "trainable": False}}
    layers = [custom(k, call, f"l{i}", weights) for i, call in enumerate(LOST.values())]
    swish = custom(k, lambda self, x, training: tf.nn.silu(x))  # whose own gradient is the true one
    refused = Imported(chain(k, (4,), swish, *layers)).refused
    assert sorted(refused) == [layer.name for layer in layers]
    assert all(cause in refused[layer.name] for cause, layer in zip(LOST, layers, strict=True))


@both
def test_reading_the_training_code_leaves_the_source_unchanged(k):
    def call(self, x, training):
        if training:
            self.steps += 1
        return self.norm(x, training=training)

    norm, method = k.layers.BatchNormalization(), k.layers.Layer.__call__
    layer = custom(k, call, steps=0, norm=norm)
    source = chain(k, (4,), layer)
    before = source.get_weights()
    model = identify(source, Reading(trainable=True, training=True)).lower()
    assert "'steps'" in Training.of(model).behaviours[0].detail
    assert (layer.steps, k.layers.Layer.__call__) == (0, method)
    assert all(map(np.array_equal, before, source.get_weights()))


def test_masks_pass_through_a_traced_layer():
    def call(self, x, training):
        return self.rnn(self.embed(tf.cast(x, tf.int32)))

    parts = {"embed": keras.layers.Embedding(5, 3, mask_zero=True)}
    layer = custom(keras, call, rnn=keras.layers.GRU(2, dropout=0.3), **parts)
    got = Imported(chain(keras, (3,), layer), feed=[np.float32([[1, 2, 0], [3, 0, 0]])])
    assert got.settings(Kind.STEP_DROPOUT) == [{"rate": 0.3}]


def test_a_layer_that_always_trains_is_still_refused():
    def call(self, x, training):
        return self.drop(_turned(x), training=True)

    with pytest.raises(irconv.UnsupportedError, match="training=True"):
        Imported(chain(keras, (2, 4), custom(keras, call, drop=keras.layers.Dropout(0.5))))


def test_a_subclassed_model_trains_alike_in_pytorch(tmp_path):
    import torch

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.norm = keras.layers.Dense(4, name="a"), keras.layers.BatchNormalization()

        def call(self, x, training=None):
            x = self.norm(self.a(x))
            x = x + tf.stop_gradient(tf.round(x) - x)
            return x * x if training else x

    source, x = Net(), noise(6, 4)
    source(x)
    irconv.build(source, "torch", tmp_path / "out", inputs=["x:Nx4"], trainable=True, verify=False)
    spec = importlib.util.spec_from_file_location("built", tmp_path / "out" / "model.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    built = module.load().train()
    (built(torch.from_numpy(x)) * torch.from_numpy(x)).sum().backward()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(source(x, training=True) * x)
    want = tape.gradient(loss, source.a.kernel)
    assert np.allclose(built.a.weight.grad.T, want, atol=1e-3)
