"""Small TensorFlow models in each of its formats, and a check of what irconv reads from them."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx_ir as ir
import onnxruntime
import tensorflow as tf

from irconv.core.graph import walk
from irconv.core.interfaces.source import Reading, Source
from irconv.frontends.tensorflow import identify
from irconv.frontends.tensorflow.tracing.tracer import trace

v1 = tf.compat.v1


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def variable(name: str, *shape: int, resource: bool = False) -> Any:
    return v1.get_variable(name, initializer=normal(*shape), use_resource=resource)


def dense(x: Any, scope: str = "dense", width: int = 3, resource: bool = False) -> Any:
    with v1.variable_scope(scope, reuse=v1.AUTO_REUSE):
        weights = variable("weights", x.shape[-1], width, resource=resource)
        return tf.nn.bias_add(x @ weights, variable("biases", width, resource=resource))


def placeholder(name: str = "x", shape: Any = (None, 4), dtype: Any = tf.float32) -> Any:
    return v1.placeholder(dtype, shape, name)


def checkpoint(folder: Path, build: Callable[[], object]) -> Path:
    with tf.Graph().as_default(), v1.Session() as session:
        build()
        session.run(v1.global_variables_initializer())
        return Path(v1.train.Saver().save(session, str(folder / "model.ckpt")))


def graph_def(build: Callable[[], object]) -> Any:
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def(add_shapes=True)


def frozen(folder: Path, build: Callable[[], object]) -> Path:
    (folder / "model.pb").write_bytes(graph_def(build).SerializeToString())
    return folder / "model.pb"


def source(path: Path, **options: Any) -> Source:
    found = identify(path, Reading(**options))
    assert found is not None
    return found


def operators(model: ir.Model) -> collections.Counter[str]:
    return collections.Counter(node.op_type for node in walk(model.graph))


def names(values: Any) -> list[str]:
    return [value.name for value in values]


def run(model: ir.Model, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(proto, options).run(None, dict(feed))


def assert_close(got: Any, expected: Any, tolerance: float = 1e-4) -> None:
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, strict=True)


def lowered(path: Path, **options: Any) -> ir.Model:
    """The model, once it is seen to agree with TensorFlow."""
    read = source(path, **options)
    model = read.lower()
    feed = {}
    for value in model.graph.inputs:
        shape = [size if isinstance(size, int) else 5 + i for i, size in enumerate(value.shape)]
        feed[value.name] = np.asarray(np.abs(normal(*shape)), value.dtype.numpy())
    assert_close(run(model, feed), read.run(feed, names(model.graph.outputs)))
    return model


def traced(function: Callable[..., Any], *shape: int | None, tolerance: float = 1e-4) -> ir.Model:
    """The model, once it is seen to agree with the function at two sizes."""
    examples = [normal(*(size or free + i for i, size in enumerate(shape))) for free in (6, 9)]
    expected = [tf.nest.flatten(function(tf.constant(x))) for x in examples]
    model = trace(function, [tf.TensorSpec(shape, name="x")])
    for x, results in zip(examples, expected, strict=True):
        assert_close(run(model, {"x": x}), [item.numpy() for item in results], tolerance)
    return model
