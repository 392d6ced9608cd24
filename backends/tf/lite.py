"""Lowerings for TFLite, where its converter or its kernels would change the usual ones' results."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.tf.graph import LITE_TABLE, Graph, Tensor, tf
from irconv.backends.tf.indexing import scattered_rows
from irconv.core.graph import dims, made_by, required, scalar
from irconv.core.ops import limits
from irconv.core.ops.support import Limit, limit

lowering = LITE_TABLE.on


@lowering("Softplus")
def softplus(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """The converter writes log(exp(x) + 1), which is infinite past 88."""
    return tf.nn.relu(g[x]) + tf.math.log(tf.exp(-tf.abs(g[x])) + 1)


@limit("another exponent, or a base with an epsilon")
def _NO_ROOT_OF_ZERO(node: ir.Node) -> bool:
    shift = made_by(required(node), "Add")
    has_epsilon = shift is not None and any((scalar(x) or 0) > 0 for x in shift.inputs)
    return scalar(node.inputs[1]) != -0.5 or has_epsilon


@lowering("Pow", unless=[_NO_ROOT_OF_ZERO])
def reciprocal_root(g: Graph, node: ir.Node, x: ir.Value, exponent: ir.Value) -> Tensor:
    """XNNPACK's kernel gives NaN at 0."""
    return tf.where(tf.equal(g[x], 0), float("inf"), tf.pow(g[x], g[exponent]))


@lowering("ScatterND", unless=[limits.attribute_outside("reduction", "none", "add")])
def scatter_nd(
    g: Graph, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> Tensor:
    """The converter multiplies by a mask, which is wrong for infinities and repeated indices."""
    shape, depth = tf.shape(g[x]), dims(indices)[-1]
    places, rows = scattered_rows(g, x, indices, updates)
    places, segments, count = tf.cast(places, tf.int32), 0, 1
    if reduction == "add":
        return g[x] + tf.scatter_nd(places, rows, shape)
    for axis in range(depth):  # type: ignore[arg-type]
        segments, count = segments * shape[axis] + places[:, axis], count * shape[axis]
    # For each place, the number of the last row that is written to it.
    writers = tf.math.unsorted_segment_max(tf.range(tf.shape(rows)[0]), segments, count)
    is_written = tf.reshape(
        writers >= 0, tf.concat([shape[:depth], tf.ones_like(shape[depth:])], 0)
    )
    spare = tf.zeros(tf.concat([[1], shape[depth:]], 0), rows.dtype)
    new = tf.gather(tf.concat([spare, rows], 0), tf.maximum(writers, -1) + 1)
    return tf.where(is_written, tf.reshape(new, shape), g[x])


@lowering(
    "Exp", unless=[Limit("no softmax", lambda node: not made_by(node.inputs[0], "LogSoftmax"))]
)
def exp_of_log_softmax(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """XNNPACK's kernel gives 0 for the NaN of a fully masked row."""
    return tf.where(tf.math.is_nan(g[x]), g[x], tf.exp(g[x]))
