"""Keras runs between any two layers, the caller's state is spared, and no weight goes missing."""

import json
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_cases import PLAIN, exact
from keras_sources import agrees, noise, randomise

from irconv.core.errors import SourceError
from irconv.core.interfaces.source import Reading
from irconv.frontends.keras import identify
from irconv.frontends.keras.files import trust

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[keras, tf_keras], ids=["keras3", "keras2"])
def k(request):
    return request.param


def tagger(k):
    L = k.layers
    inner = k.Sequential([k.Input((None, 4)), L.Dense(4, name="mix"), L.Dropout(0.5)], name="inner")
    layers = [L.Embedding(9, 4, mask_zero=True, name="table"), inner]
    layers += [L.GlobalAveragePooling1D(name="pool"), L.Dense(3, "softmax", name="head")]
    return randomise(k.Sequential([k.Input((None,), dtype="int32", name="ids"), *layers]))


IDS = np.int32([[1, 2, 0], [0, 0, 3]])


def test_keras_runs_between_inner_tensors(k):
    model = tagger(k)
    table, kernel, bias, head, offset = model.get_weights()
    mixed = table[IDS] @ kernel + bias
    pooled = np.stack([mixed[0, :2].mean(0), mixed[1, 2]])
    logits = pooled @ head + offset
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    source = identify(model, Reading())
    for feed, wanted in [
        ({"ids": IDS}, {"inner/mix": mixed, "pool": pooled, "head/Add": logits}),
        ({"pool": pooled}, {"head": shares, "head/Add": logits}),
        ({"head/Add": logits}, {"head": shares}),
    ]:
        for got, want in zip(source.run(feed, list(wanted)), wanted.values(), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)
    assert model.layers[-1].activation is k.activations.softmax


def test_keras_runs_beside_a_random_output():
    class Noise(keras.layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x))

    x = keras.Input((3,), name="x")
    model = keras.Model(x, [keras.layers.ReLU(name="mean")(x), Noise(name="sample")(x)])
    data = noise(2, 3)
    mean, sample = identify(model, Reading()).run({"x": data}, ["mean", "sample"])
    assert np.array_equal(mean, np.maximum(data, 0))
    assert not np.allclose(sample, data)


def test_the_caller_is_left_alone_in_several_threads(k):
    model = tagger(k)

    def use(_):
        return identify(model, Reading()).run({"ids": IDS}, ["head"])[0]

    def draws(action):
        k.utils.set_random_seed(3)
        name = [k.layers.Dense(1).name for _ in range(2)][-1]  # the first may have no number
        action()
        step = int(k.layers.Dense(1).name.split("_")[1]) - int(name.split("_")[1])
        weight = np.asarray(k.initializers.RandomNormal()((1,))).item()
        return step, random.random(), np.random.rand(), float(tf.random.normal([])), weight

    def in_threads():
        with ThreadPoolExecutor(3) as pool:
            for result in pool.map(use, range(3)):
                np.testing.assert_allclose(result, expected, atol=1e-6)

    expected, config = np.asarray(model(IDS)), model.get_config()
    calls = [len(layer._inbound_nodes) for layer in model._flatten_layers()]
    try:
        assert draws(in_threads) == draws(lambda: None)
    finally:
        tf.random.set_seed(None)
    assert calls == [len(layer._inbound_nodes) for layer in model._flatten_layers()]
    assert model.get_config() == config


def block(k, count):
    class Block(k.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.parts = [k.layers.Dense(4) for _ in range(count)]

        def build(self, shape):
            for part in self.parts:
                part.build(shape)

        def call(self, x):
            return sum(part(x) for part in self.parts)

    return Block


def test_weights_that_no_layer_takes_are_refused(k, tmp_path):
    model = k.Sequential([k.Input((4,)), block(k, 2)()])
    model.compile(k.optimizers.Adam(use_ema=True), "mse", metrics=[k.metrics.AUC()])
    model.optimizer.build(model.trainable_variables)
    model.save(path := tmp_path / "model.keras")
    agrees(path, [noise(2, 4)], custom_objects={"Block": block(k, 2)})
    source = identify(path, Reading(custom_objects={"Block": block(k, 2)}))
    assert len(source.weights()) == 4
    assert "moving average" in source.notes[0]
    with pytest.raises(SourceError, match="no layer of the loaded model"):
        identify(path, Reading(custom_objects={"Block": block(k, 1)})).lower()


def test_weights_are_not_made_up(k):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head = k.layers.Dense(3), k.layers.Dense(2, name="head")

        def call(self, x, training=False):
            return self.body(x) if training else self.head(self.body(x))

        def build(self, shape):
            self.built = True

    model = Net()
    model(noise(1, 4), training=True)
    with pytest.raises(SourceError, match="'head' is not fully built"):
        identify(model, Reading(inputs=["x:Nx4"])).lower()
    assert len(model.weights) == 2
    model(noise(1, 4))
    agrees(model, [noise(2, 4)], inputs=["x:Nx4"])


def test_a_variable_that_keras_does_not_track_is_a_weight():
    gain = keras.Variable(noise(6), name="gain")
    layer = keras.layers.Lambda(lambda x: x * gain, name="scale")
    assert "scale/gain" in exact(keras, layer, PLAIN).graph.initializers


def node_layer(operator, **attributes):
    node = {"name": "node", "op": operator, "input": ["x"], "attr": attributes}
    return {"class_name": "TensorFlowOpLayer", "config": {"name": "node", "node_def": node}}


@pytest.mark.parametrize(
    "item",
    [
        node_layer("ReadFile"),
        node_layer("AnOperatorOfTomorrow"),
        node_layer("PartitionedCall", f={"func": {"name": "other"}}),
        {"class_name": "TFOpLambda", "config": {"function": "nn.a_function_of_tomorrow"}},
        {"class_name": "TFOpLambda", "config": {"function": "compat.v1.nn.raw_rnn"}},
        {"class_name": "Own", "registered_name": "TFOpLambda", "config": {"function": "print"}},
    ],
)
def test_tensorflow_nodes_need_trust_unless_listed(item, tmp_path):
    with pytest.raises(SourceError, match="--trust"):
        trust.check(tmp_path, {"config": {"layers": [item]}}, (), reads_other_files=False)


def test_harmless_tensorflow_nodes_need_no_trust(tmp_path):
    x = tf_keras.Input((3,))
    config = node_layer("Tanh", T={"type": "DT_FLOAT"})["config"]
    y = tf_keras.src.engine.base_layer.TensorFlowOpLayer(**config)(tf.nn.relu6(x))
    tf_keras.Model(x, y).save(path := tmp_path / "model.h5")
    agrees(path, [noise(2, 3)])


def test_an_archive_that_links_to_other_files_needs_trust(tmp_path):
    with h5py.File(weights := tmp_path / "model.weights.h5", "w") as file:
        file["layers"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.writestr("config.json", "{}")
        archive.write(weights, weights.name)
    with pytest.raises(SourceError, match="other files"):
        identify(path, Reading()).lower()
