"""Reductions, cumulative sums and products, and ArgMax and its relatives."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from irconv.core import kinks, provenance
from irconv.core.builder import Builder
from irconv.core.graph import (
    array,
    attribute,
    attributes,
    dims,
    dtype,
    is_constant,
    is_float,
    kind,
    rank,
    reduced_axes,
    required,
)
from irconv.core.ops import limits
from irconv.core.rewriting import Results
from irconv.core.shapes.symbols import may_be_empty
from irconv.passes.decompose import common, computed_axes
from irconv.passes.decompose.registry import decomposition, remedy

Combine = Callable[[Builder, ir.Value, ir.Value], ir.Value]

# What happens to each element before the sum, and to the sum.
_AROUND_SUM = {
    "ReduceL1": ("Abs", None),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceLogSum": (None, "Log"),
    "ReduceSumSquare": ("Square", None),
}


def _as_floats(b: Builder, x: ir.Value) -> ir.Value:
    return common.upcast_half(b, x) if is_float(x) else b.cast(x, np.float64)


@decomposition(*_AROUND_SUM, reads=["keepdims", "noop_with_empty_axes"])
def summed(b: Builder, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> ir.Value:
    before, after = _AROUND_SUM[kind(node)]
    terms = _as_floats(b, x) if after else common.upcast_half(b, x)
    if before:
        terms = b.Abs(terms) if before == "Abs" else b.Mul(terms, terms)
    if reduced_axes(node) != []:
        terms = b.ReduceSum(terms, axes, **attributes(node))
    if provenance.kink(node) is kinks.Kink.FLAT:
        terms = b.stop_gradient_at(terms, 0)
    return b.cast(b.op(after, terms) if after else terms, x)


@decomposition("ReduceLogSumExp", reads=["noop_with_empty_axes"])
def log_sum_exp(
    b: Builder, node: ir.Node, x: ir.Value, axes: ir.Value | None = None, *, keepdims: int
) -> Results | None:
    if (chosen := reduced_axes(node)) is None:
        return computed_axes.without_computed_axes(b, node)
    if not chosen:
        return x
    wide = _as_floats(b, x)
    # An empty axis has no peak, so one that may be empty gets an element that adds nothing.
    spare = [(0, int(axis in chosen and _may_be_zero(x, axis))) for axis in range(rank(x))]
    wide = b.pad(wide, spare, -np.inf)
    peak = b.ReduceMax(wide, chosen)
    peak = b.Where(b.IsInf(peak), 0, peak)
    total = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(wide, peak)), chosen)), peak)
    return b.cast(total if keepdims else b.Squeeze(total, chosen), x)


def _may_be_zero(x: ir.Value, axis: int) -> bool:
    return dims(x)[axis] == 0 or may_be_empty(dims(x)[axis])


@remedy(limits.EMPTY)
def empty_extreme(b: Builder, node: ir.Node) -> ir.Value:
    """The maximum of no elements is the dtype's lowest value, and the minimum its highest."""
    x, reduced, keeps = required(node), reduced_axes(node) or [], attribute(node, "keepdims", 1)
    kept = [axis for axis in range(rank(x)) if keeps or axis not in reduced]
    shape = b.vector(*(1 if axis in reduced else b.size(x, axis) for axis in kept))
    return b.ConstantOfShape(shape, value=np.array([computed_axes.neutral(node)], dtype(x)))


