"""Functions through tf2onnx: what is kept, each patch, and what is refused."""

import logging

import keras
import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
from tensorflow_sources import assert_close, names, normal, operators, run, traced
from tf2onnx import tfonnx

from irconv import UnsupportedError
from irconv.frontends.tensorflow.tracing.tracer import trace


def nodes(model, operator):
    return [node for node in model.graph if node.op_type == operator]


def test_ports_keep_their_order_and_free_sizes():
    specs = [tf.TensorSpec([None, 3], name="b"), tf.TensorSpec([2], tf.int32), tf.TensorSpec([1])]
    model = trace(lambda b, a, unused: (a + 1, b, b), specs)
    assert names(model.graph.inputs) == ["b", "input_1", "input_2"]
    assert not model.graph.inputs[0].shape.is_static()
    b, a = normal(5, 3), np.int32([1, 2])
    assert_close(run(model, {"b": b, "input_1": a, "input_2": normal(1)}), [a + 1, b, b])


def test_keras_weights_keep_their_names_and_axes():
    layer = keras.layers.Conv2D(6, 3, groups=2, activation="gelu", name="grouped")
    model = traced(layer, None, None, None, 4)
    kernel = model.graph.initializers["grouped/kernel"].const_value.numpy()
    np.testing.assert_array_equal(kernel, layer.kernel.numpy())


def test_captured_tensors_are_no_inputs():
    table = tf.constant(normal(4, 300))
    assert len(traced(lambda x: x @ table, None, 4).graph.inputs) == 1


def test_batch_norm_stays_a_node():
    kernel, statistics = tf.Variable(normal(1, 1, 2, 3)), [tf.Variable([1.0, 2, 3])] * 4

    def function(x):
        x = tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.compat.v1.nn.fused_batch_norm(x, *statistics, 0.25, is_training=False)[0]

    (node,) = nodes(traced(function, None, 4, 4, 2), "BatchNormalization")
    assert node.attributes["epsilon"].value == 0.25


def test_batch_norm_in_training_mode_uses_the_batch():
    values = [tf.constant([1.0, 2, 3])] * 4
    normalise = tf.compat.v1.nn.fused_batch_norm
    traced(lambda x: normalise(x, *values, exponential_avg_factor=0.1)[0], None, 4, 4, 3)
    with pytest.raises(UnsupportedError, match="training mode"):
        traced(lambda x: normalise(x, *values)[1], None, 4, 4, 3)


def test_variables_in_loops_and_branches():
    scale, table = tf.Variable(normal(4), name="scale"), tf.Variable(normal(3, 4), name="table")

    def function(x):
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: x * scale, lambda: x - tf.gather(table, 1))
        step = tf.function(lambda i, x: (i + 1, x + tf.gather(table, i)))
        return tf.while_loop(lambda i, x: i < 3, step, (0, x))[1]

    model = traced(function, None, 4)
    assert {"If", "Loop"} <= set(operators(model))
    assert {"scale", "table"} <= set(model.graph.initializers)


def test_a_loop_may_change_a_shape():
    def function(x):
        def step(i, x):
            return i + 1, tf.concat([x, tf.fill(tf.shape(x), 1.0)], 0)

        shapes = (tf.TensorShape([]), tf.TensorShape([None, 2]))
        return tf.while_loop(lambda i, x: i < 2, step, (0, x), shapes)[1]

    traced(function, 3, 2)


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN])
def test_recurrent_layers(kind):
    traced(kind(3, return_sequences=kind is not keras.layers.GRU), None, None, 4)


@pytest.mark.parametrize("size", [11, None])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("kernel", [(3, 2, 4), (3, 2, 2, 4)])
def test_dilated_convolutions(kernel, padding, size):
    weights, rates = tf.constant(normal(*kernel)), [2, 3][: len(kernel) - 2]

    def function(x):
        def convolve(x, rank, padding):
            return tf.nn.convolution(x, weights, padding=padding)

        return tf.nn.with_space_to_batch(x, rates, padding, convolve, filter_shape=kernel)

    model = traced(function, None, *[size] * len(rates), 2)
    (node,) = nodes(model, "Conv")
    assert list(node.attributes["dilations"].value)[-len(rates) :] == rates
    assert not {"Pad", "SpaceToDepth", "Mod"} & set(operators(model))


def test_dilated_convolution_with_pads_of_its_own():
    weights = tf.constant(normal(3, 3, 2, 1))

    def function(x):
        x = tf.space_to_batch(x, [2, 2], [[4, 0], [1, 1]])
        x = tf.nn.depthwise_conv2d(x, weights, [1] * 4, "VALID")
        return tf.batch_to_space(x, [2, 2], [[0, 0], [0, 1]])

    assert nodes(traced(function, None, 6, 8, 2), "Conv")[0].attributes["dilations"].value[0] == 2


