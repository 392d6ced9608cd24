"""An architecture in JSON with its weights, and layers that only cuDNN runs."""

import json

import h5py
import keras
import numpy as np
import pytest
import tf_keras
from keras_sources import noise, operators, randomise
from tensorflow_sources import assert_close, run
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM

import irconv
from irconv import SourceError, UsageError
from irconv.core.interfaces.source import Reading
from irconv.frontends import identify

VERSIONS = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
X = noise(3, 2)


def dense(k, *widths, last=()):
    return randomise(k.Sequential([k.Input((2,)), *map(k.layers.Dense, widths), *last]))


def result(given, x=X, **options):
    model = identify(given, Reading(**options)).lower()
    return run(model, {model.graph.inputs[0].name: x})


def described(model, folder):
    (folder / "model.json").write_text(model.to_json())
    return folder / "model.json"


@VERSIONS
@pytest.mark.parametrize("name", ["w.weights.h5", "whole.h5", "whole.keras"])
def test_an_architecture_takes_weights_whatever_their_name(k, name, tmp_path):
    model = dense(k, 4, 3)
    (model.save if name.startswith("whole") else model.save_weights)(str(tmp_path / name))
    weights = (tmp_path / name).rename(tmp_path / "best.weights.h5")
    assert_close(result(described(model, tmp_path), weights=weights), [np.asarray(model(X))])


@VERSIONS
@pytest.mark.parametrize("widths", [(4,), (4, 3, 3), (4, 5)])
def test_the_weights_of_another_model_are_refused(k, widths, tmp_path):
    dense(k, *widths).save_weights(str(weights := tmp_path / "w.weights.h5"))
    with pytest.raises(SourceError, match="saved from this model"):
        result(described(dense(k, 4, 3), tmp_path), weights=weights)


@VERSIONS
def test_an_architecture_needs_weights_and_trust(k, tmp_path):
    model = dense(k, 4, last=[k.layers.Lambda(lambda x: x * 2, output_shape=(4,))])
    path, weights = described(model, tmp_path), tmp_path / "w.weights.h5"
    model.save_weights(str(weights))
    with pytest.raises(UsageError, match="--weights"):
        result(path)
    with pytest.raises(SourceError, match=r"(?s)Lambda.*--trust"):
        result(path, weights=weights)
    assert_close(result(path, weights=weights, trust=True), [np.asarray(model(X))])


def test_weights_that_link_to_other_files_need_trust(tmp_path):
    with h5py.File(weights := tmp_path / "w.weights.h5", "w") as file:
        file["layers"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/layers")
    with pytest.raises(SourceError, match=r"(?s)other files.*--trust"):
        result(described(dense(tf_keras, 4), tmp_path), weights=weights)


def test_other_json_is_no_architecture(tmp_path):
    (path := tmp_path / "error.json").write_text(json.dumps({"error": "not found"}))
    with pytest.raises(SourceError, match="is JSON"):
        result(path)


def test_cudnn_layers_become_plain_ones(tmp_path):
    def model(lstm, gru):
        both = tf_keras.layers.Bidirectional(lstm(3, return_sequences=True))
        return tf_keras.Sequential([tf_keras.Input((4, 2)), both, gru(2)])

    source, x = randomise(model(CuDNNLSTM, CuDNNGRU)), noise(2, 4, 2)
    source.save(path := tmp_path / "model.h5")
    (twin := model(tf_keras.layers.LSTM, tf_keras.layers.GRU)).load_weights(path)
    imported = identify(path, Reading()).lower()
    assert {"LSTM", "GRU"} <= set(operators(imported))
    assert_close(run(imported, {imported.graph.inputs[0].name: x}), [np.asarray(twin(x))])
    assert_close(result(source, x), [np.asarray(twin(x))])


def test_a_saved_model_takes_weights(tmp_path):
    class Squash(keras.Layer):
        def call(self, x):
            return keras.ops.tanh(x)

    source = dense(tf_keras, 3, last=[tf_keras.layers.Activation("tanh")])
    irconv.build(source, "onnx", tmp_path / "built", verify=False)
    (port := keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), Squash()])).save(
        path := tmp_path / "port.keras"
    )
    before, output = path.read_bytes(), tmp_path / "port.weights.h5"
    irconv.transfer(tmp_path / "built/model.onnx", path, output, custom_objects={"Squash": Squash})
    port.load_weights(output)
    assert_close([np.asarray(port(X))], [np.asarray(source(X))])
    assert path.read_bytes() == before
