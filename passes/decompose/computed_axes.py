"""Rewrites operators whose axes are known only at run time, so that only sizes are computed."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import END, Builder
from irconv.core.graph import (
    attribute,
    dtype,
    kind,
    operand,
    rank,
    required,
    slice_axes,
    slice_steps,
    static_shape,
)
from irconv.core.ops import families, limits
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import remedy


@remedy(limits.COMPUTED_AXES)
def without_computed_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    if kind(node) in families.REDUCTIONS:
        return _reduce(b, node)
    rules = {"Pad": _pad, "Slice": _slice, "Squeeze": _squeeze, "Unsqueeze": _unsqueeze}
    return rules.get(kind(node), _accumulate)(b, node)


def neutral(node: ir.Node) -> object:
    """The result of a ReduceMax or a ReduceMin of no elements."""
    element, wants_least = dtype(required(node)), kind(node) == "ReduceMax"
    if dtypes.is_bool(element):
        return not wants_least
    if dtypes.is_integer(element):
        return dtypes.iinfo(element).min if wants_least else dtypes.iinfo(element).max
    return -np.inf if wants_least else np.inf


def around(b: Builder, shape: ir.Value, axis: ir.Value, count: int) -> ir.Value:
    """Reduce a shape of rank `count` to three sizes: before `axis`, at it, and after it."""
    order = common.arange(b, count)
    sides = (b.op(compare, order, axis) for compare in ("Less", "Equal", "Greater"))
    return b.vector(*(b.ReduceProd(b.Where(side, shape, 1), [0]) for side in sides))


def _listed(b: Builder, chosen: ir.Value, count: int) -> ir.Value:
    """For each of `count` axes, whether it is among the chosen."""
    column = b.Reshape(common.wrapped(b, chosen, count), [-1, 1])
    hits = b.cast(b.Equal(column, common.arange(b, count)), np.int64)
    return b.Greater(b.ReduceSum(hits, [0], keepdims=0), 0)


def _remaining_shape(b: Builder, node: ir.Node, dropped: ir.Value) -> ir.Value:
    kept = b.Reshape(b.NonZero(b.Not(dropped)), [rank(node.outputs[0])], allowzero=1)
    return b.Gather(b.Shape(node.inputs[0]), kept)


def _reduce(b: Builder, node: ir.Node) -> ir.Value:
    """Split each axis into a kept and a reduced factor, one of which is 1."""
    x, chosen = required(node), required(node, 1)
    count, shape = rank(x), b.Shape(x)
    if count == 0:
        return b.like(node, x)
    mask = _listed(b, chosen, count)
    if static_shape(chosen) is None and not attribute(node, "noop_with_empty_axes"):
        mask = b.Or(mask, b.Equal(b.size(chosen, 0), 0))
    kept, reduced = b.Where(mask, 1, shape), b.Where(mask, shape, 1)
    factors = common.reshape(b, x, b.Reshape(common.stack(b, [kept, reduced], 1), [2 * count]))
    parted = b.transpose(factors, [*range(0, 2 * count, 2), *range(1, 2 * count, 2)])
    rows = common.reshape(b, parted, b.ReduceProd(kept, [0]), b.ReduceProd(reduced, [0]))
    if kind(node) in ("ReduceMax", "ReduceMin"):  # the rows may be empty
        filler = common.full(b, b.vector(b.size(rows, 0), 1), neutral(node), x)
        rows = b.Concat(rows, filler, axis=1)
    target = kept if attribute(node, "keepdims", 1) else _remaining_shape(b, node, mask)
    return common.reshape(b, b.like(node, rows, [1], keepdims=0), target)


def _squeeze(b: Builder, node: ir.Node) -> ir.Value:
    x = required(node)
    return common.reshape(b, x, _remaining_shape(b, node, _listed(b, required(node, 1), rank(x))))


def _unsqueeze(b: Builder, node: ir.Node) -> ir.Value:
    x, added = required(node), _listed(b, required(node, 1), rank(node.outputs[0]))
    source = b.Where(added, 0, b.CumSum(b.cast(b.Not(added), np.int64), 0))
    return common.reshape(b, x, b.Gather(b.vector(1, b.Shape(x)), source))


def _accumulate(b: Builder, node: ir.Node) -> ir.Value:
    x = required(node)
    axis = common.wrapped(b, common.as_size(b, required(node, 1)), rank(x))
    middle = common.reshape(b, x, around(b, b.Shape(x), axis, rank(x)))
    return common.reshape(b, b.like(node, middle, 1), b.Shape(x))


def _per_axis(b: Builder, node: ir.Node, given: ir.Value, default: int) -> ir.Value:
    """Spread the numbers that a Slice or a Pad lists for some axes over all axes."""
    count, chosen = rank(required(node)), operand(node, 3) or common.arange(b, b.size(given, 0))
    where = b.Unsqueeze(common.wrapped(b, b.cast(chosen, np.int64), count), [1])
    return b.ScatterND([default] * count, where, b.cast(given, np.int64))


def _pad(b: Builder, node: ir.Node) -> ir.Value:
    pads, half = required(node, 1), b.size(required(node, 3), 0)
    sides = b.slice(pads, 0, 0, half), b.slice(pads, 0, half)
    amounts = b.vector(*(_per_axis(b, node, side, 0) for side in sides))
    return b.like(node, node.inputs[0], amounts, operand(node, 2))


def _slice(b: Builder, node: ir.Node) -> ir.Value:
    x = required(node)
    starts = _per_axis(b, node, required(node, 1), 0)
    ends = _per_axis(b, node, required(node, 2), END)
    if operand(node, 4) is None or set(slice_steps(node) or [0]) == {1}:
        return b.Slice(x, starts, ends, list(range(rank(x))))
    steps = _per_axis(b, node, required(node, 4), 1)
    firsts, steps, counts = _strided_ranges(b, b.Shape(x), starts, ends, steps)
    for axis in slice_axes(node) or range(rank(x)):
        first, step, count = (common.element(b, v, axis) for v in (firsts, steps, counts))
        x = b.Gather(x, b.Add(first, b.Mul(common.arange(b, count), step)), axis=axis)
    return x


def _strided_ranges(
    b: Builder, shape: ir.Value, starts: ir.Value, ends: ir.Value, steps: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The first index, the step and the number of indices on each axis, clamped as Slice does."""
    longest = b.Add(shape, 1)
    steps = b.Max(b.Min(steps, longest), b.Neg(longest))  # so that nothing below overflows
    lowest = b.Where(b.Less(steps, 0), -1, 0)
    highest = b.Add(shape, lowest)
    starts = b.Min(b.Max(common.wrapped(b, starts, shape), 0), highest)
    ends = b.Min(b.Max(common.wrapped(b, ends, shape), lowest), highest)
    spans = b.Max(b.Mul(b.Sub(ends, starts), b.Sign(steps)), 0)
    return starts, steps, b.Div(b.Add(spans, b.Sub(b.Abs(steps), 1)), b.Abs(steps))
