"""Reductions and products."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.literals import call, one_or_all, unless
from irconv.core import limits
from irconv.core.graph import is_float, kind, rank, reduced_axes, scalar

_NOOP = ["noop_with_empty_axes"]
_USUAL = [limits.COMPUTED_AXES, limits.SMALL_INTEGERS]
_POOLS = {"ReduceMean": "Average", "ReduceMax": "Max"}


@lowering("ReduceSum", "ReduceProd", unless=_USUAL, reads=_NOOP)
@lowering("ReduceMean", unless=[limits.COMPUTED_AXES, limits.INTEGERS, limits.HALVES], reads=_NOOP)
@lowering("ReduceMax", "ReduceMin", unless=[*_USUAL, limits.EMPTY, limits.EMPTIED], reads=_NOOP)
def reduce(
    p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> str:
    if not (reduced := reduced_axes(node)):
        return p[x]
    keeps, spatial = unless(bool(keepdims), False), list(range(1, rank(x) - 1))
    if kind(node) in _POOLS and reduced == spatial and rank(x) <= 5 and is_float(x):
        return p.layer(x, f"Global{_POOLS[kind(node)]}Pooling{len(spatial)}D", keepdims=keeps)
    name = kind(node).removeprefix("Reduce").lower()
    return call(f"ops.{name}", p[x], axis=one_or_all(reduced), keepdims=keeps)


@lowering("ArgMax", "ArgMin", unless=[limits.SMALL_INTEGERS])
def arg_extreme(p: Printer, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> str:
    found = call(
        f"ops.{kind(node).lower()}",
        p[x],
        axis=axis % rank(x),
        keepdims=unless(bool(keepdims), False),
    )
    return f"ops.cast({found}, 'int64')"


@lowering("CumSum", unless=[limits.COMPUTED_AXES])
def cumulative_sum(p: Printer, node: ir.Node, x: ir.Value, axis: ir.Value) -> str:
    return call("ops.cumsum", p[x], axis=scalar(axis))


@lowering("MatMul")
def matmul(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value) -> str:
    return f"{p[a]} @ {p[b]}"


@lowering("Einsum", unless=[limits.SMALL_INTEGERS])
def einsum(p: Printer, node: ir.Node, *operands: ir.Value, equation: str) -> str:
    return call("ops.einsum", ascii(equation.replace(" ", "")), *[p[x] for x in operands])


@lowering("Det", unless=[limits.HALVES])
def determinant(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"ops.det({p[x]})"
