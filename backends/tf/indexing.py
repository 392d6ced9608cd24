"""Slices, gathers and scatters. TensorFlow takes no negative indices."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, lowering, tf
from irconv.core.graph import constant, dims, ints, is_float, rank, slice_axes, slice_steps
from irconv.core.ops import limits
from irconv.core.shapes.rules import FAR

_SCATTERS = {"none": "update", "add": "add", "max": "max", "min": "min"}


def _wrapped(g: Graph, indices: ir.Value, sizes: Tensor) -> Tensor:
    if (known := constant(indices)) is not None and (known >= 0).all():
        return g[indices]
    return tf.where(g[indices] < 0, g[indices] + tf.cast(sizes, g[indices].dtype), g[indices])


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def slice_(
    g: Graph, node: ir.Node, x: ir.Value, starts: ir.Value, ends: ir.Value, *how: ir.Value
) -> Tensor:
    def bound(value: ir.Value, index: int) -> Tensor:
        if known := ints(value):
            return max(-FAR, min(known[index], FAR))
        return tf.cast(tf.clip_by_value(g[value][index], -FAR, FAR), tf.int32)

    parts = [slice(None)] * rank(x)
    axes, steps = slice_axes(node) or (), slice_steps(node) or ()
    for i, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        start = bound(starts, i)
        if step < 0:  # ONNX clamps a start before the first element to it
            start = tf.maximum(start, -tf.shape(g[x])[axis])
        parts[axis] = slice(start, bound(ends, i), step)
    return g[x][tuple(parts)]


@lowering("Gather")
def gather(g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> Tensor:
    size = dims(x)[axis]
    wrapped = _wrapped(g, indices, size if isinstance(size, int) else g.shape(x)[axis])
    return tf.gather(g[x], wrapped, axis=axis)


@lowering("GatherElements")
def gather_elements(
    g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int
) -> Tensor:
    shape, places = g.shape(indices), []
    for i in range(rank(x)):
        if i == axis % rank(x):
            places.append(tf.cast(_wrapped(g, indices, g.shape(x)[i]), tf.int64))
        else:
            along = tf.reshape(tf.range(shape[i]), [-1, *[1] * (rank(x) - i - 1)])
            places.append(tf.broadcast_to(along, shape))
    return tf.gather_nd(g[x], tf.stack(places, -1))


@lowering("GatherND", unless=[limits.FREE_DEPTH])
def gather_nd(g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value) -> Tensor:
    return tf.gather_nd(g[x], _wrapped(g, indices, g.shape(x)[: dims(indices)[-1]]))


def _scattered_rows(
    g: Graph, x: ir.Value, indices: ir.Value, updates: ir.Value
) -> tuple[Tensor, Tensor]:
    """A ScatterND's indices and updates, with their leading axes merged into one."""
    shape, depth = g.shape(x), dims(indices)[-1]
    places = tf.reshape(_wrapped(g, indices, shape[:depth]), [-1, depth])
    count = tf.shape(places, tf.int64)[:1]
    return places, tf.reshape(g[updates], tf.concat([count, shape[depth:]], 0))


@lowering(
    "ScatterND",
    unless=[limits.MEAN_REDUCTION, limits.FREE_DEPTH, limits.SMALL_INTEGERS, limits.BOOLEANS],
)
def scatter_nd(
    g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> Tensor:
    shape, depth = g.shape(x), dims(indices)[-1]
    places, rows = _scattered_rows(g, x, indices, updates)
    if reduction != "mul":
        return getattr(tf, f"tensor_scatter_nd_{_SCATTERS[reduction]}")(g[x], places, rows)
    strides = tf.math.cumprod(shape[:depth], exclusive=True, reverse=True)
    segments, count = tf.reduce_sum(places * strides, 1), tf.reduce_prod(shape[:depth])
    return g[x] * tf.reshape(tf.math.unsorted_segment_prod(rows, segments, count), shape)


@lowering("NonZero", unless=[limits.SCALAR])
def nonzero(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return tf.transpose(tf.where(tf.cast(g[x], tf.bool)))


@lowering("TopK", unless=[limits.SMALL_INTEGERS], reads=["sorted"], outputs=2)
def top_k(
    g: Graph, node: ir.Node, x: ir.Value, k: ir.Value, *, axis: int, largest: int
) -> list[Tensor]:
    swap = list(range(rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]

    def swapped(tensor: Tensor) -> Tensor:
        return tensor if swap == sorted(swap) else tf.transpose(tensor, swap)

    def ranked(tensor: Tensor) -> Tensor:
        """Reverse the order if needed. Integers use `-1 - x`, as the lowest has no negative."""
        return tensor if largest else -tensor if is_float(x) else -1 - tensor

    values, indices = tf.math.top_k(swapped(ranked(g[x])), tf.cast(g.sizes(k)[0], tf.int32))
    return [swapped(ranked(values)), swapped(tf.cast(indices, tf.int64))]
