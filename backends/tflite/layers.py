"""Products, BatchNorm and the source's own quantisers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.elementwise import FLOATS_ONLY
from irconv.backends.tflite.graph import Graph, broadcast, lowering
from irconv.backends.tflite.program import FLOAT, ROUND_TO_GRID, Grid, Tensor, constant
from irconv.core.graph import (
    array,
    dims,
    dtype,
    is_constant,
    kind,
    operand,
    rank,
    required,
    scalar,
)
from irconv.core.ops import limits
from irconv.core.ops.operators import LINEAR
from irconv.core.ops.support import Limit

_MOST_BATCHED_AXES = 5  # of BATCH_MATMUL's kernel


@lowering(LINEAR, unless=[limits.COMPUTED_WEIGHTS, *FLOATS_ONLY, limits.EMPTY])
def linear(
    g: Graph, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> Tensor:
    inputs = [g[x], g[weight], bias_or_zeros(g, bias, dims(weight)[0])]
    return g.op("FULLY_CONNECTED", inputs, dims(node.outputs[0]), keepNumDims=rank(x) != 2)


def bias_or_zeros(g: Graph, bias: ir.Value | None, count: object) -> Tensor:
    """Several kernels need a bias."""
    assert isinstance(count, int)
    return g[bias] if bias else constant(np.zeros(count), FLOAT)


@lowering("MatMul", unless=FLOATS_ONLY)
def matmul(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value) -> Tensor:
    left = g[a] if rank(a) > 1 else g.expand_dims(g[a], 0)
    right = g[b] if rank(b) > 1 else g.expand_dims(g[b], 1)
    shape = [*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]]
    if len(shape) <= _MOST_BATCHED_AXES:
        y = g.op("BATCH_MATMUL", [left, right], shape)
    else:
        y = _in_one_batch(g, left, right)
    added = [len(shape) + axis for axis, x in ((-2, a), (-1, b)) if rank(x) == 1]
    return g.squeeze(y, *added)


def _in_one_batch(g: Graph, left: Tensor, right: Tensor) -> Tensor:
    """Broadcast the leading axes against each other, and merge them."""
    blanks = [g.full([*g.sizes(x)[:-2], 1, 1], constant(0, FLOAT)) for x in (left, right)]
    blank = g.ADD(*blanks)
    batch = g.sizes(blank)[:-2]
    a, b = (g.reshape(g.ADD(x, blank), [g.product(batch), *g.sizes(x)[-2:]]) for x in (left, right))
    y = g.op("BATCH_MATMUL", [a, b], [*a.shape[:2], b.shape[2]])
    return g.reshape(y, [*batch, *g.sizes(y)[1:]])


@lowering(
    "BatchNormalization",
    unless=[limits.COMPUTED_WEIGHTS, limits.MIXED_DTYPES, *FLOATS_ONLY],
    reads=["momentum"],
)
def batch_norm(
    g: Graph, node: ir.Node, x: ir.Value, *statistics: ir.Value, epsilon: float
) -> Tensor:
    gain, shift, mean, variance = (array(value).astype(np.float64) for value in statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + epsilon)
        return g.ADD(g.MUL(g[x], constant(scale, FLOAT)), constant(shift - mean * scale, FLOAT))


def grid_of(node: ir.Node) -> Grid | None:
    """The grid of a QuantizeLinear or DequantizeLinear, if TFLite has tensors of that kind."""
    sides = required(node), node.outputs[0]
    real, levels = sides if kind(node) == "QuantizeLinear" else sides[::-1]
    scale = scalar(operand(node, 1))
    zero = 0 if operand(node, 2) is None else scalar(node.inputs[2])
    if dtype(real) != FLOAT or dtype(levels).name not in ("int8", "uint8") or is_constant(sides[0]):
        return None
    is_valid = scale is not None and zero is not None and 0 < scale < np.inf
    return Grid(dtype(levels), (scale,), zero) if is_valid else None


_OTHER_GRID = Limit("other than one constant scale for 8 bits", lambda node: not grid_of(node))
_IDLE = ["axis", "output_dtype", "saturate"]


@lowering("QuantizeLinear", unless=[_OTHER_GRID], reads=_IDLE)
def quantize(g: Graph, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> Tensor:
    """The integers are computed only if something other than a DequantizeLinear reads them."""
    grid = grid_of(node)
    assert grid is not None
    real = g.rounded[node.outputs[0]] = g.op(ROUND_TO_GRID, [g[x]], g[x].shape, grid=grid), grid
    return g.cast(g.ADD(g.ROUND(g.DIV(real[0], grid.scales[0])), grid.zero), grid.dtype)


@lowering("DequantizeLinear", unless=[_OTHER_GRID], reads=_IDLE)
def dequantize(g: Graph, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> Tensor:
    grid = grid_of(node)
    assert grid is not None
    if x in g.rounded and g.rounded[x][1] == grid:
        return g.rounded[x][0]
    real = g.MUL(g.SUB(g.cast(g[x], FLOAT), grid.zero), grid.scales[0])
    return g.op(ROUND_TO_GRID, [real], real.shape, grid=grid)
