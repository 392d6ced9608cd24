"""Keras's files and live models: telling, loading, trusting, naming, and custom layers."""

import json
import subprocess
import sys
import zipfile

import h5py
import keras
import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
import tf_keras
from keras_sources import agrees, noise, operators, randomise

import irconv
from irconv.core.errors import SourceError, UnsupportedError, UsageError
from irconv.core.interfaces.source import Reading
from irconv.frontends.keras import identify

FORMATS = pytest.mark.parametrize(
    ("k", "suffix"),
    [(k, suffix) for k in (keras, tf_keras) for suffix in (".keras", ".h5")],
    ids=lambda item: getattr(item, "__name__", item),
)
VERSIONS = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def towers(k):
    L = k.layers
    layers = [L.Conv2D(3, 3, name="conv"), L.BatchNormalization(momentum=0.8, name="norm")]
    layers += [L.Activation("hard_sigmoid"), L.Dropout(0.25), L.Flatten()]
    tower = k.Sequential([k.Input((5, 5, 2)), *layers], name="tower")
    left, right = k.Input((5, 5, 2), name="left"), k.Input((5, 5, 2), name="right")
    joined = L.Concatenate(name="joined")([tower(left), tower(right)])
    return randomise(k.Model([left, right], [L.Dense(2, name="scores")(joined), joined]))


def lowered(given, **options):
    return identify(given, Reading(**options)).lower()


def saved(model, path):
    model.save(path)
    return path


@FORMATS
def test_a_file_is_told_by_content_and_keeps_its_names(k, suffix, tmp_path):
    original = towers(k)
    path = saved(original, tmp_path / f"model{suffix}").rename(tmp_path / "model.bin")
    model = agrees(path, [noise(2, 5, 5, 2), noise(2, 5, 5, 2) ** 2])
    graph, source = model.graph, identify(path, Reading())
    assert source.framework == k.__name__
    assert [x.name for x in (*graph.inputs, *graph.outputs)] == [
        "left",
        "right",
        "scores",
        "joined",
    ]
    weights = source.weights()
    assert len(weights) == len(original.weights)
    assert set(weights) == {name for name in graph.initializers if "constant" not in name}
    kernel = original.get_layer("tower").get_layer("conv").get_weights()[0]
    assert np.array_equal(weights["tower/conv/kernel"], kernel)
    assert np.array_equal(graph.initializers["tower/conv/kernel"].const_value.numpy(), kernel)
    norm = graph.node("tower/norm/BatchNormalization")
    assert norm.attributes["momentum"].value == pytest.approx(0.8)
    assert operators(model).count("Dropout") == 2


