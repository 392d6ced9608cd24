"""Quantised operators, computed in floats that hold their integers exactly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder, Operand
from irconv.core.graph import (
    array,
    attributes,
    dims,
    dtype,
    is_constant,
    is_float,
    kind,
    made_by,
    present,
    rank,
    required,
    static_shape,
)
from irconv.core.ops import limits, operators, windows
from irconv.core.ops.support import limit
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition, remedy

EXACT = 2**24  # float32 holds every integer up to this
CONV_ATTRIBUTES = (*windows.ATTRIBUTES, "group")


def _bounds(element: ir.DataType) -> tuple[int, int]:
    count = 2**element.bitwidth
    return (-count // 2, count // 2 - 1) if element.is_signed() else (0, count - 1)


def saturate(b: Builder, x: ir.Value, zero: ir.Value | None, element: ir.DataType) -> ir.Value:
    """Round to even, add the zero point and clip to the integer type."""
    levels = b.Round(x) if zero is None else b.Add(b.Round(x), _levels(b, zero))
    return _lossless(b.Cast(b.Clip(levels, *_bounds(element)), to=element))


def _lossless(result: ir.Value) -> ir.Value:
    if cast := made_by(result, "Cast"):
        cast.meta["is_lossless"] = True
    return result


def _levels(b: Builder, x: ir.Value) -> ir.Value:
    """Integers as float32. If they were just cast from floats, those floats are used."""
    if (cast := made_by(x, "Cast")) and cast.meta.get("is_lossless"):
        provenance.inherit(required(cast), x)  # verification reads a quantiser's results
        x = required(cast)
    return b.cast(x, np.float32)


def centred(b: Builder, x: ir.Value, zero: ir.Value | None) -> ir.Value:
    """`x - zero` in float32."""
    if is_constant(x) and (zero is None or is_constant(zero)):
        offset = 0 if zero is None else array(zero).astype(np.float32)
        return _derived(x, lambda own: own - offset, np.dtype(np.float32))
    return _levels(b, x) if zero is None else b.Sub(_levels(b, x), _levels(b, zero))


def _derived(x: ir.Value, compute: Callable[[np.ndarray], np.ndarray], to: np.dtype) -> ir.Value:
    step = "compute", ("DequantizeLinear",)
    return weights.derive(x, step, weights.shape_of(x), lambda w: compute(w.astype("float32")), to)


def _broadcastable(
    b: Builder, given: ir.Value, x: ir.Value, axis: int, block_size: int = 0
) -> ir.Value:
    """Reshape a scale or a zero point so that it broadcasts against `x`."""
    if static_shape(given) in ((), (1,)):
        return common.as_scalar(b, given)
    if not block_size:
        return common.along(b, given, axis, rank(x))
    blocks = b.Div(common.arange(b, b.size(x, axis)), block_size)
    return b.Gather(b.cast(given, np.float32), blocks, axis=axis)


@limit("a result in floats of 8 bits or fewer")
def SMALL_FLOATS(node: ir.Node) -> bool:
    return is_float(node.outputs[0])


@decomposition("QuantizeLinear", unless=[SMALL_FLOATS], reads=["output_dtype", "saturate"])
def quantize(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None = None,
    *,
    axis: int,
    block_size: int,
    precision: int,
) -> ir.Value:
    real = ir.DataType(precision or ir.DataType.FLOAT).numpy()
    ratio = b.Div(b.cast(x, real), b.cast(_broadcastable(b, scale, x, axis, block_size), real))
    zero = zero and _broadcastable(b, zero, x, axis, block_size)
    element = ir.DataType.from_numpy(dtype(node.outputs[0]))
    return saturate(b, b.cast(ratio, np.float32), zero, element)


@decomposition("DequantizeLinear", reads=["output_dtype"])
def dequantize(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None = None,
    *,
    axis: int,
    block_size: int,
) -> ir.Value:
    if all(value is None or is_constant(value) for value in (x, scale, zero)):
        return dequantized_weight(x, scale, zero, axis, block_size, dtype(node.outputs[0]))
    levels = centred(b, x, zero and _broadcastable(b, zero, x, axis, block_size))
    step = b.cast(_broadcastable(b, scale, x, axis, block_size), np.float32)
    return b.cast(b.Mul(levels, step), node.outputs[0])


def dequantized_weight(
    x: ir.Value, scale: ir.Value, zero: ir.Value | None, axis: int, block_size: int, to: np.dtype
) -> ir.Value:
    """Dequantise lazily in NumPy. Folding would leave a large weight to the target."""
    shape = weights.shape_of(x)

    def broadcastable(given: ir.Value) -> np.ndarray:
        numbers = array(given).astype(np.float32)
        if numbers.size == 1:
            return numbers.reshape(())
        if block_size:
            return numbers.take(np.arange(shape[axis]) // block_size, axis)
        return numbers.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))

    return _derived(
        x, lambda own: (own - (broadcastable(zero) if zero else 0)) * broadcastable(scale), to
    )


@decomposition("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize(b: Builder, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Equal(high, low), 1, b.Div(b.Sub(high, low), 255))
    zero = saturate(b, b.Div(b.Neg(low), scale), None, ir.DataType.UINT8)
    return [saturate(b, b.Div(x, scale), zero, ir.DataType.UINT8), scale, zero]


def _exact_sums(
    b: Builder,
    product: Callable[[ir.Value, ir.Value], ir.Value],
    x: ir.Value,
    w: ir.Value,
    summed: tuple[int, ...],
) -> ir.Value:
    """`product` of centred 8-bit integers as int32, in the cheapest way that cannot round.

    `summed` are the axes of `w` that a sum runs over.
    """
    gain = _largest_gain(w, summed)

    def rounded(x: ir.Value, w: ir.Value) -> ir.Value:
        return b.cast(b.Round(product(x, w)), np.int32)  # fast convolutions are not quite exact

    if 255 * gain <= EXACT:
        return _lossless(rounded(x, w))
    if 17 * gain <= EXACT:  # four bits at a time
        high = b.Floor(b.Div(x, 16))
        return b.Add(b.Mul(rounded(high, w), 16), rounded(b.Sub(x, b.Mul(high, 16)), w))
    return rounded(b.cast(x, np.float64), b.cast(w, np.float64))


def _largest_gain(w: ir.Value, summed: tuple[int, ...]) -> float:
    """An upper bound on any partial sum, for inputs in a range of width 1 around 0."""
    if is_constant(w):
        known = array(w)
        sides = (np.maximum(side, 0).sum(summed, np.float64) for side in (known, -known))
        return max(side.max(initial=0) for side in sides)
    terms = [dims(w)[axis] for axis in summed]
    return 255 * math.prod(size if isinstance(size, int) else math.inf for size in terms)


def _along(b: Builder, given: ir.Value, x: ir.Value, axis: int) -> ir.Value:
    """A MatMul's scale or zero point is a vector for one axis, or already broadcasts."""
    return _broadcastable(b, given, x, axis) if rank(given) == 1 else given


