"""Slices, gathers and scatters. LiteRT takes no negative indices."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.elementwise import NUMBERS
from irconv.backends.tflite.graph import Graph, Size, lowering
from irconv.backends.tflite.program import Tensor, constant, volume
from irconv.core.axes import moving
from irconv.core.graph import (
    attribute,
    dims,
    dtype,
    is_float,
    rank,
    required,
    slice_axes,
    slice_steps,
)
from irconv.core.ops import limits
from irconv.core.ops.support import limit
from irconv.core.shapes.rules import FAR

_SEGMENTS = {"mul": "PROD", "max": "MAX", "min": "MIN"}


def _wrapped(g: Graph, indices: Tensor, sizes: list[Size]) -> Tensor:
    """One size for all indices, or one for each place in their last axis."""
    bounds = g.vector(sizes) if sizes[1:] else g.scalar(sizes[0])
    if indices.contents is not None:
        known = indices.array()
        if bounds.contents is not None:
            known = np.where(known < 0, known + bounds.array(), known)
        if (known >= 0).all():
            return constant(np.minimum(known, FAR), name=indices.name)
    moved = g.ADD(indices, g.cast(bounds, indices.dtype))
    return g.SELECT_V2(g.LESS(indices, 0), moved, indices)


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def slice_(
    g: Graph, node: ir.Node, x: ir.Value, starts: ir.Value, ends: ir.Value, *how: ir.Value
) -> Tensor:
    def bounded(value: ir.Value) -> Tensor:
        if (given := g[value]).contents is not None:
            return constant(np.clip(given.array(), -FAR, FAR))
        return g.MINIMUM(g.MAXIMUM(given, -FAR), FAR)

    y, after, lows, highs = g[x], dims(node.outputs[0]), bounded(starts), bounded(ends)
    begin: list[Size] = [0] * y.rank
    end: list[Size] = [size if isinstance(size, int) else FAR for size in y.shape]
    strides = [1] * y.rank
    listed = zip(slice_axes(node) or (), slice_steps(node) or (), strict=True)
    for i, (axis, step) in enumerate(listed):
        start, stop, size = g.item(lows, i), g.item(highs, i), g.size(y, axis)
        if isinstance(start, int) and isinstance(stop, int) and isinstance(size, int):
            start, stop, _ = slice(max(start, -size), stop, step).indices(size)
            stop = -size - 1 if stop < 0 else stop
        elif step < 0:  # ONNX clamps a start before the first element to it
            start = g.MAXIMUM(g.vector([start]), g.NEG(g.vector([size])))
        begin[axis], end[axis], strides[axis] = start, stop, max(-FAR, min(step, FAR))
    if set(strides) <= {1} and all(isinstance(first, int) for first in begin):
        sizes = [n if isinstance(n, int) else -1 for n in after]
        is_whole = [(first, last) == (0, FAR) for first, last in zip(begin, end, strict=True)]
        fixed = zip(y.shape, sizes, is_whole, strict=True)
        if all(whole or (isinstance(old, int) and new >= 0) for old, new, whole in fixed):
            return g.op("SLICE", [y, g.vector(begin), constant(sizes)], after)
    return g.op("STRIDED_SLICE", [y, g.vector(begin), g.vector(end), constant(strides)], after)


@lowering("Gather", unless=[limits.DOUBLES])
def gather(g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> Tensor:
    """The GPU delegate takes constant indices only as a vector."""
    axis, after = axis % rank(x), dims(node.outputs[0])
    places = _wrapped(g, g[indices], [g.size(g[x], axis)])
    if places.contents is None or places.rank == 1:
        return g.gather(g[x], places, axis)
    sizes = g.sizes(g[x])
    sizes[axis : axis + 1] = g.sizes(places)
    return g.reshape(g.gather(g[x], places.reshaped([places.count]), axis), sizes, after)


@lowering("GatherElements", unless=[limits.DOUBLES])
def gather_elements(
    g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int
) -> Tensor:
    axis, sizes = axis % rank(x), g.sizes(g[x])
    chosen, terms = g.cast(_wrapped(g, g[indices], [sizes[axis]]), np.int32), []
    for i in range(rank(x)):
        places = chosen
        if i != axis:
            places = g.expand_dims(g.arange(g.size(chosen, i)), *range(1, rank(x) - i))
        terms.append(g.MUL(places, g.product(sizes[i + 1 :])))
    return g.gather(g.reshape(g[x], [g.product(sizes)]), functools.reduce(g.ADD, terms))


@lowering("GatherND", unless=[limits.FREE_DEPTH, limits.DOUBLES])
def gather_nd(g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value) -> Tensor:
    places = _wrapped(g, g[indices], g.sizes(g[x])[: volume(dims(indices)[-1:])])
    return g.op("GATHER_ND", [g[x], places], dims(node.outputs[0]))


@limit("int64 data and a reduction other than add")
def _WIDE_REDUCTION(node: ir.Node) -> bool:
    is_wide = dtype(required(node)) == np.int64
    return is_wide and attribute(node, "reduction", "none") not in ("none", "add")


@lowering(
    "ScatterND",
    unless=[limits.MEAN_REDUCTION, limits.FREE_DEPTH, *NUMBERS, limits.BOOLEANS, _WIDE_REDUCTION],
)
def scatter_nd(
    g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> Tensor:
    """The data's rows and the updates are stacked, and each names the row that it belongs to."""
    sizes, depth = g.sizes(g[x]), dims(indices)[-1]
    assert isinstance(depth, int)
    count, width = g.product(sizes[:depth]), g.product(sizes[depth:])
    written = g.product(g.sizes(g[indices])[:-1])
    places = g.cast(_wrapped(g, g[indices], sizes[:depth]), np.int32)
    strides = g.vector([g.product(sizes[axis + 1 : depth]) for axis in range(depth)])
    targets = g.reduce("SUM", g.MUL(g.reshape(places, [written, depth]), strides), [1], False)
    owners = g.concat([g.arange(count), targets], 0)
    rows = g.concat([g.reshape(g[x], [count, width]), g.reshape(g[updates], [written, width])], 0)
    shape = [count if isinstance(count, int) else None, rows.shape[1]]
    if reduction == "none":
        numbers = g.arange(g.size(owners, 0))
        last = g.op("UNSORTED_SEGMENT_MAX", [numbers, owners, g.scalar(count)], shape[:1])
        y = g.gather(rows, last)
    elif reduction == "add":
        inputs = [g.expand_dims(owners, 1), rows, g.vector([count, width])]
        y = g.op("SCATTER_ND", inputs, shape, rows.dtype)
    else:
        y = g.op(f"UNSORTED_SEGMENT_{_SEGMENTS[reduction]}", [rows, owners, g.scalar(count)], shape)
    return g.reshape(y, sizes, dims(node.outputs[0]))


@lowering("NonZero", unless=[limits.SCALAR])
def nonzero(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.transpose(g.op("WHERE", [g.cast(g[x], bool)], [None, rank(x)], np.int64), [1, 0])


@lowering("TopK", unless=NUMBERS, reads=["sorted"], outputs=2)
def top_k(
    g: Graph, node: ir.Node, x: ir.Value, k: ir.Value, *, axis: int, largest: int
) -> list[Tensor]:
    def ranked(tensor: Tensor) -> Tensor:
        """Reverse the order if needed. Integers use `-1 - x`, as the lowest has no negative."""
        return tensor if largest else g.NEG(tensor) if is_float(x) else g.SUB(-1, tensor)

    rows, count = g.transpose(ranked(g[x]), moving(rank(x), axis, -1)), g.item(g[k], 0)
    shape = [*rows.shape[:-1], count if isinstance(count, int) else None]
    results = [g.tensor(rows.dtype, shape), g.tensor(np.int32, shape)]
    values, places = g.multi("TOPK_V2", [rows, g.scalar(count)], results)
    back = moving(rank(x), -1, axis)
    return [g.transpose(ranked(values), back), g.transpose(g.cast(places, np.int64), back)]
