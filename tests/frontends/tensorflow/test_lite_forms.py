"""TFLite's fused LSTM and 16-bit activations, against LiteRT."""

import numpy as np
import pytest
import tensorflow as tf
from lite_lstm import lstm_file
from tensorflow_cases import assert_lite_import, lite_file
from tensorflow_sources import normal, operators


@pytest.mark.parametrize(
    ("steps", "extras", "options", "operator"),
    [
        (5, (), {"cellClip": 10.0}, "LSTM"),
        (12, (), {"timeMajor": True}, "LSTM"),
        (12, (), {"cellClip": 1.5}, "Scan"),
        (4, ("coupled", "peepholes"), {}, "Scan"),
        (4, ("projection", "peepholes"), {"projClip": 0.5, "timeMajor": True}, "Scan"),
        (4, ("normalisation",), {}, "Scan"),
    ],
)
def test_a_fused_lstm_is_one_node_where_that_is_exact(steps, extras, options, operator, tmp_path):
    path, x = lstm_file(tmp_path, steps, extras, **options)
    assert operators(assert_lite_import(path, x, floor=1e-5))[operator] == 1


def test_16_bit_activations_with_a_64_bit_bias(tmp_path):
    only = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    x = normal(2, 8)
    path = lite_file(
        tmp_path,
        lambda x: tf.nn.relu(x @ normal(8, 4) + normal(4)),
        x,
        optimizations=[tf.lite.Optimize.DEFAULT],
        target_spec=tf.lite.TargetSpec([only]),
        representative_dataset=lambda: [[x]],
    )
    model = assert_lite_import(path, x, floor=3e-4)
    assert any(value.dtype.numpy() == np.int16 for value in model.graph.initializers.values())
