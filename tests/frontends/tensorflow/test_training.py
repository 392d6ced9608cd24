"""A TensorFlow graph's stopped gradients and untrained variables reach the IR."""

import numpy as np
import pytest
import tensorflow as tf

from irconv import frontends
from irconv.core import training
from irconv.core.interfaces.source import Reading
from irconv.core.training import Kind


def _variables():
    names = {"kernel": True, "fixed": False, "moving_mean": False}
    return [tf.Variable(np.ones((4, 4), "f"), name=n, trainable=flag) for n, flag in names.items()]


def _forward(x, kernel, fixed, mean):
    y = tf.stop_gradient(x @ fixed, name="stop") + x @ kernel @ mean
    centre = tf.stop_gradient(tf.reduce_mean(y, 1, keepdims=True))  # which changes no gradient
    return tf.reduce_mean(tf.math.squared_difference(y, centre), 1, name="y")


def _saved_model(folder):
    module = tf.Module()
    module.own = _variables()
    serve = tf.function(lambda x: _forward(x, *module.own), [tf.TensorSpec([None, 4])])
    tf.saved_model.save(module, folder, serve)
    return folder, {}


def _checkpoint(folder):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        _forward(v1.placeholder(tf.float32, [None, 4], "x"), *_variables())
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(folder / "model")), {"output_tensors": ["y"]}


@pytest.mark.parametrize("save", [_saved_model, _checkpoint])
def test_marks(save, tmp_path):
    path, options = save(tmp_path)
    graph = frontends.identify(path, Reading(training=True, **options)).lower().graph
    holders = [*graph, *graph.initializers.values()]
    marks = {(x.kind, x.owner) for holder in holders for x in training.marks(holder)}
    assert marks == {(Kind.STOP_GRADIENT, "stop"), (Kind.FROZEN, "fixed")}
    assert [n for n, x in graph.initializers.items() if "buffer" in x.meta] == ["moving_mean"]
