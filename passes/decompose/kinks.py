"""Operators that must give another gradient at a tie or at 0 than the target's own ones do."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, kind, present, reduced_axes, required
from irconv.core.kinks import Kink
from irconv.core.ops import limits
from irconv.passes.decompose.registry import remedy


def _unmarked(b: Builder) -> None:
    b.origin = dataclasses.replace(b.origin, kink=None)


def first_wins(b: Builder) -> None:
    """From here on, the first operand of a new Max or Min gets the gradient at a tie."""
    b.origin = dataclasses.replace(b.origin, kink=Kink.FIRST)


@remedy(limits.SHARED_TIES)
def in_both_orders(b: Builder, node: ir.Node) -> ir.Value:
    """Halved before they are added, since a mask's lowest number would overflow."""
    first_wins(b)
    orders = present(node), present(node)[::-1]
    return b.Add(*(b.Div(b.op(kind(node), *operands), 2) for operands in orders))


@remedy(limits.FIRST_EXTREME)
def by_position(b: Builder, node: ir.Node) -> ir.Value:
    """The last axis goes first, so that of equal elements the first in memory is taken."""
    x, chosen = required(node), reduced_axes(node) or []
    for axis in reversed(chosen):
        place = b.op(kind(node).replace("Reduce", "Arg"), x, axis=axis)
        x = b.GatherElements(x, place, axis=axis)
    return x if attribute(node, "keepdims", 1) else b.Squeeze(x, chosen)


@remedy(limits.SLOPE_AT_ZERO)
def zero_as_it_is(b: Builder, node: ir.Node) -> ir.Value:
    _unmarked(b)
    x, rest = required(node), b.Mod(*node.inputs, fmod=1)
    return b.Where(b.And(b.Equal(x, 0), b.Equal(rest, 0)), x, rest)


@remedy(limits.ZERO_TO_ZERO)
def one_to_zero(b: Builder, node: ir.Node) -> ir.Value:
    _unmarked(b)
    base, exponent = present(node)
    return b.Pow(b.Where(b.And(b.Equal(base, 0), b.Equal(exponent, 0)), 1, base), exponent)


@remedy(limits.ROOT_AFTERWARDS)
def relu_as_choice(b: Builder, node: ir.Node) -> ir.Value:
    return b.Where(b.LessOrEqual(node.inputs[0], 0), 0, node.inputs[0])