@pytest.mark.parametrize(
    ("padding", "sizes"), [("SAME", (9, 10)), ("VALID", (12, 11)), ("SAME", None)]
)
def test_transposed_convolutions(padding, sizes):
    weights = tf.constant(normal(3, 3, 4, 2))

    def function(x):
        shape = tf.shape(x)
        wanted = [shape[0], *(sizes or (2 * shape[1], 2 * shape[2])), 4]
        return tf.nn.bias_add(tf.nn.conv2d_transpose(x, weights, wanted, 2, padding), normal(4))

    side = 5 if sizes else None
    assert ("Slice" in operators(traced(function, None, side, side, 2))) == (sizes is None)


@pytest.mark.parametrize("grid", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_resizing(grid):
    kinds = (tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor, tf.raw_ops.ResizeBicubic)

    def function(x):
        return [resize(images=x, size=(25, 4), **grid) for resize in kinds]

    traced(function, None, 7, 7, 2, tolerance=5e-3)  # TensorFlow's cubic weights are rounded


def test_operators_that_tf2onnx_lacks():
    traced(lambda x: tf.math.erfc(x) + tf.math.expm1(tf.ensure_shape(x, [None, 3])), None, 3)


def test_a_nan_that_is_not_chosen_does_not_come_through():
    def function(x):
        rows = tf.compat.v1.where(x[:, 0] > 0, x, -x)
        return tf.where(x > 0, tf.math.log(x), x), rows, tf.where(x > 0, x > 1, x < -1)

    traced(function, None, 3)


def test_same_pads_of_a_dilated_window_at_any_size():
    weights = tf.constant(normal(2, 3, 2, 2))
    traced(lambda x: tf.nn.conv2d(x, weights, 1, "SAME", dilations=3), None, None, None, 2)


def test_a_bias_is_its_convolutions_own():
    kernel, bias = tf.Variable(normal(3, 3, 2, 1)), tf.Variable(normal(2), name="bias")

    def function(x):
        return tf.nn.bias_add(tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME"), bias)

    assert nodes(traced(function, None, 4, 4, 2), "Conv")[0].inputs[2].name == "bias"


def test_bias_with_channels_first():
    bias = tf.Variable(normal(3))
    traced(lambda x: tf.nn.bias_add(x, bias, "NCHW"), None, 3, 3, 3)


def test_bfloat16_is_not_float16():
    model = trace(lambda x: tf.cast(x, tf.bfloat16), [tf.TensorSpec([2])])
    assert model.graph.outputs[0].dtype == ir.DataType.BFLOAT16


def test_weights_of_patterns_that_tf2onnx_would_fuse_keep_their_names():
    layers = [keras.layers.Dense(4, name="dense"), keras.layers.LayerNormalization(name="norm")]
    model = traced(lambda x: layers[1](layers[0](x)), None, 4)
    assert {"dense/kernel", "dense/bias", "norm/gamma"} <= set(model.graph.initializers)


def test_all_lacking_operators_are_listed_in_silence(caplog):
    def function(x):
        return tf.math.lgamma(x) + tf.math.digamma(x) + tf.math.digamma(-x)

    with caplog.at_level(logging.INFO), pytest.raises(UnsupportedError) as caught:
        trace(function, [tf.TensorSpec([2])])
    assert "Lgamma at" in str(caught.value) and "and 1 more" in str(caught.value)
    assert not [record for record in caplog.records if record.name.startswith("tf2onnx")]


def test_a_node_that_its_handler_refuses_is_named():
    with pytest.raises(UnsupportedError, match=r"TensorListFromTensor at .* loop"):
        trace(lambda x: tf.TensorArray(tf.float32, 2).unstack(x).read(0), [tf.TensorSpec([2])])


def test_patches_do_not_outlast_a_conversion_and_names_repeat():
    before = dict(vars(tfonnx))
    models = [trace(tf.math.erfc, [tf.TensorSpec([2])]) for _ in range(2)]
    assert vars(tfonnx) == before
    assert names(models[0].graph) == names(models[1].graph)


def test_state_is_refused():
    total = tf.Variable(normal(2), name="total")

    def function(x):
        total.assign_add(x)
        return x + total

    with pytest.raises(UnsupportedError, match="changes the variable 'total'"):
        trace(function, [tf.TensorSpec([2])])


def test_dropout_that_is_on_is_refused_and_other_noise_is_kept():
    with pytest.raises(UnsupportedError, match="Dropout is switched on"):
        trace(lambda x: tf.nn.dropout(x, 0.5), [tf.TensorSpec([None, 2])])
    noisy = trace(lambda x: x + tf.random.normal(tf.shape(x)), [tf.TensorSpec([None, 2])])
    assert any(name.startswith("Random") for name in operators(noisy))
