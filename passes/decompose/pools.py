"""Rewrites the forms of pooling that a target lacks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import END, Builder, Operand
from irconv.core.graph import attribute, dtype, is_never_negative, is_used, kind, rank, required
from irconv.core.ops import windows
from irconv.core.ops.support import limit
from irconv.core.ops.windows import Window
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition

Pairs = list[tuple[Operand, Operand]]


def padding(b: Builder, x: ir.Value, window: Window) -> Pairs:
    """The (before, after) padding of each spatial axis, computed from the size if necessary."""
    if window.reach is not None:
        return list(window.reach)
    pairs: Pairs = []
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        short = b.Mod(b.Mul(b.size(x, 2 + axis), stride - 1), stride)  # of a multiple of the stride
        total = b.Add(short, span - stride)
        total = b.Max(total, 0) if span < stride else total
        half = b.Div(total, 2)
        pair = half, b.Sub(total, half)
        pairs.append(pair if window.auto_pad == "SAME_UPPER" else pair[::-1])
    return pairs


def _lowest(x: ir.Value) -> float:
    if is_never_negative(x):
        return 0
    return -np.inf if dtypes.is_float(dtype(x)) else dtypes.iinfo(dtype(x)).min


def separate_padding(b: Builder, node: ir.Node) -> ir.Value:
    """Turn a pool's own padding into a Pad before it."""
    x, window = required(node), Window.of(node)
    pairs, plain = padding(b, x, window), dict.fromkeys(["auto_pad", "ceil_mode", "pads"])
    if kind(node) == "MaxPool":
        return b.like(node, b.pad(x, pairs, _lowest(x)), **plain)
    return _without_padding(b, node, b.like(node, b.pad(x, pairs), **plain), pairs)


def _without_padding(b: Builder, node: ir.Node, average: ir.Value, pairs: Pairs) -> ir.Value:
    """Correct an average over whole windows for the padding that the node does not count."""
    x, window, counted = required(node), Window.of(node), attribute(node, "count_include_pad")
    factors = []
    for axis, (before, after) in enumerate(pairs):
        if not window.overhang[axis] and (counted or (before, after) == (0, 0)):
            continue
        first, stop = b.vector(before), b.Add(b.size(x, 2 + axis), b.vector(before))
        if counted:
            first, stop = b.vector(0), b.Add(stop, after - window.overhang[axis])
        starts = b.Mul(common.arange(b, b.size(average, 2 + axis)), window.strides[axis])
        taps = np.arange(window.kernel[axis]) * window.dilations[axis]
        places = b.Add(b.Unsqueeze(starts, [1]), taps)
        inside = b.cast(b.And(b.GreaterOrEqual(places, first), b.Less(places, stop)), x)
        factor = b.Div(len(taps), b.ReduceSum(inside, [1], keepdims=0))
        factors.append(b.Reshape(factor, [-1, *[1] * (window.rank - axis - 1)]))
    return b.Mul(average, functools.reduce(b.Mul, factors)) if factors else average


def _tap(
    b: Builder, padded: ir.Value, window: Window, offsets: Iterable[tuple[int, int]]
) -> ir.Value:
    """The element at one kernel offset, given as (axis, offset) pairs, of every window."""
    for axis, offset in offsets:
        start = offset * window.dilations[axis]
        end = start + 1 - window.spans[axis] or END
        padded = b.slice(padded, 2 + axis, start, end, window.strides[axis])
    return padded


def _across_windows(b: Builder, padded: ir.Value, window: Window, operator: str) -> ir.Value:
    """Reduce each window, last axis first, so that the first tied element gets the gradient."""
    for axis, size in reversed(list(enumerate(window.kernel))):
        taps = [_tap(b, padded, window, [(axis, offset)]) for offset in range(size)]
        padded = functools.reduce(functools.partial(b.op, operator), taps)
    return padded