def test_a_masked_model_builds(tmp_path):
    L = keras.layers
    layers = [L.Embedding(9, 4, mask_zero=True), L.Bidirectional(L.LSTM(3)), L.Dense(2)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    report = irconv.build(ir.to_proto(lowered(model)), target="onnx", output=tmp_path / "built")
    assert report.verification.status == "passed"


@VERSIONS
def test_dictionaries_name_the_ports(k):
    ports = {"b": k.Input((2,), name="b"), "a": k.Input((2,), name="a")}
    model = k.Model(ports, {"gap": ports["a"] - ports["b"], "same": ports["a"]})
    graph = agrees(model, [noise(1, 2), noise(1, 2) ** 2]).graph
    assert [x.name for x in (*graph.inputs, *graph.outputs)] == ["a", "b", "gap", "same"]


def test_telling_imports_no_framework(tmp_path):
    path = saved(towers(keras), tmp_path / "model.keras")
    code = (
        "import sys; from irconv.core.interfaces.source import Reading\n"
        "from irconv.frontends import keras\n"
        "assert keras.identify(sys.argv[1], Reading()) and not keras.identify(1, Reading())\n"
        "assert not {'keras', 'tf_keras', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)


@FORMATS
def test_a_nested_lambda_needs_trust(k, suffix, tmp_path):
    inner = k.Sequential([k.Input((3, 4)), k.layers.TimeDistributed(k.layers.Lambda(lambda x: -x))])
    path = saved(k.Sequential([k.Input((3, 4)), inner]), tmp_path / f"model{suffix}")
    with pytest.raises(SourceError, match="--trust"):
        lowered(path)
    agrees(path, [noise(2, 3, 4)], trust=True)


@pytest.mark.parametrize(
    "item",
    [
        {"module": "os", "class_name": "function", "config": "getcwd"},
        {"module": "builtins", "class_name": "function", "config": "print"},
        {"module": "keras.utils", "class_name": "function", "config": "get_file"},
        {"module": "keras.layers", "class_name": "os.environ", "config": {}},
        {"class_name": "TFOpLambda", "config": {"function": "io.write_file"}},
        {"class_name": "TFSMLayer", "config": {"filepath": "elsewhere"}},
    ],
)
def test_a_config_that_names_other_code_needs_trust(item, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "2.15.0"}')
        archive.writestr("config.json", json.dumps({"config": {"layers": [item]}}))
    with pytest.raises(SourceError, match="--trust"):
        lowered(path)


def test_files_that_hold_no_model(tmp_path):
    model = towers(keras)
    model.save_weights(tmp_path / "only.weights.h5")
    with pytest.raises(SourceError, match="weights only"):
        lowered(tmp_path / "only.weights.h5")
    for suffix in (".keras", ".h5"):
        path = saved(model, tmp_path / f"model{suffix}")
        path.write_bytes(path.read_bytes()[:2000])
        with pytest.raises(SourceError, match="truncated or corrupt"):
            lowered(path)
    with h5py.File(saved(model, tmp_path / "linked.h5"), "a") as file:
        file["more"] = h5py.ExternalLink(str(tmp_path / "only.weights.h5"), "/")
    with pytest.raises(SourceError, match="other files"):
        lowered(tmp_path / "linked.h5")


def custom_classes(k):
    class Gain(k.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:])

        def call(self, x):
            return tf.math.cumsum(x, axis=1) * self.gain

    class Block(k.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner, self.drop = k.layers.Dense(4, name="inner"), k.layers.Dropout(0.5)

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x, training=None):
            return x + self.drop(self.inner(x), training=training)

    return {"Gain": Gain, "Block": Block}


@pytest.mark.parametrize(("k", "suffix"), [(keras, ".keras"), (tf_keras, ".h5")])
def test_custom_layers(k, suffix, tmp_path):
    classes = custom_classes(k)
    layers = [classes["Gain"](name="own"), classes["Block"](name="block"), k.layers.Dense(2)]
    path = saved(randomise(k.Sequential([k.Input((None, 4)), *layers])), tmp_path / f"m{suffix}")
    with pytest.raises(SourceError, match=r"custom_objects=\{'(Gain|Block)'"):
        lowered(path)
    model = agrees(path, [noise(2, 3, 4)], custom_objects=classes)
    assert {"own/gain", "block/inner/kernel"} <= set(model.graph.initializers)
    assert "Dropout" in operators(model)


def test_a_traced_layer_takes_and_gives_masks():
    class Shift(keras.layers.Layer):
        def call(self, x, mask=None):
            return x * tf.cast(mask, x.dtype)[..., None] + 1

        def compute_mask(self, x, mask=None):
            return mask if keras.backend.is_keras_tensor(mask) else tf.reverse(mask, [1])

    L = keras.layers
    layers = [L.Embedding(9, 4, mask_zero=True), Shift(), L.GlobalAveragePooling1D()]
    model = randomise(keras.Sequential([keras.Input((3,), dtype="int32"), *layers]))
    agrees(model, [np.array([[1, 2, 0], [0, 0, 3]], np.int32)])


@VERSIONS
def test_a_subclassed_model_needs_its_inputs_stated(k):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.conv = k.layers.Conv1D(3, 2, name="conv")
            self.norm = k.layers.BatchNormalization(name="norm")

        def call(self, inputs, training=False):
            return self.norm(self.conv(inputs[0]), training=training) * inputs[1]

    model, data = Net(), [noise(2, 5, 4), noise(2, 1, 3)]
    model([tf.constant(x) for x in data])
    with pytest.raises(UsageError, match="--input"):
        lowered(model)
    result = agrees(randomise(model), data, inputs=["x:NxTx4", "gate:Nx1x3"])
    assert "BatchNormalization" in operators(result)
    assert "conv/kernel" in result.graph.initializers


def test_what_inference_cannot_hold_is_refused():
    x = keras.Input((3, 4), batch_size=2)
    with pytest.raises(UnsupportedError, match="training=True"):
        lowered(keras.Model(x, keras.layers.Dropout(0.5)(x, training=True)))
