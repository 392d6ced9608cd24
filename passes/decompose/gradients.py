"""Rewrites that give the source's gradient at a tie or at 0, where the target's would differ."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, kind, present, reduced_axes, required
from irconv.core.kinks import Kink
from irconv.core.ops import limits
from irconv.passes.decompose.registry import remedy


def prefer_first_at_ties(b: Builder) -> None:
    """In each Max and Min built from now on, the first operand gets the gradient at a tie."""
    b.origin = dataclasses.replace(b.origin, kink=Kink.FIRST)


@remedy(limits.SHARED_TIES)
def in_both_orders(b: Builder, node: ir.Node) -> ir.Value:
    """Average both operand orders. Halving comes first, since a mask's lowest value overflows."""
    prefer_first_at_ties(b)
    orders = present(node), present(node)[::-1]
    return b.Add(*(b.Div(b.op(kind(node), *operands), 2) for operands in orders))


@remedy(limits.FIRST_EXTREME)
def by_position(b: Builder, node: ir.Node) -> ir.Value:
    """Reduce the last axis first, so that the first of equal elements in memory is chosen."""
    x, chosen = required(node), reduced_axes(node) or []
    for axis in reversed(chosen):
        place = b.op(kind(node).replace("Reduce", "Arg"), x, axis=axis)
        x = b.GatherElements(x, place, axis=axis)
    return x if attribute(node, "keepdims", 1) else b.Squeeze(x, chosen)


@remedy(limits.SLOPE_AT_ZERO)
def mod_keeping_zero(b: Builder, node: ir.Node) -> ir.Value:
    b.origin = dataclasses.replace(b.origin, kink=None)
    x, rest = required(node), b.Mod(*node.inputs, fmod=1)
    return b.Where(b.And(b.Equal(x, 0), b.Equal(rest, 0)), x, rest)


@remedy(limits.ZERO_TO_ZERO)
def zero_to_the_zero(b: Builder, node: ir.Node) -> ir.Value:
    b.origin = dataclasses.replace(b.origin, kink=None)
    base, exponent = present(node)
    return b.Pow(b.Where(b.And(b.Equal(base, 0), b.Equal(exponent, 0)), 1, base), exponent)


@remedy(limits.ROOT_AFTERWARDS)
def relu_as_where(b: Builder, node: ir.Node) -> ir.Value:
    return b.Where(b.LessOrEqual(node.inputs[0], 0), 0, node.inputs[0])
