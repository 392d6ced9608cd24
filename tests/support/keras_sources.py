"""Compares the Keras front end with Keras itself."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from irconv.core.interfaces.source import Reading
from irconv.frontends.keras import identify


def randomise(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            values = rng.normal(0, 0.4, tuple(weight.shape)).astype("float32")
            weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
    return model


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def agrees(given, *feeds, tolerance=1e-4, **options):
    """The lowered model, once it has given what Keras gives for each list of inputs."""
    source = identify(given, Reading(**options))
    model = source.lower()
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    names, wrong = [value.name for value in model.graph.outputs], []
    for arrays in feeds:
        feed = {value.name: x for value, x in zip(model.graph.inputs, arrays, strict=True)}
        results = zip(names, session.run(names, feed), source.run(feed, names), strict=True)
        for name, got, want in results:
            same_kind = (got.shape, got.dtype) == (want.shape, want.dtype)
            bound = tolerance * max(1, np.nanmax(np.abs(want.astype(float))))
            if not (same_kind and np.allclose(got, want, rtol=0, atol=bound, equal_nan=True)):
                wrong.append(name)
    assert not wrong, wrong
    return model


def operators(model):
    return [node.op_type for node in model.graph.all_nodes()]
