"""Exact integer operators that LiteRT lacks, or has only for 32 bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.graph import Graph, lowering
from irconv.backends.tflite.program import Tensor, constant
from irconv.core.graph import kind
from irconv.core.ops import limits

_ESTIMATES = 4  # each finds over 20 bits of a quotient


def remainder(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`."""
    rest = g.FLOOR_MOD(a, b)
    is_crossed = g.LOGICAL_AND(g.NOT_EQUAL(g.LESS(a, 0), g.LESS(b, 0)), g.NOT_EQUAL(rest, 0))
    return g.SELECT_V2(is_crossed, g.SUB(rest, b), rest)


def quotient(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    """Divide towards zero. For int64, estimate in floats, and divide what is left again."""
    if a.dtype != np.int64:
        return g.DIV(a, b)
    left, divisor, total = g.SUB(a, remainder(g, a, b)), g.cast(b, np.float32), None
    for _ in range(_ESTIMATES):
        part = g.cast(g.ROUND(g.DIV(g.cast(left, np.float32), divisor)), np.int64)
        left, total = g.SUB(left, g.MUL(part, b)), g.ADD(total, part) if total else part
    assert total is not None
    return total


def power(g: Graph, x: Tensor, exponent: Tensor) -> Tensor:
    """Square and multiply. Past an exponent of 63, only 0, 1 and -1 have a power that fits."""
    exponent = g.MINIMUM(exponent, g.ADD(g.FLOOR_MOD(exponent, 2), 62))
    y = constant(1, x.dtype)
    for bit in range(6):
        is_set = g.GREATER_EQUAL(g.FLOOR_MOD(exponent, 2 << bit), 1 << bit)
        y, x = g.SELECT_V2(is_set, g.MUL(y, x), y), g.MUL(x, x)
    return y


@lowering("BitwiseNot", unless=[limits.SMALL_INTEGERS])
def invert(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.SUB(-1, g[x])


@lowering("BitwiseAnd", "BitwiseOr", "BitwiseXor", unless=[limits.SMALL_INTEGERS])
def bitwise(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value) -> Tensor:
    """LiteRT has only XOR, for 32 bits. A sum of two is their XOR plus twice their AND."""
    is_wide = g[a].dtype == np.int64
    x, y = (g.op("BITCAST", [z], [*z.shape, 2], np.int32) if is_wide else z for z in (g[a], g[b]))
    result = g.BITWISE_XOR(x, y)
    if kind(node) != "BitwiseXor":
        p, q = g.RIGHT_SHIFT(x, 1), g.RIGHT_SHIFT(y, 1)  # so that the sum fits
        lowest = g.MUL(g.FLOOR_MOD(x, 2), g.FLOOR_MOD(y, 2))
        both = g.ADD(g.SUB(g.ADD(p, q), g.BITWISE_XOR(p, q)), lowest)
        result = both if kind(node) == "BitwiseAnd" else g.BITWISE_XOR(result, both)
    return g.op("BITCAST", [result], result.shape[:-1], np.int64) if is_wide else result


@lowering("BitShift", unless=[limits.SMALL_INTEGERS])
def shift(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value, *, direction: str) -> Tensor:
    """A shift by a negative amount, or by the width or more, moves every bit out."""
    x, bits = g[a], 8 * g[a].dtype.itemsize
    amount = g.SELECT_V2(g.LESS(g[b], 0), bits, g.MINIMUM(g[b], bits))
    powers = np.array([*(1 << n for n in range(bits)), 0], np.uint64).astype(x.dtype)
    if direction == "LEFT":
        return g.MUL(x, g.gather(constant(powers, x.dtype), amount))
    divisor = g.gather(constant(powers, x.dtype), g.MINIMUM(amount, bits - 2))
    shifted = quotient(g, g.SUB(x, g.FLOOR_MOD(x, divisor)), divisor)
    return g.SELECT_V2(g.LESS(amount, bits - 1), shifted, g.NEG(g.cast(g.LESS(x, 0), x.dtype)))