def matmul(b: Builder, x: ir.Value, w: ir.Value) -> ir.Value:
    """Multiply matrices, as a Linear layer if `w` is a constant matrix."""
    if is_constant(w) and rank(w) == 2 and rank(x) > 1 and not is_constant(x):
        return b.op(operators.LINEAR, x, weights.transpose(w, (1, 0)))
    return b.MatMul(x, w)


@decomposition("MatMulInteger")
def integer_matmul(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    x_zero: ir.Value | None = None,
    w_zero: ir.Value | None = None,
) -> ir.Value:
    x = centred(b, x, x_zero and _along(b, x_zero, x, -2))
    w = centred(b, w, w_zero and _along(b, w_zero, w, -1))
    return _exact_sums(b, lambda x, w: matmul(b, x, w), x, w, (max(rank(w) - 2, 0),))


@decomposition("ConvInteger", reads=CONV_ATTRIBUTES)
def integer_conv(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    x_zero: ir.Value | None = None,
    w_zero: ir.Value | None = None,
) -> ir.Value:
    settings: dict[str, Any] = attributes(node)
    x = centred(b, x, x_zero and _broadcastable(b, x_zero, x, 1))
    w = centred(b, w, w_zero and _broadcastable(b, w_zero, w, 0))
    return _exact_sums(b, lambda x, w: b.Conv(x, w, **settings), x, w, tuple(range(1, rank(w))))


def requantize(
    b: Builder, sums: ir.Value, scales: tuple[Operand, ...], y_scale: ir.Value, y_zero: ir.Value
) -> ir.Value:
    """Scale int32 sums to the output's type by one float32 factor, as onnxruntime does."""
    x_scale, w_scale, y_scale = (b.cast(scale, np.float32) for scale in (*scales, y_scale))
    scaled = b.Mul(b.cast(sums, np.float32), b.Div(b.Mul(x_scale, w_scale), y_scale))
    return saturate(b, scaled, y_zero, ir.DataType.from_numpy(dtype(y_zero)))


@decomposition("QLinearMatMul")
def quantised_matmul(b: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
    sums = integer_matmul(b, node, x, w, x_zero, w_zero)
    scales = _along(b, x_scale, x, -2), _along(b, w_scale, w, -1)
    return requantize(b, sums, scales, _along(b, y_scale, sums, -2), _along(b, y_zero, sums, -2))


@decomposition("QLinearConv", reads=CONV_ATTRIBUTES)
def quantised_conv(b: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = inputs
    sums = integer_conv(b, node, x, w, x_zero, w_zero)
    if any(rest):
        sums = b.Add(sums, common.along(b, rest[0], 1, rank(x)))
    return requantize(b, sums, (x_scale, _broadcastable(b, w_scale, x, 1)), y_scale, y_zero)


@remedy(limits.INNER_QUANTISERS)
def between_quantisers(b: Builder, node: ir.Node) -> ir.Value:
    """The float layer, between a DequantizeLinear and a QuantizeLinear."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = present(node)
    real, is_conv = np.dtype(np.float32), kind(node) == "QLinearConv"
    x = b.DequantizeLinear(x, b.cast(x_scale, real), x_zero)
    kernel = dequantized_weight(w, w_scale, w_zero, 0 if is_conv else -1, 0, real)
    steps = b.Mul(b.cast(x_scale, real), b.cast(w_scale, real))
    shifts = [dequantized_weight(item, steps, None, 0, 0, real) for item in bias]
    y = b.Conv(x, kernel, *shifts, **attributes(node)) if is_conv else matmul(b, x, kernel)
    return b.QuantizeLinear(y, b.cast(y_scale, real), y_zero)
