"""Reductions, softmax and running sums."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends import summing
from irconv.backends.tflite.elementwise import FLOATS_ONLY, NUMBERS
from irconv.backends.tflite.graph import Graph, lowering
from irconv.backends.tflite.program import Tensor, constant
from irconv.backends.tflite.shapes import padded
from irconv.core.graph import dtype, kind, rank, reduced_axes, scalar
from irconv.core.ops import limits

_CODES = {"ReduceSum": "SUM", "ReduceMean": "MEAN", "ReduceProd": "REDUCE_PROD"}
_CODES |= {"ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN"}
_BLOCK = 1024  # terms; a very long axis is summed in such blocks
_NOOP = ["noop_with_empty_axes"]
_USUAL = [limits.COMPUTED_AXES, *NUMBERS]


@lowering("ReduceProd", "ReduceSum", unless=_USUAL, reads=_NOOP)
@lowering("ReduceMean", unless=[limits.COMPUTED_AXES, *FLOATS_ONLY], reads=_NOOP)
@lowering("ReduceMax", "ReduceMin", unless=[*_USUAL, limits.EMPTY, limits.BOOLEANS], reads=_NOOP)
def reduce(
    g: Graph, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> Tensor:
    if not (reduced := reduced_axes(node)):
        return g[x]
    code, y = _CODES[kind(node)], g[x]
    for axis in summing.long_axes(node):
        total = _sum_in_blocks(g, y, axis)
        count = g.cast(g.scalar(g.size(y, axis)), np.float32)
        y = g.DIV(total, count) if code == "MEAN" else total
    for stage in summing.stages(node, is_pairwise=False):
        y = g.reduce(code, y, [stage.axis])
    return g.reduce(code, y, reduced, bool(keepdims))


def _sum_in_blocks(g: Graph, x: Tensor, axis: int) -> Tensor:
    sizes = g.sizes(x)
    size = sizes[axis]
    before, after = g.product(sizes[:axis]), g.product(sizes[axis + 1 :])
    spare = -size % _BLOCK if isinstance(size, int) else g.FLOOR_MOD(g.NEG(size), _BLOCK)
    count = -(-size // _BLOCK) if isinstance(size, int) else g.DIV(g.ADD(size, spare), _BLOCK)
    rows = g.reshape(x, [before, size, after])
    rows = padded(g, rows, [(0, 0), (0, spare), (0, 0)], constant(0, x.dtype))
    blocks = g.reduce("SUM", g.reshape(rows, [before, count, _BLOCK, after]), [2])
    sizes[axis] = 1
    return g.reshape(
        g.reduce("SUM", blocks, [1]), sizes, (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    )


@lowering("ArgMax", "ArgMin", unless=NUMBERS)
def arg_extreme(g: Graph, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> Tensor:
    axis, y, extreme = axis % rank(x), g[x], kind(node).removeprefix("Arg").upper()
    if dtype(x) == np.int64:  # which has no kernel
        is_best = g.EQUAL(y, g.reduce(f"REDUCE_{extreme}", y, [axis]))
        y, extreme = g.cast(is_best, np.int32), "MAX"
    shape, wide = [*y.shape[:axis], *y.shape[axis + 1 :]], np.dtype(np.int64)
    found = g.op(f"ARG_{extreme}", [y, constant(axis)], shape, wide, outputType=wide)
    return g.expand_dims(found, axis) if keepdims else found


@lowering("CumSum", unless=_USUAL)
def cumulative_sum(
    g: Graph, node: ir.Node, x: ir.Value, axis: ir.Value, *, exclusive: int, reverse: int
) -> Tensor:
    inputs = [g[x], constant(scalar(axis) % rank(x))]
    return g.op("CUMSUM", inputs, g[x].shape, exclusive=bool(exclusive), reverse=bool(reverse))


@lowering("Softmax", unless=[*FLOATS_ONLY, limits.MASKED_ROWS])
@lowering("LogSoftmax", unless=FLOATS_ONLY)
def softmax(g: Graph, node: ir.Node, x: ir.Value, *, axis: int) -> Tensor:
    """SOFTMAX takes only the last axis, and delegates lack LOG_SOFTMAX."""
    axis %= rank(x)
    if kind(node) == "Softmax" and axis == rank(x) - 1:
        return g.SOFTMAX(g[x], beta=1.0)
    shifted = g.SUB(g[x], g.reduce("REDUCE_MAX", g[x], [axis]))
    total = g.reduce("SUM", powers := g.EXP(shifted), [axis])
    return g.DIV(powers, total) if kind(node) == "Softmax" else g.SUB(shifted, g.LOG(total))
