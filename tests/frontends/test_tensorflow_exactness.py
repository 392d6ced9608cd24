"""A sample of the sweeps: operators that tf2onnx alone translates wrongly."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_cases import assert_import, assert_lite_import, assert_same, evaluate, lite_file
from tensorflow_operators import CASES
from tensorflow_sources import checkpoint, normal, placeholder, source, v1

from irconv import UnsupportedError

SAMPLE = """one_hot-int32 band_of_infinities-float32 sparse_cross_entropy-float32 expm1-float32
    erfc-float32 log1p-float32 atan2-float32 floormod-float32 floordiv-int64 less-int64 top_k-int64
    slices-float32 pad-int64 unsorted_segment_max-float32 scatter_nd-int64 ragged_range-int64
    sparse_fill-int64 adjust_saturation-float32 resize_by_factors-float32 crop_and_resize-float32
    stft-float32 fake_quant_channels-float32 flow_part-float32 flow_at_most-float32"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_an_operator_is_exact(name):
    case = CASES[name]
    assert_import(case.function, *case.arrays, free=case.free, floor=case.floor)


@pytest.mark.parametrize(
    "name", ["floordiv-float32", "stft-float32", "flow_scan-float32", "alike-int64", "slice-uint8"]
)
def test_an_operator_of_tflite_is_exact(name, tmp_path):
    case = CASES[name]
    path = lite_file(tmp_path, case.function, *case.arrays, free=case.free)
    assert_lite_import(path, *case.arrays, floor=case.floor)


@pytest.mark.parametrize(
    ("name", "cause"), [("nms_soft-float32", "sigma"), ("flow_backwards-float32", "at 0, 1, 2")]
)
def test_what_has_no_exact_translation_is_refused(name, cause):
    with pytest.raises(UnsupportedError, match=cause):
        assert_import(CASES[name].function, *CASES[name].arrays)


def test_a_tensorflow_1_cell_keeps_its_activation_and_its_padded_steps(tmp_path):
    from tf_keras.src.layers.rnn.legacy_cells import LSTMCell

    def build():
        x, lengths = placeholder("x", (None, 5, 4)), placeholder("lengths", [None], tf.int32)
        steps, _ = v1.nn.dynamic_rnn(LSTMCell(3, activation="relu"), x, lengths, dtype=tf.float32)
        tf.identity(steps, "y")

    v1.disable_control_flow_v2()
    try:
        read = source(checkpoint(tmp_path, build), output_tensors=["y"])
    finally:
        v1.enable_control_flow_v2()
    feed = {"x": normal(2, 5, 4), "lengths": np.int32([3, 1])}
    assert_same(evaluate(read.lower(), feed), read.run(feed, ["y"]), 1e-5)
