"""Hard values for TensorFlow's operators, and checks of their imports against TensorFlow."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np
import onnx.reference
import onnx_ir as ir
import tensorflow as tf
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as LacksKernel
from tensorflow_sources import names, run, source

from irconv.frontends.tensorflow.tracing.tracer import trace

INF = np.inf


def floats(dtype=np.float32, most=INF):
    """Zeros of both signs, ties, and magnitudes from tiny to `most`."""
    sizes = [0, 1e-8, 1e-4, 0.1, 0.5, 1, 1.5, 2.5, 3, 5, 6, 20, 100, 1e4, 1e7 + 1, 1e9, INF]
    return np.array([sign * size for size in sizes if size <= most for sign in (1, -1)], dtype)


def integers(dtype):
    """Small ones, and those that float32 and float64 cannot hold."""
    limits = np.iinfo(dtype)
    sizes = [1, 2, 3, 7, 8, 100, 2**24 + 1, 2**31 + 3, 2**53 + 1, limits.max - 1, limits.max]
    signed = {sign * size for size in sizes for sign in (1, -1)}
    return np.array(sorted(n for n in {0, *signed} if limits.min <= n <= limits.max), dtype)


def pairs(first, second=None):
    """Two vectors that hold every combination."""
    second = first if second is None else second
    return np.repeat(first, len(second)), np.tile(second, len(first))


def counting(*shape, dtype=np.float32):
    """Distinct elements in no order. Integers lie past what a float of their width can hold."""
    count = int(np.prod(shape))
    order = np.random.default_rng(count).permutation(count).reshape(shape)
    if np.dtype(dtype).kind == "f":
        return (order - count // 2).astype(dtype)
    return (np.iinfo(dtype).max // 2 - order).astype(dtype)


def every(**choices):
    """Each combination of the choices, as keyword arguments."""
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def evaluate(model, feed, by_specification=False):
    """In onnxruntime, or in ONNX's reference if asked or if onnxruntime lacks a dtype."""
    if not by_specification:
        with contextlib.suppress(LacksKernel):
            return run(model, feed)
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(ir.to_proto(model)).run(None, feed)


def assert_same(got, expected, floor=1e-30):
    """Integers exactly, and each float to 1e-4 of its own size, or to `floor`."""
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        one, other, place = np.asarray(one), np.asarray(other), f"output {index}"
        if other.dtype.kind == "f":
            relative = 4e-3 if other.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(one, other, relative, floor, err_msg=place, strict=True)
        else:
            np.testing.assert_array_equal(one, other, err_msg=place, strict=True)


def _specs(arrays, free):
    """`free` is True for all axes, or lists those of the first input."""
    specs = []
    for index, x in enumerate(arrays):
        axes = range(x.ndim) if free is True else () if index or not free else free
        shape = [None if axis in axes else size for axis, size in enumerate(x.shape)]
        specs.append(tf.TensorSpec(shape, x.dtype, name=f"x{index}"))
    return specs


def assert_import(function, *arrays, free=False, floor=1e-30, by_specification=False):
    """The imported function gives what TensorFlow gives. Returns the model."""
    arrays = [np.asarray(x) for x in arrays]
    expected = [np.asarray(y) for y in tf.nest.flatten(function(*map(tf.constant, arrays)))]
    model = trace(function, _specs(arrays, free))
    feed = dict(zip(names(model.graph.inputs), arrays, strict=True))
    assert_same(evaluate(model, feed, by_specification), expected, floor)
    return model


def lite_file(folder, function, *arrays, free=False, **settings):
    """The function as a TFLite file with the inputs x0, x1, ... `settings` are the converter's."""
    traced = tf.function(function, autograph=False).get_concrete_function(*_specs(arrays, free))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    for name, setting in settings.items():
        setattr(converter, name, setting)
    (path := folder / "model.tflite").write_bytes(converter.convert())
    return path


def assert_lite_import(path, *arrays, floor=1e-30, by_specification=False):
    """The import of a TFLite file gives what LiteRT gives. Returns the model."""
    read, feed = source(path), {f"x{index}": np.asarray(x) for index, x in enumerate(arrays)}
    model = read.lower()
    expected = read.run(feed, names(model.graph.outputs))
    got = evaluate(model, feed, by_specification)
    assert_same(map(_saturated, got), map(_saturated, expected), floor)
    return model


def _saturated(x):
    """LiteRT's plain arithmetic gives the largest float for an infinity, and XNNPACK's does not."""
    most = np.finfo(np.float32).max
    return np.clip(x, -most, most) if x.dtype == np.float32 else x
