"""Stateful layers: their state becomes ports."""

import keras
import numpy as np
import pytest
import tf_keras
from keras_state import follows

import irconv


def stacked(k):
    x = k.Input((None, 2), batch_size=2, name="x")
    y = k.layers.LSTM(3, stateful=True, return_sequences=True, name="first")(x)
    return k.Model(x, k.layers.GRU(2, stateful=True, name="second")(y))


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_the_state_follows_the_other_ports(k):
    names = [value.name for value in follows(stacked(k), (2, 3, 2)).graph.inputs]
    assert names == ["x", "first_state_h", "first_state_c", "second_state"]


def test_chosen_ports_keep_the_state_that_they_need(tmp_path):
    (model := stacked(keras))(np.ones((2, 3, 2), np.float32))
    before = np.array(model.get_layer("first").states[0])
    report = irconv.build(model, "onnx", tmp_path, inputs=["x:NxTx2"], output_tensors=["first"])
    assert [port.name for port in report.inputs] == ["x", "first_state_h", "first_state_c"]
    assert [port.name for port in report.outputs][1:] == ["new_first_state_h", "new_first_state_c"]
    assert list(report.inputs[1].shape) == ["N", 3]
    np.testing.assert_array_equal(model.get_layer("first").states[0], before)
