"""Stateful layers of every kind, against Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_sources import noise, randomise
from keras_state import follows

import irconv

VERSIONS = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
STEPS = {"stateful": True, "return_sequences": True}


def twice(L, x):
    layer = L.GRU(2, **STEPS)
    return layer(layer(x))


def with_start(L, x):
    layer = L.SimpleRNN(2, **STEPS)
    first = layer(x)
    return layer(first, initial_state=[L.GlobalAveragePooling1D()(x)])


FORMS = {
    "simple": lambda L, x: L.SimpleRNN(3, stateful=True)(x),
    "backwards": lambda L, x: L.GRU(3, go_backwards=True, **STEPS)(x),
    "returned": lambda L, x: L.LSTM(3, return_state=True, **STEPS)(x),
    "masked": lambda L, x: L.LSTM(3, **STEPS)(L.Masking()(x)),
    "both_ways": lambda L, x: L.Bidirectional(L.LSTM(3, **STEPS))(x),
    "unmerged": lambda L, x: L.Bidirectional(L.GRU(3, stateful=True), merge_mode=None)(x),
    "traced": lambda L, x: L.SimpleRNN(3, activation="elu", **STEPS)(x),
    "cells": lambda L, x: L.RNN([L.LSTMCell(3), L.GRUCell(2)], stateful=True)(x),
    "convolving": lambda L, x: L.ConvLSTM1D(2, 2, **STEPS)(L.Reshape((4, 2, 1))(x)),
    "shared": twice,
    "started": with_start,
}


@VERSIONS
@pytest.mark.parametrize("form", FORMS)
def test_a_sequence_continues(k, form):
    x = k.Input((4, 2), batch_size=2)
    follows(k.Model(x, FORMS[form](k.layers, x)), (2, 4, 2))


@VERSIONS
def test_a_saved_model(k, tmp_path):
    x = k.Input((4, 2), batch_size=2)
    model = randomise(k.Model(x, k.layers.GRU(2, stateful=True)(k.layers.LSTM(3, **STEPS)(x))))
    spec = [tf.TensorSpec([2, 4, 2])]
    model.export(str(tmp_path), input_signature=spec) if k is keras else model.save(tmp_path)
    follows(model, (2, 4, 2), tmp_path)


@VERSIONS
def test_a_subclassed_model(k):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.rnn = k.layers.LSTM(3, stateful=True)

        def call(self, x):
            return self.rnn(x) * 2

    (model := Net())(noise(2, 4, 2))
    model.rnn.reset_states()
    follows(model, (2, 4, 2), inputs=["x:2xTx2"])


@VERSIONS
@pytest.mark.parametrize("target", ["torch", "keras"])
def test_a_file_builds_for_training(k, target, tmp_path):
    x = k.Input((None, 2), batch_size=2)
    randomise(k.Model(x, k.layers.LSTM(3, **STEPS)(x))).save(path := tmp_path / "model.h5")
    report = irconv.build(path, target, tmp_path / "out", trainable=True, timeout=600)
    assert len(report.inputs) == len(report.outputs) == 3
    assert report.verification.training.compared


@pytest.mark.parametrize("target", ["torch", "keras"])
@VERSIONS
def test_a_map_of_state_comes_out_as_it_goes_in(k, target, tmp_path):
    x = k.Input((3, 5, 6, 2), batch_size=1)
    y, h, _ = k.layers.ConvLSTM2D(4, 3, padding="same", stateful=True, return_state=True)(x)
    report = irconv.build(k.Model(x, k.layers.Conv2D(2, 1)(y + h)), target, tmp_path, timeout=600)
    for old, new in zip(report.inputs[1:], report.outputs[1:], strict=True):
        np.testing.assert_equal(old.shape, new.shape)
