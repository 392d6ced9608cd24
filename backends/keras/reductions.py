"""Reductions and products."""

from __future__ import annotations

import string

import onnx_ir as ir

from irconv.backends import summing
from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.calls import call, one_or_all, unless
from irconv.core.graph import is_float, kind, made_by, rank, reduced_axes, required, scalar
from irconv.core.ops import families, limits
from irconv.core.ops.operators import LINEAR, plain_kind

_NOOP = ["noop_with_empty_axes"]
_USUAL = [limits.COMPUTED_AXES, limits.SMALL_INTEGERS]
_POOLS = {"ReduceMean": "Average", "ReduceMax": "Max"}
_SUMS = {LINEAR, "Add", "Conv", "ConvTranspose", "MatMul", "Resize"}
_PROBABILITIES = {"LogSoftmax", "Sigmoid", "Softmax"}


@lowering("ReduceSum", "ReduceProd", unless=_USUAL, reads=_NOOP)
@lowering("ReduceMean", unless=[limits.COMPUTED_AXES, limits.INTEGERS, limits.HALVES], reads=_NOOP)
@lowering(
    "ReduceMax",
    "ReduceMin",
    unless=[*_USUAL, limits.EMPTY, limits.EMPTIED, limits.FIRST_EXTREME],
    reads=_NOOP,
)
def reduce(
    p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> str:
    if not (reduced := reduced_axes(node)):
        return p[x]
    keeps, spatial = unless(bool(keepdims), False), list(range(1, rank(x) - 1))
    function, code = f"ops.{kind(node).removeprefix('Reduce').lower()}", p[x]
    if x.dtype == ir.DataType.BOOL:
        function = {"ops.max": "ops.any", "ops.min": "ops.all"}[function]
    for stage in summing.stages(node):
        if stage.moves_last:
            code = call(function, f"ops.swapaxes({code}, {stage.axis}, -1)", axis=-1, keepdims=True)
            code = p.let(f"ops.swapaxes({code}, {stage.axis}, -1)")
        else:
            code = p.let(call(function, code, axis=stage.axis, keepdims=True))
    if kind(node) in _POOLS and reduced == spatial and rank(x) <= 5 and is_float(x):
        pool = p.stock(x, f"Global{_POOLS[kind(node)]}Pooling{len(spatial)}D", keepdims=keeps)
        return f"{pool}({code})"
    return call(function, code, axis=one_or_all(reduced), keepdims=keeps)


def _may_hold_negative_zero(x: ir.Value) -> bool:
    """Whether `x` may contain -0.0. A masked product does; sums and probabilities rarely do."""
    while step := made_by(x, "Gather", "Slice", "Transpose", *families.RESHAPES):
        x = required(step)
    maker = x.producer()
    return is_float(x) and (maker is None or plain_kind(maker) not in _SUMS | _PROBABILITIES)


@lowering("ArgMax", "ArgMin", unless=[limits.SMALL_INTEGERS])
def arg_extreme(p: Printer, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> str:
    # Keras orders -0.0 before 0.0, where ONNX takes the first of the two.
    keys = f"ops.where(ops.equal({p[x]}, 0), 0, {p[x]})" if _may_hold_negative_zero(x) else p[x]
    keeps = unless(bool(keepdims), False)
    found = call(f"ops.{kind(node).lower()}", keys, axis=axis % rank(x), keepdims=keeps)
    return f"ops.cast({found}, 'int64')"


@lowering("CumSum", unless=[limits.COMPUTED_AXES])
def cumulative_sum(p: Printer, node: ir.Node, x: ir.Value, axis: ir.Value) -> str:
    return call("ops.cumsum", p[x], axis=scalar(axis))


@lowering("MatMul", unless=[limits.INTEGERS])  # Keras multiplies them as floats
def matmul(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value) -> str:
    return f"{p[a]} @ {p[b]}"


@lowering("Einsum", unless=[limits.INTEGERS])
def einsum(p: Printer, node: ir.Node, *operands: ir.Value, equation: str) -> str:
    """Keras infers the shape only for small letters. Their order decides an implicit output."""
    letters = sorted(set(filter(str.isalpha, equation)))
    if not (equation.islower() or equation.isupper()):
        renamed = dict(zip(letters, string.ascii_lowercase, strict=False))
        equation = "".join(renamed.get(letter, letter) for letter in equation)
    equation = equation.lower() if equation.isupper() else equation
    return call("ops.einsum", ascii(equation.replace(" ", "")), *[p[x] for x in operands])


@lowering("Det", unless=[limits.HALVES])
def determinant(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"ops.det({p[x]})"
