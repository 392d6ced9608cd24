"""Lookups, buckets and encodings in every mode, against Keras."""

import keras
import numpy as np
import pytest
import tf_keras
from helpers import build
from keras_lookups import CASES, IDS, KNOWN, model_for
from keras_sources import agrees

VERSIONS = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


@VERSIONS
@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_exact(k, name):
    model, x = model_for(k, name)
    agrees(model, [x], tolerance=0)


@pytest.mark.parametrize("target", ["torch", "keras", "tf"])
@pytest.mark.parametrize("name", ["lookup", "long_count", "many_buckets", "lookup_one_hot"])
def test_a_target_is_exact(name, target, tmp_path):
    model, x = model_for(keras, name)
    built = build(model, target, tmp_path)
    (got,), _ = built.runner()({built.report.inputs[0].source_name: x})
    np.testing.assert_array_equal(got, model(x))


@VERSIONS
@pytest.mark.parametrize("training", [False, True])
def test_adapted_layers_are_read_from_a_file(k, training, tmp_path):
    words, bins = k.layers.IntegerLookup(), k.layers.Discretization(num_bins=3)
    words.adapt(IDS[:2])
    bins.adapt(np.float32(KNOWN))
    x = k.Input((3,), dtype="int64")
    k.Model(x, bins(words(x))).save(path := tmp_path / "model.keras")
    agrees(path, [IDS], tolerance=0, trainable=training, training=training)


@VERSIONS
@pytest.mark.parametrize("depth", [5, 300])
def test_counts_are_weighted(k, depth):
    ids, weights = k.Input((3,), dtype="int64"), k.Input((3,))
    y = k.layers.CategoryEncoding(depth, "count")(ids, count_weights=weights)
    agrees(k.Model([ids, weights], y), [KNOWN, np.float32(KNOWN) / 4 + 1], tolerance=0)