@decomposition("ReduceMax", "ReduceMin", reads=["keepdims", "noop_with_empty_axes"])
def extreme(b: Builder, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> Results | None:
    is_empty = any(dims(x)[axis] == 0 for axis in reduced_axes(node) or ())
    return empty_extreme(b, node) if is_empty else None


@remedy(limits.EMPTIED, limits.EMPTIED_AXIS)
def pad_empty_axes(b: Builder, node: ir.Node) -> ir.Value:
    """Pad an axis that may be empty with one neutral element."""
    x, chosen = required(node), reduced_axes(node) or []
    unsure = limits.emptied_axes(x)
    pairs = [(0, int(axis in unsure)) for axis in range(rank(x))]
    y = b.like(node, b.pad(x, pairs, computed_axes.neutral(node)), *node.inputs[1:])
    kept = [axis for axis in range(rank(x)) if rank(y) == rank(x) or axis not in chosen]
    for axis in set(unsure).difference(chosen):
        y = b.slice(y, kept.index(axis), 0, -1)
    return y


@decomposition("ArgMax", "ArgMin", reads=["keepdims"])
def last_extreme(
    b: Builder, node: ir.Node, x: ir.Value, *, axis: int, select_last_index: int
) -> ir.Value | None:
    if not select_last_index:
        return None
    from_end = b.like(node, common.flip(b, x, axis), select_last_index=None)
    return b.Sub(common.as_scalar(b, b.Sub(b.size(x, axis), 1)), from_end)


@decomposition("Hardmax")
def hardmax(b: Builder, node: ir.Node, x: ir.Value, *, axis: int) -> ir.Value:
    return b.cast(b.Equal(common.positions(b, x, axis), b.ArgMax(x, axis=axis)), x)


@decomposition("CumSum", "CumProd")
def running_total(
    b: Builder, node: ir.Node, x: ir.Value, chosen: ir.Value, *, exclusive: int, reverse: int
) -> Results | None:
    if not is_constant(chosen):
        return computed_axes.without_computed_axes(b, node)
    axis, is_sum = int(array(chosen).item()) % rank(x), kind(node) == "CumSum"
    if is_sum and not (exclusive or reverse):
        return None
    x = common.flip(b, x, axis) if reverse else x
    if exclusive:
        pairs = [(1, 0), *[(0, 0)] * (rank(x) - axis - 1)]
        x = b.slice(b.pad(x, pairs, 0 if is_sum else 1), axis, 0, -1)
    x = b.CumSum(x, axis) if is_sum else _prefixes(b, x, axis, lambda b, p, q: b.Mul(p, q))
    return common.flip(b, x, axis) if reverse else x


@decomposition("LogCumSumExp")
def log_cum_sum_exp(b: Builder, node: ir.Node, x: ir.Value, *, axis: int) -> ir.Value:
    return b.cast(_prefixes(b, common.upcast_half(b, x), axis, _log_add_exp), x)


def _log_add_exp(b: Builder, p: ir.Value, q: ir.Value) -> ir.Value:
    gap = b.Where(b.Equal(p, q), 0, b.Abs(b.Sub(p, q)))  # two infinities have no difference
    return b.Add(b.Max(p, q), b.Softplus(b.Neg(gap)))


def _prefixes(b: Builder, x: ir.Value, axis: int, combine: Combine) -> ir.Value:
    """A parallel prefix scan: combine each element with all before it, in log2(size) steps."""
    order, size = common.arange(b, b.size(x, axis)), dims(x)[axis]

    def reach_back(b: Builder, now: ir.Value, reach: ir.Value) -> ir.Value:
        earlier = b.Gather(now, b.Max(b.Sub(order, reach), 0), axis=axis)
        in_reach = common.along(b, b.GreaterOrEqual(order, reach), axis, rank(x))
        return b.Where(in_reach, combine(b, earlier, now), now)

    if isinstance(size, int):
        for power in range(max(size - 1, 0).bit_length()):
            x = reach_back(b, x, b.constant(2**power))
        return x
    reaches = b.constant([2**power for power in range(40)])
    trips = b.ReduceSum(b.cast(b.Less(reaches, b.size(x, axis)), np.int64), [0])

    def step(b: Builder, index: ir.Value, now: ir.Value) -> list[ir.Value]:
        return [reach_back(b, now, b.Gather(reaches, index))]

    return common.loop(b, trips, [x], step)[0]
