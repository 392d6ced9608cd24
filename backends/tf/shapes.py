"""Operators that make, reshape, join and pad tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, known_shape, lowering, tf
from irconv.core import dtypes
from irconv.core.graph import (
    attribute,
    dims,
    dtype,
    ints,
    operand,
    pad_pairs,
    rank,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import limits


@lowering("Shape", reads=["start", "end"])
def shape(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    start, end = attribute(node, "start"), attribute(node, "end")
    return g.shape(x) if not start and end is None else g.shape(x)[start:end]


def _fixed(y: ir.Value) -> list[int] | None:
    target = [-1 if size is None else size for size in known_shape(y)]
    return target if target.count(-1) <= (0 not in target) else None


@lowering("Reshape")
def reshape(g: Graph, node: ir.Node, x: ir.Value, target: ir.Value, *, allowzero: int) -> Tensor:
    if (fixed := _fixed(node.outputs[0])) is not None:
        return tf.reshape(g[x], tf.constant(fixed, tf.int64))
    sizes: list[Tensor] = known_shape(node.outputs[0])  # stated, so that the file shows them
    for axis in (axis for axis, size in enumerate(sizes) if size is None):
        size = g.sizes(target)[axis]
        if isinstance(size, int):
            size = size or g.shape(x)[axis]
        elif not allowzero and axis < rank(x):
            size = tf.where(tf.equal(size, 0), g.shape(x)[axis], size)
        sizes[axis] = size
    return tf.reshape(g[x], tf.stack([tf.cast(size, tf.int64) for size in sizes]))


@lowering("Flatten")
def flatten(g: Graph, node: ir.Node, x: ir.Value, *, axis: int) -> Tensor:
    if (fixed := _fixed(node.outputs[0])) is not None:
        return tf.reshape(g[x], fixed)
    sizes = g.shape(x)
    return tf.reshape(g[x], [tf.reduce_prod(sizes[:axis]), tf.reduce_prod(sizes[axis:])])


@lowering("Squeeze", unless=[limits.COMPUTED_AXES])
def squeeze(g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> Tensor:
    return tf.squeeze(g[x], dropped) if (dropped := unit_axes(node)) else g[x]


@lowering("Unsqueeze", unless=[limits.COMPUTED_AXES])
def unsqueeze(g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value) -> Tensor:
    y = g[x]
    for axis in unit_axes(node):
        y = tf.expand_dims(y, axis)
    return y


@lowering("Transpose", reads=["perm"])
def transpose(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return tf.transpose(g[x], transpose_perm(node))


@lowering("Concat")
def concat(g: Graph, node: ir.Node, *parts: ir.Value, axis: int) -> Tensor:
    return tf.concat([g[part] for part in parts], axis)


@lowering("Split", unless=[limits.COMPUTED_PARTS], reads=["num_outputs"], outputs=None)
def split(
    g: Graph, node: ir.Node, x: ir.Value, parts: ir.Value | None = None, *, axis: int
) -> Tensor:
    return tf.split(g[x], [dims(part)[axis] for part in node.outputs], axis)


@lowering("Expand", unless=[limits.SMALL_INTEGERS])
def expand(g: Graph, node: ir.Node, x: ir.Value, target: ir.Value) -> Tensor:
    return tf.broadcast_to(g[x], tf.broadcast_dynamic_shape(g.shape(x), g[target]))


@lowering("Tile")
def tile(g: Graph, node: ir.Node, x: ir.Value, repeats: ir.Value) -> Tensor:
    return tf.tile(g[x], g[repeats])


@lowering("ConstantOfShape")
def full(g: Graph, node: ir.Node, target: ir.Value, *, value: np.ndarray | None = None) -> Tensor:
    return tf.fill(g[target], np.float32(0) if value is None else value.reshape(()))


@lowering("Range", unless=[limits.SMALL_INTEGERS, limits.HALVES], reads=["stash_type"])
def arange(g: Graph, node: ir.Node, start: ir.Value, stop: ir.Value, step: ir.Value) -> Tensor:
    """TensorFlow refuses a range that is empty because it runs the wrong way."""
    first, last, stride = (tf.reshape(g[value], []) for value in (start, stop, step))
    if dtypes.is_float(dtype(start)):  # onnxruntime counts the steps in float64
        steps = tf.math.ceil(tf.cast(last - first, tf.float64) / tf.cast(stride, tf.float64))
        count = tf.maximum(tf.cast(steps, tf.int32), 0)
        return first + tf.cast(tf.range(count), dtype(start)) * stride
    last = tf.where(stride > 0, tf.maximum(first, last), tf.minimum(first, last))
    return tf.range(first, last, stride, dtype(start))


@lowering(
    "Pad",
    unless=[
        limits.COMPUTED_AXES,
        limits.NEGATIVE_PADS,
        limits.attribute_outside("mode", "constant", "reflect"),
        limits.LONG_REFLECTION,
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
    value = dtype(x).type(0)
    if fill and mode == "constant" and 0 not in dims(fill):
        value = tf.reshape(g[fill], [])
    if (pairs := pad_pairs(node)) is not None:
        return tf.pad(g[x], pairs, mode, value)
    listed = [axis % rank(x) for axis in ints(operand(node, 3)) or range(rank(x))]
    before, after = (
        tf.scatter_nd([[axis] for axis in listed], half, [rank(x)]) for half in tf.split(g[pads], 2)
    )
    y = tf.pad(g[x], tf.maximum(tf.stack([before, after], 1), 0), mode, value)
    return tf.slice(y, tf.maximum(-before, 0), g.shape(x) + before + after)
