"""Reductions and products."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends import summing
from irconv.backends.tf.graph import Graph, Tensor, lowering, tf
from irconv.core.axes import moving
from irconv.core.graph import kind, rank, reduced_axes, scalar
from irconv.core.ops import limits

_NOOP = ["noop_with_empty_axes"]
_USUAL = [limits.COMPUTED_AXES, limits.SMALL_INTEGERS]


@lowering("ReduceProd", "ReduceSum", unless=[*_USUAL, limits.HALVES], reads=_NOOP)
@lowering("ReduceMean", unless=[limits.COMPUTED_AXES, limits.INTEGERS, limits.HALVES], reads=_NOOP)
@lowering("ReduceMax", "ReduceMin", unless=[*_USUAL, limits.EMPTY, limits.BOOLEANS], reads=_NOOP)
def reduce(
    g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> Tensor:
    if not (reduced := reduced_axes(node)):
        return g[x]
    function, y = getattr(tf, f"reduce_{kind(node).removeprefix('Reduce').lower()}"), g[x]
    for stage in summing.stages(node):
        if stage.moves_last:
            last = tf.transpose(y, moving(rank(x), stage.axis, -1))
            y = tf.expand_dims(function(last, -1), stage.axis)
        else:
            y = function(y, stage.axis, True)
    return function(y, reduced, bool(keepdims))


@lowering("ArgMax", "ArgMin")
def arg_extreme(g: Graph, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> Tensor:
    found = getattr(tf, kind(node).lower())(g[x], axis)
    return tf.expand_dims(found, axis) if keepdims else found


@lowering("CumSum", unless=[limits.COMPUTED_AXES])
def cumulative_sum(g: Graph, node: ir.Node, x: ir.Value, axis: ir.Value) -> Tensor:
    return tf.cumsum(g[x], scalar(axis))


@lowering("MatMul", unless=[limits.HALVES])
def matmul(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value) -> Tensor:
    left = g[a] if rank(a) > 1 else tf.expand_dims(g[a], 0)
    right = g[b] if rank(b) > 1 else tf.expand_dims(g[b], 1)
    added = [axis for axis, x in ((-2, a), (-1, b)) if rank(x) == 1]
    return tf.squeeze(left @ right, added) if added else left @ right


@lowering("Einsum", unless=[limits.SMALL_INTEGERS, limits.HALVES])
def einsum(g: Graph, node: ir.Node, *operands: ir.Value, equation: str) -> Tensor:
    return tf.einsum(equation.replace(" ", ""), *(g[x] for x in operands))


@lowering("Det", unless=[limits.HALVES])
def determinant(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return tf.linalg.det(g[x])
