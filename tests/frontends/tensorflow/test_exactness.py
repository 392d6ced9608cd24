"""A sample of the sweeps: operators that tf2onnx alone translates wrongly."""

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow_cases import assert_import, assert_lite_import, assert_same, evaluate, lite_file
from tensorflow_operators import CASES
from tensorflow_sources import checkpoint, normal, placeholder, source, v1

from irconv import UnsupportedError
from irconv.frontends.tensorflow.tflite import flatbuffer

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
    "name",
    [
        "floordiv-float32",
        "stft-float32",
        "flow_scan-float32",
        "alike-int64",
        "nms_scored_True-float32",
    ],
)
def test_an_operator_of_tflite_is_exact(name, tmp_path):
    case = CASES[name]
    path = lite_file(tmp_path, case.function, *case.arrays)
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


@pytest.mark.parametrize("least", [0.2, 0.97])
@pytest.mark.parametrize("by_class", [False, True])
def test_the_boxes_of_a_tflite_detector(tmp_path, by_class, least):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(1, 40, 4)), random.random((1, 40, 4)), random.random((40, 4))]
    arrays = [array.astype(np.float32) for array in arrays]
    options = {"max_detections": 8, "max_classes_per_detection": 1, "detections_per_class": 3}
    options |= {"nms_score_threshold": least, "nms_iou_threshold": 0.3, "num_classes": 3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    operator = schema.OperatorT(inputs=[0, 1, 2], outputs=[3, 4, 5, 6])
    operator.customOptions = list(flexbuffers.Dumps({**options, "use_regular_nms": by_class}))
    shapes = [*(array.shape for array in arrays), (1, 8, 4), (1, 8), (1, 8), (1,)]
    tensors = [schema.TensorT(list(shape), name=f"x{i}") for i, shape in enumerate(shapes)]
    custom = schema.BuiltinOperator.CUSTOM
    code = schema.OperatorCodeT(custom, "TFLite_Detection_PostProcess", builtinCode=custom)
    graph = schema.SubGraphT(tensors, operator.inputs, operator.outputs, [operator])
    model = schema.ModelT(3, [code], [graph], buffers=[schema.BufferT()])
    (path := tmp_path / "detector.tflite").write_bytes(flatbuffer.pack(model))
    assert_lite_import(path, *arrays, floor=1e-6)
