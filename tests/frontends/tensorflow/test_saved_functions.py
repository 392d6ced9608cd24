"""SavedModels without a signature, as TensorFlow Hub has them, and their lookup tables."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_sources import assert_close, lowered, names, normal, run, source

from irconv import UsageError

X, SPEC = normal(3, 4), tf.TensorSpec([None, 4])


class Encoder(tf.Module):
    def __init__(self):
        self.first, self.second = tf.Variable(normal(4, 4)), tf.Variable(-normal(4, 4).T)
        self.offset = tf.constant(normal(200))

    @tf.function(autograph=False)
    def __call__(self, inputs, training=False, scale=1):
        y = inputs["x"] @ self.second + inputs["extra"] @ self.first + self.offset[:4]
        y = tf.nn.dropout(y, 0.5) if training else y
        return {"pooled": tf.reduce_sum(y, 1) * scale, "all": y}

    @tf.function(autograph=False)
    def decode(self, x):
        return x @ self.first


def test_the_call_for_inference_is_converted(tmp_path):
    root, feed = Encoder(), {"x": X, "extra": X * 2}
    for training, scale in [(True, 1), (False, 1), (False, 2)]:
        root.__call__.get_concrete_function({"x": SPEC, "extra": SPEC}, training, scale)
    for rows in (1, 3):
        root.decode.get_concrete_function(tf.TensorSpec([rows, 4]))
    tf.saved_model.save(root, tmp_path, signatures={})
    model, want = lowered(tmp_path), root(feed)
    assert names(model.graph.outputs) == ["all", "pooled"]
    assert_close(run(model, feed), [want["all"].numpy(), want["pooled"].numpy()])
    with pytest.raises(UsageError, match="--signature decode:1x4"):
        source(tmp_path, signature="decode").lower()
    got = run(lowered(tmp_path, signature="decode:3x4"), {"x": X})
    assert_close(got, [root.decode(X).numpy()])


@pytest.mark.parametrize("has_signature", [True, False])
def test_a_table_of_integers_is_searched(has_signature, tmp_path):
    keys, root = np.int64([2**40, -3, 7, 12]), tf.Module()
    contents = tf.lookup.KeyValueTensorInitializer(keys, np.float32([1, 2, 3, 4]))
    root.table = tf.lookup.StaticHashTable(contents, -1.0)
    specs = [tf.TensorSpec([None, 2], tf.int64, "x")]
    root.__call__ = tf.function(lambda x: root.table[x], specs, autograph=False)
    tf.saved_model.save(root, tmp_path, signatures=root.__call__ if has_signature else {})
    read, feed = source(tmp_path), {"x": np.int64([[2**40, 2**40 + 1], [-4, -3], [12, 8]])}
    model, want = read.lower(), [np.float32([[1, -1], [-1, 2], [4, -1]])]
    assert_close(run(model, feed), want)
    assert_close(read.run(feed, names(model.graph.outputs)), want)


def test_variables_that_each_call_updates_become_ports(tmp_path):
    root = tf.Module()
    root.last, root.total = (tf.Variable(tf.zeros([3, 4]), name=name) for name in ("last", "total"))

    def call(x):
        root.total.assign_add(root.last)
        root.last.assign(x)
        return root.total * 2 + x

    root.call = tf.function(call, [tf.TensorSpec([3, 4])], autograph=False)
    tf.saved_model.save(root, tmp_path, root.call)
    model, state = lowered(tmp_path), [np.zeros_like(X)] * 2
    assert names(model.graph.outputs)[1:] == ["new_total", "new_last"]
    for x in (X, -3 * X, X * X):
        y, *state = run(model, dict(zip(["x", "total", "last"], [x, *state], strict=True)))
        assert_close([y], [root.call(x).numpy()])
