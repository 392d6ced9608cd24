"""Frozen graphs, SavedModels and TFLite files: how they are told, read and distrusted."""

import subprocess
import sys

import helpers
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow_sources import (
    assert_close,
    dense,
    frozen,
    graph_def,
    lowered,
    names,
    normal,
    operators,
    placeholder,
    run,
    source,
    v1,
)

from irconv import SourceError, UnsupportedError, UsageError
from irconv.core.interfaces.source import Reading
from irconv.frontends.tensorflow import identify


def two_heads():
    x = placeholder() @ tf.constant(normal(4, 3), name="weights")
    return tf.tanh(x, "b"), tf.nn.relu(x, "a")


@pytest.mark.parametrize("name", ["model.pb", "saved_model.pb", "model.meta", "model.tflite"])
def test_onnx_is_never_taken_for_tensorflow(tmp_path, name):
    model = onnx.parser.parse_model("<ir_version: 1> g (float[1] x) => (float[1] y) {y = Relu(x)}")
    model.producer_name = "tf2onnx"
    (tmp_path / name).write_bytes(model.SerializeToString())
    assert identify(tmp_path / name, Reading()) is None


def test_no_framework_is_needed_until_the_graph_is_read(tmp_path):
    code = f"""
import sys
from irconv import SetupError, frontends
from irconv.core.interfaces.source import Reading
source = frontends.identify({str(frozen(tmp_path, two_heads))!r}, Reading())
assert "tensorflow" not in sys.modules
sys.path[:] = []
try:
    source.lower()
except SetupError as error:
    print(error)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert 'pip install -e ".[tensorflow]"' in said.stdout


@pytest.mark.parametrize("name", ["graph.onnx", "saved_model.pb", "graph.pbtxt"])
def test_a_frozen_graph(tmp_path, name):
    tf.io.write_graph(graph_def(two_heads), str(tmp_path), name, as_text=name.endswith("txt"))
    assert names(lowered(tmp_path / name).graph.outputs) == ["b", "a"]
    assert list(source(tmp_path / name).weights()) == ["weights"]


def test_a_shape_may_be_overruled(tmp_path):
    path = frozen(tmp_path, lambda: tf.nn.max_pool2d(placeholder("x", (1, 8, 8, 2)), 3, 2, "SAME"))
    assert lowered(path, inputs=["x:Nx11xWx2"]).graph.inputs[0].shape[1] == 11


@pytest.mark.parametrize("is_noted", [True, False])
def test_an_old_placeholder_is_no_scalar(tmp_path, is_noted):
    graph = graph_def(two_heads)
    graph.versions.producer = 21
    graph.node[0].attr["shape"].shape.Clear()
    if not is_noted:
        del graph.node[0].attr["_output_shapes"]
    (path := tmp_path / "old.pb").write_bytes(graph.SerializeToString())
    if not is_noted:
        with pytest.raises(UsageError, match="--input x:"):
            source(path).lower()
    assert lowered(path, inputs=[] if is_noted else ["x:Nx4"]).graph.inputs[0].shape[1] == 4


def test_broken_graphs(tmp_path):
    path = frozen(tmp_path, lambda: dense(placeholder()))
    with pytest.raises(SourceError, match="not frozen"):
        source(path).lower()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SourceError, match="truncated"):
        source(path).lower()


def test_a_custom_operator_is_named_and_can_be_cut_off(tmp_path):
    graph = graph_def(two_heads)
    graph.node[-1].op = "RoiPooling"
    (path := tmp_path / "custom.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(UnsupportedError, match="RoiPooling at 'a'"):
        source(path).lower()
    lowered(path, output_tensors=["b"])


def test_a_graph_that_writes_a_file_needs_trust(tmp_path):
    def build():
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "mark"), "")]):
            tf.tanh(placeholder(), "y")

    path = frozen(tmp_path, build)
    with pytest.raises(SourceError, match=r"(?s)WriteFile.*--trust"):
        source(path).run({"x": normal(1, 4)}, ["y"])
    assert not (tmp_path / "mark").exists()
    lowered(path, trust=True)


@pytest.mark.parametrize("writes", [False, True])
def test_a_tensorflow_1_saved_model(tmp_path, writes):
    with tf.Graph().as_default(), v1.Session() as session:
        x = placeholder()
        signature = v1.saved_model.predict_signature_def({"image": x}, {"scores": dense(x)})
        start = tf.io.write_file(str(tmp_path / "mark"), "") if writes else None
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"own": signature}, main_op=start)
        builder.save()
    if writes:
        with pytest.raises(SourceError, match="--trust"):
            source(tmp_path / "saved").lower()
        assert not (tmp_path / "mark").exists()
    model = lowered(tmp_path / "saved", trust=writes)
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["image"], ["scores"])


@pytest.fixture(scope="module")
def network():
    image = keras.Input((8, 6, 2), name="image")
    x = keras.layers.Conv2D(4, 3, dilation_rate=2, padding="same", name="conv")(image)
    x = keras.ops.gelu(x, approximate=True) + keras.ops.gelu(3 * x, approximate=False)
    x = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization(name="norm")(x))
    return keras.Model(image, keras.layers.Dense(300, name="head")(keras.layers.Flatten()(x)))


@pytest.fixture(scope="module")
def exported(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    network.export(folder, verbose=False)
    return folder


def test_a_tensorflow_2_saved_model(network, exported):
    model, x = lowered(exported / "saved_model.pb"), normal(2, 8, 6, 2)
    assert_close(run(model, {"image": x}), [network(x).numpy()])
    weights = source(exported).weights()
    assert set(weights) == {weight.path for weight in network.weights}
    assert set(weights) <= set(model.graph.initializers)
    np.testing.assert_array_equal(weights["conv/kernel"], network.weights[0].numpy())


def test_a_tensor_inside_a_saved_model_function(exported):
    (conv,) = [node for node in source(exported).lower().graph if node.op_type == "Conv"]
    assert "/conv" in conv.name
    assert "MatMul" not in operators(lowered(exported, output_tensors=[conv.name]))


def test_a_tflite_file(exported, tmp_path):
    contents = tf.lite.TFLiteConverter.from_saved_model(str(exported)).convert()
    (path := tmp_path / "model.bin").write_bytes(contents)
    assert names(lowered(path).graph.inputs) == ["image"]
    assert (4, 3, 3, 2) in [item.shape for item in source(path).weights().values()]
    path.write_bytes(contents[:200])
    with pytest.raises(SourceError, match="truncated"):
        source(path).lower()


@pytest.mark.parametrize("form", ["tflite", "saved_model"])
def test_a_keras_decoder_as_people_save_it(form, tmp_path):
    spread = keras.layers.Conv2DTranspose(3, 3, strides=2, padding="same", activation="relu")
    model = keras.Sequential([keras.Input((4, 5, 2)), spread, keras.layers.BatchNormalization()])
    model.set_weights([np.abs(normal(*w.shape)) + i for i, w in enumerate(model.weights)])
    if form == "tflite":
        (tmp_path / form).write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    else:
        tf.saved_model.save(model, str(tmp_path / form))
    built, x = helpers.build(tmp_path / form, "onnx", tmp_path), normal(1, 4, 5, 2) * 5
    (got,), _ = built.runner()({built.report.inputs[0].source_name: x})
    helpers.assert_close(got, model(x).numpy())