@limit("dilation, ceil_mode and count_include_pad, where ONNX's tests and onnxruntime disagree")
def _DISPUTED_DIVISOR(node: ir.Node) -> bool:
    window = Window.of(node)
    return window.is_dilated and any(window.overhang) and bool(attribute(node, "count_include_pad"))


@decomposition(
    "AveragePool", unless=[_DISPUTED_DIVISOR], reads=[*windows.ATTRIBUTES, "count_include_pad"]
)
def average_pool(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    window = Window.of(node)
    pairs = padding(b, x, window)
    total = _across_windows(b, b.pad(x, pairs), window, "Add")
    return _without_padding(b, node, b.Div(total, math.prod(window.kernel)), pairs)


@decomposition("MaxPool", reads=windows.ATTRIBUTES, outputs=2)
def max_pool(b: Builder, node: ir.Node, x: ir.Value, *, storage_order: int) -> list[ir.Value]:
    window = Window.of(node)
    pairs = padding(b, x, window)
    padded = b.pad(x, pairs, _lowest(x))
    if not any(map(is_used, node.outputs[1:])):
        return [_across_windows(b, padded, window, "Max")]
    order = [0, 1, *range(2, rank(x))[:: -1 if storage_order else 1]]
    places = b.Range(0, b.ReduceProd(b.Shape(x), keepdims=0), 1)
    places = b.transpose(b.Reshape(places, b.Gather(b.Shape(x), order)), order)
    places = b.pad(places, pairs, -1)
    offsets = (list(enumerate(tap)) for tap in itertools.product(*map(range, window.kernel)))
    taps = [(_tap(b, padded, window, tap), _tap(b, places, window, tap)) for tap in offsets]
    best, where = taps[0]
    for value, place in taps[1:]:
        better = b.Or(b.Greater(value, best), b.Less(where, 0))
        best, where = b.Max(best, value), b.Where(better, place, where)
    return [best, where]


@decomposition("LpPool", reads=windows.ATTRIBUTES)
def lp_pool(b: Builder, node: ir.Node, x: ir.Value, *, p: int) -> ir.Value:
    window = Window.of(node)
    powers = b.pad(b.Pow(b.Abs(x), b.constant(p, x)), padding(b, x, window))
    mean = b.AveragePool(
        powers, kernel_shape=window.kernel, strides=window.strides, dilations=window.dilations
    )
    return b.Pow(b.Mul(mean, math.prod(window.kernel)), b.constant(1 / p, x))


@decomposition("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    operator = "ReduceMean" if kind(node) == "GlobalAveragePool" else "ReduceMax"
    return b.op(operator, x, list(range(2, rank(x))), noop_with_empty_axes=1)


@decomposition("GlobalLpPool")
def global_lp_pool(b: Builder, node: ir.Node, x: ir.Value, *, p: int) -> ir.Value:
    total = b.ReduceSum(b.Pow(b.Abs(x), b.constant(p, x)), list(range(2, rank(x))))
    return b.Pow(total, b.constant(1 / p, x))


@decomposition("MaxUnpool", reads=["kernel_shape", "pads", "strides"])
def max_unpool(
    b: Builder, node: ir.Node, x: ir.Value, places: ir.Value, shape: ir.Value | None = None
) -> ir.Value:
    """The indices refer to the flattened output, as in onnxruntime and PyTorch."""
    if shape is None:
        window = Window.of(node)
        pairs = zip(window.kernel, window.strides, window.stated_pads, strict=True)
        growth = [0, 0, *(size - stride - sum(pads) for size, stride, pads in pairs)]
        shape = b.Add(b.Mul(b.Shape(x), [1, 1, *window.strides]), growth)
    zeros = b.ConstantOfShape(b.ReduceProd(shape), value=np.zeros(1, dtype(x)))
    return b.Reshape(b.ScatterND(zeros, b.Reshape(places, [-1, 1]), b.Reshape(x, [-1])), shape)
