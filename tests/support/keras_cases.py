"""Runs small Keras models on hard values, and compares their imports with Keras itself."""

import os
import warnings
from dataclasses import dataclass

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import tensorflow as tf
from keras_sources import noise, randomise
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from irconv.core.interfaces.source import Reading
from irconv.frontends.keras import identify


@dataclass
class Given:
    """The arrays for one input, one for each run. Sizes in which they differ are free."""

    arrays: list

    def __init__(self, *arrays):
        self.arrays = [np.asarray(x) for x in arrays]

    def symbol(self, k):
        sizes = zip(*(x.shape[1:] for x in self.arrays), strict=True)
        shape = [column[0] if len(set(column)) == 1 else None for column in sizes]
        return k.Input(shape, dtype=self.arrays[0].dtype.name)


def _rows(values, dtype):
    """The values in two orders, as (2, 4, n / 4)."""
    x = np.array(values, dtype)
    return np.stack([x, np.random.default_rng(0).permutation(x)]).reshape(2, 4, -1)


def _signed(*sizes):
    return [sign * size for size in sizes for sign in (1, -1)]


FINITE = Given(_rows([0, 0, *_signed(1e-6, 0.3, 0.5, 1, 1.5, 2.5, 3, 6, 20, 100, 1e4)], "f"))
HARD = Given(_rows([0, 0, *_signed(1e-6, 0.3, 0.5, 1, 1.5, 2.5, 3, 6, 20, 100, np.inf)], "f"))
OTHER = Given(_rows([0, 1, *_signed(0, 1, 2, 0.5, 3, 100, 1.5, 7, np.inf, 0.1, 1)], "f")[::-1])
PLAIN = Given(noise(2, 4, 6))
TIES = Given(np.round(noise(2, 4, 6)) + 0.0)
INT32 = Given(_rows([0, 0, *_signed(*range(1, 8), 100, 2**24 + 1, 30000001, 2**30 + 3)], "i4"))
INT64 = Given(
    _rows([0, 0, *_signed(*range(1, 8), 2**24 + 1, 2**31 + 5, 2**53 + 1, 2**60 + 3)], "i8")
)
SMALL = Given(_rows(_signed(*range(1, 13)), "i4")[::-1])
BYTES = Given(_rows([0, 255, 254, *range(1, 250, 12)], "u1"))
FLAGS = Given(noise(2, 4, 6) > 0)
TOKENS = Given(
    np.int32([[3, 1, 4, 1, 5, 2], [2, 7, 1, 0, 0, 0], [0, 0, 6, 2, 8, 3], [0, 5, 0, 0, 9, 0]]),
    np.int32([[0, 0, 0], [1, 0, 2]]),
    np.int32([[4], [0]]),
)


def images(*sizes, channels=2):
    return Given(*(noise(1, *size, channels) for size in sizes))


def model_of(k, function, *inputs):
    symbols = [given.symbol(k) for given in inputs]
    with warnings.catch_warnings(action="ignore"):
        outputs = tf.nest.flatten(function(*symbols))
    return randomise(k.Model(symbols if symbols[1:] else symbols[0], outputs))


def keras_results(model, inputs):
    """Pairs of arrays and what Keras gives for them, as far as it takes them."""
    runs = []
    for arrays in zip(*(given.arrays for given in inputs), strict=True):
        tensors = [tf.constant(x) for x in arrays]
        try:
            with warnings.catch_warnings(action="ignore"):
                results = model(tensors if tensors[1:] else tensors[0], training=False)
        except (tf.errors.OpError, ValueError, TypeError, NotImplementedError):
            continue
        runs.append((arrays, [np.asarray(y) for y in tf.nest.flatten(results)]))
    return runs


def adds_up_integers(lowered):
    """onnxruntime does so in float64, and saturates where a product overflows."""
    return any(
        node.op_type in ("ReduceSum", "ReduceProd") and "INT" in str(node.outputs[0].dtype)
        for node in lowered.graph
    ) and all("INT" in str(x.dtype) for x in (*lowered.graph.inputs, *lowered.graph.outputs))


def session_of(lowered):
    """onnxruntime, or ONNX's reference evaluator where onnxruntime has no exact kernel."""
    proto = ir.to_proto(lowered)
    onnx.checker.check_model(proto, full_check=True)
    if adds_up_integers(lowered):
        return ReferenceEvaluator(proto)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    except NoKernel:
        return ReferenceEvaluator(proto)


def assert_same(got, want, tolerance=1e-4, name=""):
    """Integers exactly. Floats each by its own size, so that a large one hides no other."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance / 5, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def assert_import(model, runs, tolerance=1e-4, **options):
    """The lowered model, once it has given Keras's results."""
    assert runs, "Keras took none of the inputs"
    lowered = identify(model, Reading(**options)).lower()
    session, names = session_of(lowered), [x.name for x in lowered.graph.inputs]
    for arrays, results in runs:
        found = session.run(None, dict(zip(names, arrays, strict=True)))
        for value, got, want in zip(lowered.graph.outputs, found, results, strict=True):
            assert_same(got, want, tolerance, f"{value.name} at {arrays[0].shape}")
    return lowered


def exact(k, function, *inputs, tolerance=1e-4):
    """Require that the model of `function` is imported right, on every one of the inputs."""
    model = model_of(k, function, *inputs)
    runs = keras_results(model, inputs)
    assert len(runs) == len(inputs[0].arrays), "Keras refused an input"
    return assert_import(model, runs, tolerance)
