"""Free sizes that need no custom layer: equal axes, and tensors filled in an input's shape."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build, check, parse


def test_equal_sizes_are_checked_by_stock_operations(tmp_path):
    text = (
        "(float[N,L] x, int64[T] ids) => (float[N,L] y) { z = Cast <to = 1> (ids)  y = Add(x, z) }"
    )
    built = build(parse(text), "keras", tmp_path, assume=["L == T"])
    assert built.report.custom_layers == []
    model = keras.saving.load_model(built.folder / "model.keras")
    specs = [tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int64)]
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    for call in (model, tf.function(model).get_concrete_function(specs)):
        np.testing.assert_array_equal(call([x, np.arange(3)]), x + np.arange(3))
        with pytest.raises(tf.errors.InvalidArgumentError):
            call([x, np.arange(1)])  # it would broadcast


@pytest.mark.parametrize(
    ("kind", "fill"), [("float", "-inf"), ("bool", "1"), ("int64", "9007199254740993")]
)
def test_a_fill_in_the_shape_of_an_input(kind, fill, tmp_path):
    text = f"""(float[N,L] x) => ({kind}[N,L] y) {{
        shape = Shape(x)  y = ConstantOfShape <value = {kind}[1] {{{fill}}}> (shape) }}"""
    assert check(text, "keras", tmp_path).report.custom_layers == []


@pytest.mark.parametrize(("last", "is_uniform"), [(2, True), (3, False)])
def test_a_stored_row_of_token_types(last, is_uniform, tmp_path):
    types, places = ", ".join(map(str, [2, 2] + [last] * 62)), ", ".join(map(str, range(64)))
    text = f"""(float[N,L] x) => (int64[N,L] y)
        <int64[1,64] types = {{{types}}}, int64[1,64] places = {{{places}}},
         int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        shape = Shape(x)  length = Shape <start = 1> (x)  used = Slice(places, zero, length, one)
        row = GatherElements <axis = 1> (types, used)  y = Expand(row, shape) }}"""
    assert (check(text, "keras", tmp_path).report.custom_layers == []) == is_uniform
