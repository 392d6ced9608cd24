"""A quick sample of the sweeps: Keras's imports on hard values and sizes."""

import keras
import numpy as np
import pytest
import tf_keras
from keras import ops
from keras_cases import BYTES, FINITE, FLAGS, HARD, INT64, PLAIN, TOKENS, exact, images

from irconv import UnsupportedError

SIZES = images((1, 1), (8, 8), (52, 98), (97, 30))


@pytest.fixture(params=[keras, tf_keras], ids=["keras3", "keras2"])
def k(request):
    return request.param


def test_a_function_is_not_told_by_its_name():
    def gelu(x):
        return x * 2

    def activations(x):
        return [keras.layers.Activation(function)(x) for function in ("gelu", ops.gelu, gelu)]

    exact(keras, activations, FINITE, tolerance=2e-5)


@pytest.mark.parametrize("method", ["nearest", "bicubic", "lanczos3", "area"])
def test_resizing_picks_the_same_pixels(k, method):
    exact(k, k.layers.Resizing(14, 41, method), SIZES)


def test_an_image_smaller_than_the_crop_is_enlarged(k):
    exact(k, k.layers.CenterCrop(24, 24), images((40, 30), (24, 24), (20, 20), (23, 50)))


def test_a_stride_longer_than_the_window(k):
    exact(k, k.layers.MaxPooling2D(2, 3, "same"), images((6, 7), (1, 5)))


def test_rows_that_are_masked_whole(k):
    def layers(tokens):
        x = k.layers.Embedding(10, 4, mask_zero=True)(tokens)
        return [k.layers.GRU(2)(x), k.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)]

    exact(k, layers, TOKENS)


@pytest.mark.parametrize("given", [HARD, INT64, BYTES], ids=["float", "int64", "uint8"])
def test_operations_keep_their_numbers(given):
    def operations(x):
        found = [ops.relu(x), ops.clip(x, 6, 1), ops.cumsum(x, 2), x > 300, x[:, -3::-1]]
        return [*found, ops.argmin(x, 1), ops.argmax(x, keepdims=True)]

    exact(keras, operations, given)


def test_operations_on_flags():
    exact(keras, lambda x: [ops.abs(x), ops.argmax(x, 1), ops.sum(x, 1)], FLAGS)


def test_a_traced_operation_keeps_the_name_of_its_variable():
    table = keras.Variable(np.float32([[1, 2]] * 6), name="table")
    lowered = exact(keras, lambda x: ops.tensordot(x, table, 1), PLAIN)
    assert "table" in lowered.graph.initializers


def test_a_squeeze_of_every_axis_is_refused_on_free_sizes():
    with pytest.raises(UnsupportedError, match="Give it an axis"):
        exact(keras, ops.squeeze, PLAIN)
