"""Lookups and buckets. The sweeps have every mode."""

import keras
import pytest
from keras_lookups import model_for
from keras_sources import agrees, randomise

import irconv


@pytest.mark.parametrize("name", ["lookup", "long_lookup", "buckets", "counts"])
def test_each_number_gets_the_category_that_keras_gives_it(name):
    model, x = model_for(keras, name)
    agrees(model, [x], tolerance=0)


def test_verification_finds_the_keys_and_the_buckets(tmp_path):
    item, pay = keras.Input((1,), dtype="int64"), keras.Input((1,))
    ids = keras.layers.IntegerLookup(vocabulary=[*range(9000, 9090)], num_oov_indices=0)(item)
    bins = keras.layers.Discretization([1e6 + 1e5 * step for step in range(12)])(pay)
    outputs = [keras.layers.Embedding(90, 3)(x) for x in (ids, bins)]
    report = irconv.build(randomise(keras.Model([item, pay], outputs)), "onnx", tmp_path)
    assert report.verification.status == "passed"


def test_one_hot_of_a_free_last_axis_is_refused(tmp_path):
    ids = keras.Input((None,), dtype="int64")
    model = keras.Model(ids, keras.layers.CategoryEncoding(5, "one_hot")(ids))
    with pytest.raises(irconv.UnsupportedError, match="last axis if that is 1"):
        irconv.build(model, "onnx", tmp_path, verify=False)
