"""Recurrent layers and quantised files, which tf2onnx converts by patterns of several nodes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow_cases import assert_import, assert_lite_import, evaluate, every, lite_file
from tensorflow_sources import (
    checkpoint,
    lowered,
    names,
    normal,
    operators,
    placeholder,
    source,
    v1,
)
from tf_keras.src.layers.rnn import legacy_cells

SETTINGS = [
    *every(return_sequences=[False, True], return_state=[True], go_backwards=[False, True]),
    {},
    {"use_bias": False},
    {"activation": "relu"},
    {"recurrent_activation": "hard_sigmoid", "return_sequences": True},
    {"recurrent_activation": "tanh"},
]
LAYERS = [*(("LSTM", one) for one in SETTINGS), *(("GRU", one) for one in SETTINGS)]
LAYERS += [("GRU", {"reset_after": False}), ("SimpleRNN", {}), ("SimpleRNN", SETTINGS[3])]
STEPS = normal(3, 5, 4) * 3
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 0, 1], [0] * 5], bool)


def randomised(layer):
    layer(STEPS)
    layer.set_weights([normal(*weight.shape) + 0.1 for weight in layer.weights])
    return layer


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize(("kind", "settings"), LAYERS, ids=str)
def test_recurrent_layers(library, kind, settings):
    layer = randomised(getattr(library.layers, kind)(3, **settings))

    def function(x, mask):
        return layer(x), layer(x, mask=mask)

    assert_import(function, STEPS, MASK, free=[0], floor=1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_both_directions(library, kind):
    inner = getattr(library.layers, kind)(3, return_sequences=True, return_state=True)
    assert_import(randomised(library.layers.Bidirectional(inner)), STEPS, free=[0, 1], floor=1e-5)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 3, 2)], ids=["stock", "other"])
@pytest.mark.parametrize("slope", [None, 0.2, 1 / 6])
def test_only_a_stock_cell_becomes_an_lstm(order, slope):
    kernel, recurrent = tf.constant(normal(4, 12)), tf.constant(normal(3, 12))

    def gate(x):
        return tf.sigmoid(x) if slope is None else tf.maximum(tf.minimum(x * slope + 0.5, 1), 0)

    def step(x, state):
        parts = tf.split(x @ kernel + state[0] @ recurrent, 4, 1)
        entry, forget, candidate, exit = (parts[index] for index in order)
        memory = gate(forget) * state[1] + gate(entry) * tf.tanh(candidate)
        hidden = gate(exit) * tf.tanh(memory)
        return hidden, [hidden, memory]

    def function(x):
        return tf_keras.backend.rnn(step, x, [tf.zeros((3, 3))] * 2)[1]

    model = assert_import(function, STEPS, floor=1e-5)
    assert ("LSTM" in operators(model)) == (order == (0, 1, 2, 3) and slope != 1 / 6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_stock_lstm_becomes_one_node(library):
    layer = randomised(library.layers.LSTM(3, return_sequences=True))
    assert "LSTM" in operators(assert_import(layer, STEPS, free=[0], floor=1e-5))


@pytest.mark.parametrize("sequences", [False, True])
def test_a_loop_in_a_tflite_file(sequences, tmp_path):
    layer = randomised(tf_keras.layers.GRU(3, return_sequences=sequences))
    (path := tmp_path / "gru.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_keras_model(
            tf_keras.Sequential([tf_keras.Input((5, 4), 3), layer])
        ).convert()
    )
    lowered(path)


@pytest.fixture(params=["Switch", "While"])
def control_flow(request):
    if request.param == "Switch":
        v1.disable_control_flow_v2()
    yield request.param
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BasicLSTMCell", {"forget_bias": 0.5}),
        ("LSTMCell", {"use_peepholes": True}),
        ("LSTMCell", {"cell_clip": 0.2}),
        ("LSTMCell", {"activation": "relu"}),
        ("LSTMCell", {"num_proj": 2}),
        ("GRUCell", {}),
        ("GRUCell", {"activation": "relu"}),
        ("BasicRNNCell", {}),
    ],
    ids=str,
)
def test_tensorflow_1_cells(tmp_path, control_flow, kind, settings, both):
    def build():
        x, lengths = placeholder("x", (None, 5, 4)), placeholder("lengths", [None], tf.int32)
        cells = [getattr(legacy_cells, kind)(3, **settings) for _ in range(1 + both)]
        unroll = v1.nn.bidirectional_dynamic_rnn if both else v1.nn.dynamic_rnn
        steps, state = unroll(*cells, x, lengths, dtype=tf.float32)
        tf.identity(tf.concat(tf.nest.flatten(steps), -1), "steps")
        tf.identity(tf.concat(tf.nest.flatten(state), -1), "state")

    read = source(checkpoint(tmp_path, build), output_tensors=["steps", "state"])
    model = read.lower()
    if kind == "BasicLSTMCell" or (kind, settings) == ("GRUCell", {}):
        assert ("Loop" in operators(model)) == (control_flow == "While")
    for lengths in ([5, 2, 0], [3, 1, 2]):
        feed = {"x": STEPS, "lengths": np.int32(lengths)}
        pairs = zip(evaluate(model, feed), read.run(feed, ["steps", "state"]), strict=True)
        for got, expected in pairs:
            np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


def _network(x):
    def weights(*shape):
        return tf.constant(normal(*shape) / 8)

    x = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, 16, 32), 2, "SAME") + weights(32))
    x = x + tf.nn.depthwise_conv2d(x, weights(7, 7, 32, 1), [1] * 4, "SAME")
    x = tf.nn.conv2d_transpose(x, weights(3, 3, 16, 32), [1, 8, 8, 16], 2) + weights(16)
    x = tf.concat([tf.nn.avg_pool2d(x, 2, 2, "SAME"), tf.nn.max_pool2d(x, 3, 2, "SAME")], -1)
    return tf.tanh(tf.reshape(x, [1, 16, 32]) @ weights(32, 40) + weights(40))


def _samples():
    return ([normal(1, 8, 8, 16) * scale] for scale in (1, -1))


QUANTISED = {"optimizations": [tf.lite.Optimize.DEFAULT]}
STATIC = {**QUANTISED, "representative_dataset": _samples}


@pytest.mark.parametrize(
    "settings",
    [QUANTISED, {**QUANTISED, "target_spec": tf.lite.TargetSpec(supported_types=[tf.float16])}],
    ids=["int8", "float16"],
)
def test_quantised_weights(tmp_path, settings):
    x = normal(1, 8, 8, 16)
    assert_lite_import(lite_file(tmp_path, _network, x, **settings), x, floor=1e-5)


@pytest.mark.parametrize("port", [tf.float32, tf.int8, tf.uint8], ids=str)
def test_quantised_activations(tmp_path, port):
    """A rounding that flips moves a value by a few steps of 1/128."""
    x = normal(1, 8, 8, 16)
    ports = {"inference_input_type": port, "inference_output_type": port}
    read = source(lite_file(tmp_path, _network, x, **STATIC, **ports))
    model = read.lower()
    feed = {"x0": x if port == tf.float32 else (x * 30).astype(int).astype(port.as_numpy_dtype)}
    (got,), (expected,) = evaluate(model, feed), read.run(feed, names(model.graph.outputs))
    steps = np.abs(got.astype("f") - expected) * (128 if port == tf.float32 else 1)
    assert got.dtype == expected.dtype and steps.mean() < 2
