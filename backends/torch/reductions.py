"""Reductions and products."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.calls import call, one_or_all, unless
from irconv.backends.torch.constants import torch_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import provenance
from irconv.core.graph import is_float, kind, reduced_axes, scalar
from irconv.core.ops import limits
from irconv.core.ops.support import Limit

_METHODS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"}
_NOOP = ["noop_with_empty_axes"]


def _narrow(x: ir.Value) -> object:
    """The `dtype` argument that keeps an integer type, which PyTorch would sum as int64."""
    return None if is_float(x) else unless(torch_dtype(x), "torch.int64")


@lowering("ReduceSum", unless=[limits.COMPUTED_AXES], reads=_NOOP)
@lowering("ReduceMean", unless=[limits.COMPUTED_AXES, limits.INTEGERS], reads=_NOOP)
@lowering(
    "ReduceMax",
    "ReduceMin",
    unless=[limits.COMPUTED_AXES, limits.EMPTY, limits.EMPTIED_AXIS],
    reads=_NOOP,
)
def reduce(
    p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> str:
    if not (reduced := reduced_axes(node)):
        return p[x]
    if kind(node) in ("ReduceMax", "ReduceMin") and limits.FIRST_EXTREME.applies(node):
        code, name = p[x], kind(node).removeprefix("Reduce").lower()
        for axis in reversed(reduced):
            code = call(f"{code}.{name}", axis, keepdim=unless(bool(keepdims), False)) + ".values"
        return code
    element = _narrow(x) if kind(node) == "ReduceSum" else None
    method = f"{p[x]}.{_METHODS[kind(node)]}"
    return call(method, one_or_all(reduced), keepdim=unless(bool(keepdims), False), dtype=element)


# A sum of squares is more accurate on a long axis, but its root has no gradient at 0.
_ANY_GRADIENT = Limit("no need of a gradient at 0", lambda node: not provenance.kink(node))


@lowering("ReduceL2", unless=[limits.COMPUTED_AXES, _ANY_GRADIENT], reads=_NOOP)
def norm(
    p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> str:
    if not (reduced := reduced_axes(node)):
        return f"{p[x]}.abs()"
    keeps = unless(bool(keepdims), False)
    return call("torch.linalg.vector_norm", p[x], dim=one_or_all(reduced), keepdim=keeps)


@lowering("ReduceProd", unless=[limits.COMPUTED_AXES], reads=_NOOP)
def product(
    p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> str:
    code = p[x]
    for axis in reversed(reduced_axes(node) or ()):
        code = call(f"{code}.prod", axis, keepdim=unless(bool(keepdims), False), dtype=_narrow(x))
    return code


@lowering("ArgMax", "ArgMin")
def arg_extreme(p: Printer, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> str:
    return call(f"{p[x]}.{kind(node).lower()}", axis, keepdim=unless(bool(keepdims), False))


@lowering("CumSum", unless=[limits.COMPUTED_AXES])
def cumulative_sum(p: Printer, node: ir.Node, x: ir.Value, axis: ir.Value) -> str:
    return call(f"{p[x]}.cumsum", scalar(axis), dtype=_narrow(x))


@lowering("MatMul")
def matmul(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value) -> str:
    return f"{p[a]} @ {p[b]}"


@lowering("Einsum", unless=[limits.INTEGERS])  # it mixes int64 sums with narrower operands
def einsum(p: Printer, node: ir.Node, *operands: ir.Value, equation: str) -> str:
    return call("torch.einsum", ascii(equation), *[p[x] for x in operands])


@lowering("Det", unless=[limits.HALVES])
def determinant(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"torch.linalg.det({p[x]})"
