"""Operators that make, reshape, join and pad tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.graph import Graph, Size, computed_in, lowering
from irconv.backends.tflite.program import Tensor, constant, same_size
from irconv.core.graph import (
    attribute,
    dims,
    ints,
    is_float,
    operand,
    pad_pairs,
    rank,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import limits

_MOST_PADDED_AXES = 5  # of PAD's kernel


@lowering("Shape", reads=["start", "end"])
def shape(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    axes = range(rank(x))[attribute(node, "start") : attribute(node, "end")]
    whole = len(axes) == rank(x)
    return g.cast(g.shape(g[x]) if whole else g.vector([g.size(g[x], i) for i in axes]), np.int64)


@lowering("Reshape")
def reshape(g: Graph, node: ir.Node, x: ir.Value, target: ir.Value, *, allowzero: int) -> Tensor:
    sizes: list[Size] = []
    for axis, known in enumerate(after := dims(node.outputs[0])):
        size = known if isinstance(known, int) else g.item(g[target], axis)
        if not allowzero and axis < rank(x) and not isinstance(known, int):
            own = g.size(g[x], axis)
            is_stated = isinstance(size, int)
            size = (size or own) if is_stated else g.SELECT_V2(g.EQUAL(size, 0), own, size)
        sizes.append(size)
    return g.reshape(g[x], sizes, after)


@lowering("Flatten")
def flatten(g: Graph, node: ir.Node, x: ir.Value, *, axis: int) -> Tensor:
    sizes = g.sizes(g[x])
    halves = [g.product(sizes[:axis]), g.product(sizes[axis:])]
    return g.reshape(g[x], halves, dims(node.outputs[0]))


@lowering("Squeeze", unless=[limits.COMPUTED_AXES])
def squeeze(g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> Tensor:
    return g.squeeze(g[x], *unit_axes(node))


@lowering("Unsqueeze", unless=[limits.COMPUTED_AXES])
def unsqueeze(g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value) -> Tensor:
    return g.expand_dims(g[x], *unit_axes(node))


@lowering("Transpose", reads=["perm"])
def transpose(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.transpose(g[x], transpose_perm(node))


@lowering("Concat", unless=[limits.DOUBLES])
def concat(g: Graph, node: ir.Node, *parts: ir.Value, axis: int) -> Tensor:
    return g.concat([g[part] for part in parts], axis)


@lowering("Split", unless=[limits.COMPUTED_PARTS], reads=["num_outputs"], outputs=None)
def split(
    g: Graph, node: ir.Node, x: ir.Value, parts: ir.Value | None = None, *, axis: int
) -> list[Tensor]:
    """As slices, which every delegate takes for any number of parts."""
    axis %= rank(x)
    results, start = [], [0] * rank(x)
    for part in node.outputs:
        shape, length = list(g[x].shape), dims(part)[axis]
        assert isinstance(length, int)
        shape[axis] = length
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        results.append(g.op("SLICE", [g[x], constant(start), constant(sizes)], shape))
        start[axis] += length
    return results


@lowering("Expand")
def expand(g: Graph, node: ir.Node, x: ir.Value, target: ir.Value) -> Tensor:
    """As TILE, since the GPU delegate has no BROADCAST_TO."""
    after, y = dims(node.outputs[0]), g[x]
    y, skipped = g.expand_dims(y, *range(len(after) - y.rank)), len(after) - (g[target].count or 0)
    repeats: list[Size] = []
    for axis, (old, new) in enumerate(zip(y.shape, after, strict=True)):
        if axis < skipped or same_size(old, new) or (isinstance(old, int) and old != 1):
            repeats.append(1)
            continue
        wanted = new if isinstance(new, int) else g.item(g[target], axis - skipped)
        if old != 1:
            wanted = g.SELECT_V2(g.EQUAL(g.size(y, axis), 1), g.vector([wanted]), 1)
        repeats.append(wanted)
    return y if repeats == [1] * len(after) else g.op("TILE", [y, g.vector(repeats)], after)


@lowering("Tile")
def tile(g: Graph, node: ir.Node, x: ir.Value, repeats: ir.Value) -> Tensor:
    if not rank(x):
        return g[x]
    return g.op("TILE", [g[x], g.cast(g[repeats], np.int32)], dims(node.outputs[0]))


@lowering("ConstantOfShape")
def full(g: Graph, node: ir.Node, target: ir.Value, *, value: np.ndarray | None = None) -> Tensor:
    y = node.outputs[0]
    fill = constant(0 if value is None else value.reshape(()), computed_in(y))
    return g.op("FILL", [g.cast(g[target], np.int32), fill], dims(y), fill.dtype)


@lowering("Range", unless=[limits.SMALL_INTEGERS, limits.DOUBLES], reads=["stash_type"])
def arange(g: Graph, node: ir.Node, start: ir.Value, stop: ir.Value, step: ir.Value) -> Tensor:
    """LiteRT refuses a range that runs the wrong way, and adds up the errors of a float step."""
    first, last, stride = (g.reshape(g[value], []) for value in (start, stop, step))
    if not is_float(start):
        ends = g.MAXIMUM(first, last), g.MINIMUM(first, last)
        return g.op("RANGE", [first, g.SELECT_V2(g.GREATER(stride, 0), *ends), stride], [None])
    # onnxruntime counts in float64. Two halves of the step give exact products in float32.
    span, spread = g.SUB(last, first), g.MUL(stride, 4097)
    high, nearest = g.SUB(spread, g.SUB(spread, stride)), g.ROUND(g.DIV(span, stride))
    left = g.SUB(g.SUB(span, g.MUL(nearest, high)), g.MUL(nearest, g.SUB(stride, high)))
    count = g.ADD(nearest, g.cast(g.GREATER(g.DIV(left, stride), 0), np.float32))
    steps = g.arange(g.cast(g.MAXIMUM(count, 0), np.int32))
    return g.ADD(g.MUL(g.cast(steps, np.float32), stride), first)


@lowering(
    "Pad",
    unless=[
        limits.COMPUTED_AXES,
        limits.NEGATIVE_PADS,
        limits.attribute_outside("mode", "constant", "reflect"),
        limits.LONG_REFLECTION,
        limits.DOUBLES,
    ],
)
def pad(
    g: Graph,
    node: ir.Node,
    x: ir.Value,
    pads: ir.Value,
    fill: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str,
) -> Tensor:
    y, after, pairs = g[x], dims(node.outputs[0]), pad_pairs(node)
    if pairs is not None and not any(map(any, pairs)):
        return y
    if mode == "reflect":
        return g.op("MIRROR_PAD", [y, constant(pairs)], after, mode=0)
    filler = g.reshape(g[fill], []) if fill and 0 not in dims(fill) else constant(0, y.dtype)
    if pairs is not None:
        return padded(g, y, list(pairs), filler)
    listed = [axis % rank(x) for axis in ints(operand(node, 3)) or range(rank(x))]
    given = {
        x: (g.item(g[pads], i), g.item(g[pads], i + len(listed))) for i, x in enumerate(listed)
    }
    amounts = [given.get(axis, (0, 0)) for axis in range(rank(x))]
    before, behind = (g.vector(side) for side in zip(*amounts, strict=True))
    grown = [tuple(g.MAXIMUM(n, 0) if isinstance(n, Tensor) else n for n in x) for x in amounts]
    sizes = g.ADD(g.ADD(g.shape(y), before), behind)
    return g.op("SLICE", [padded(g, y, grown, filler), g.MAXIMUM(g.NEG(before), 0), sizes], after)


def padded(g: Graph, x: Tensor, pairs: list[tuple[Size, ...]], fill: Tensor) -> Tensor:
    """Pad each axis by (before, after)."""
    if x.rank > _MOST_PADDED_AXES:
        for axis, pair in enumerate(pairs):
            sizes = g.sizes(x)
            ends = [g.full([*sizes[:axis], size, *sizes[axis + 1 :]], fill) for size in pair]
            x = g.concat([ends[0], x, ends[1]], axis)
        return x
    shape = [
        size + sum(pair) if all(isinstance(n, int) for n in (size, *pair)) else None  # type: ignore[operator, arg-type]
        for size, pair in zip(x.shape, pairs, strict=True)
    ]
    amounts = g.reshape(g.vector([size for pair in pairs for size in pair]), [x.rank, 2])
    if fill.contents is not None and not fill.array():
        return g.op("PAD", [x, amounts], shape)
    return g.op("PADV2", [x, amounts, fill], shape)
