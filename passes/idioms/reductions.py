"""Recognise the means and the Softmax that JAX spells out.

y = ReduceSum(x: [N, 8], 1) * 0.125                 ->  y = ReduceMean(x, 1)
y = Unsqueeze(f(ReduceMean<keepdims = 0>(x, 1)), 1) ->  y = f(ReduceMean(x, 1))
e = Exp(x - ReduceMax(x)); y = e / ReduceSum(e)     ->  y = Softmax(x)
v = ReduceMean((x - StopGradient(ReduceMean(x)))^2) ->  v = ReduceMean((x - ReduceMean(x))^2)
"""

from __future__ import annotations

import math

import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    attribute,
    dims,
    is_constant,
    is_float,
    is_ranked,
    kind,
    made_by,
    made_only_for,
    present,
    rank,
    reduced_axes,
    required,
)
from irconv.core.ops import families
from irconv.core.rewriting import Rules
from irconv.core.training import Kind
from irconv.passes.clean import clean_up
from irconv.passes.idioms.moments import mean_of
from irconv.passes.idioms.polynomials import number
from irconv.passes.registry import Goal, graph_pass

rules = Rules()


@graph_pass("raise-reductions", "Recognise a spelled-out mean or Softmax")
def run(model: ir.Model, goal: Goal) -> bool:
    """Each reader of a reduction rebuilds it, so the copies are merged before a second round."""
    changed = rules.apply(model)
    if changed:
        clean_up.run(model, goal)
        rules.apply(model)
    return changed


@rules.on("Mul", "Div")
def mean(b: Builder, node: ir.Node) -> ir.Value | None:
    total, amount = made_only_for(node.inputs[0], "ReduceSum"), number(node.inputs[1])
    if total is None or not amount or not is_ranked(total) or not is_float(required(total)):
        return None
    sizes = axes.permute(dims(required(total)), reduced_axes(total) or ())
    count = math.prod(size if isinstance(size, int) else 0 for size in sizes)
    fits = math.isclose(count, 1 / amount if kind(node) == "Mul" else amount, rel_tol=1e-7)
    if not (sizes and count and fits) or rank(node.outputs[0]) != rank(total.outputs[0]):
        return None
    return b.ReduceMean(*total.inputs, keepdims=attribute(total, "keepdims"))


@rules.on("Reshape", "Unsqueeze")
def kept_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = required(node), dims(node.outputs[0])
    kept = _keeping(b, x, shape, 4) if is_float(x) and rank(x) < len(shape) else None
    return kept if kept and rank(kept) else None  # of trained numbers alone, it stays a number


def _keeping(b: Builder, value: ir.Value, shape: tuple[Dim, ...], depth: int) -> ir.Value | None:
    """Rebuild the value in `shape`, if `keepdims` on the reductions that make it gives that."""
    if is_constant(value):
        return value if rank(value) == 0 else None
    node = made_by(value, *families.REDUCTIONS, *families.ELEMENTWISE)
    if node is None or not is_ranked(node):
        return None
    if kind(node) in families.REDUCTIONS:
        reduced = reduced_axes(node) or ()
        kept = tuple(1 if i in reduced else size for i, size in enumerate(dims(required(node))))
        return b.like(node, *node.inputs, keepdims=1) if reduced and kept == shape else None
    if not depth or None in node.inputs:
        return None
    inputs = [_keeping(b, x, shape, depth - 1) for x in present(node)]
    return None if None in inputs else b.like(node, *inputs)


def _unstopped(value: ir.Value) -> ir.Value:
    stop = made_by(value, Kind.STOP_GRADIENT)
    return required(stop) if stop else value


@rules.on("ReduceMean")
def variance(b: Builder, node: ir.Node) -> ir.Value | None:
    """A variance's gradient with respect to the mean is 0, so stopping it only hides a norm."""
    square = made_by(node.inputs[0], "Mul", "Pow")
    centring = made_by(square.inputs[0], "Sub") if square else None
    if square is None or centring is None:
        return None
    (x, stopped), (base, other) = present(centring), present(square)
    is_square = other is base if kind(square) == "Mul" else number(other) == 2
    mean = _unstopped(stopped)
    if not is_square or mean is stopped or mean_of(mean) != (x, reduced_axes(node)):
        return None
    centred = b.like(centring, x, mean)
    squared = b.like(square, centred, centred if other is base else other)
    return b.like(node, squared, *node.inputs[1:])


def _over_one_axis(node: ir.Node | None) -> int | None:
    if node is None or not attribute(node, "keepdims", 1):
        return None
    reduced = reduced_axes(node) or ()
    return reduced[0] if len(reduced) == 1 else None


@rules.on("Div")
def softmax(b: Builder, node: ir.Node) -> ir.Value | None:
    power = made_by(node.inputs[0], "Exp")
    shift = made_by(power.inputs[0], "Sub") if power else None
    if shift is None or not is_ranked(shift):
        return None
    # The shift does not change the result, so its gradient may as well be stopped.
    x, highest = required(shift), _unstopped(required(shift, 1))
    if (floor := made_by(highest, "Max")) and len(floor.inputs) == 2:
        inner, bound = sorted(present(floor), key=is_constant)
        highest = inner if number(bound) == -math.inf else highest
    total, peak = made_by(node.inputs[1], "ReduceSum"), made_by(highest, "ReduceMax")
    if not (total and peak and total.inputs[0] is node.inputs[0]):
        return None
    axis, data = _over_one_axis(total), required(peak)
    if axis is None or axis != _over_one_axis(peak) or x not in (data, _unstopped(data)):
        return None
    return b.Softmax(x, axis=axis) if rank(x) == rank(node.outputs[0]) else None
