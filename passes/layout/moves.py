"""Rules that say whether, and how, each operator can work on a tensor with permuted axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import axes, training, weights
from irconv.core.axes import Perm
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    ints,
    is_constant,
    is_ranked,
    is_used,
    kind,
    operand,
    present,
    rank,
    reduced_axes,
    required,
    scalar,
    slice_axes,
    static_shape,
)
from irconv.core.ops import families, schemas
from irconv.core.training import Kind


@dataclass(frozen=True)
class Move:
    """How to rebuild a node in the other layout. `build` gets its inputs, already permuted."""

    inputs: dict[int, Perm]
    output: Perm | None  # of every output
    build: Callable[[Builder, list], Sequence[ir.Value]]


_Rule = Callable[[ir.Node, Perm], Move | None]
_RULES: dict[str, _Rule] = {}


def _on(*operators: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def follow(node: ir.Node, value: ir.Value, perm: Perm) -> Move | None:
    """The move for a node whose input or output `value` is permuted. `reshapes` has the rest."""
    if kind(node) not in _RULES or not is_ranked(node) or not is_used(node.outputs[0]):
        return None
    lead = node.outputs[0] if kind(node) in families.BROADCASTING else required(node)
    move = _RULES[kind(node)](node, perm) if rank(lead) == len(perm) else None
    if move is None:
        return None
    if value.producer() is node:
        return move if move.output == perm else None
    return move if any(node.inputs[index] is value for index in move.inputs) else None


def _rebuilt(node: ir.Node, **changes: object) -> Callable[[Builder, list], list[ir.Value]]:
    return lambda b, inputs: b.multi_like(node, len(node.outputs), *inputs, **changes)


def _without(perm: Perm, dropped: Sequence[int]) -> Perm:
    """The permutation that remains when some of the original axes are dropped."""
    kept = [axis for axis in perm if axis not in dropped]
    return tuple(sorted(kept).index(axis) for axis in kept)


def _axis(node: ir.Node) -> int:
    usual = schemas.defaults(node.op_type, 21).get("axis")
    return attribute(node, "axis", usual) % rank(required(node))


@_on(*families.UNARY, "Clip", "Dropout", Kind.STOP_GRADIENT)
def _unary(node: ir.Node, perm: Perm) -> Move:
    return Move({0: perm}, perm, _rebuilt(node))


@_on(*training.NOISE)
def _noise(node: ir.Node, perm: Perm) -> Move:
    shared = sorted(map(perm.index, attribute(node, "shared", ())))
    return Move({0: perm}, perm, _rebuilt(node, shared=shared or None))


@_on(*families.BROADCASTING)
def _broadcasting(node: ir.Node, perm: Perm) -> Move:
    full = {
        i: perm for i, x in enumerate(present(node)) if rank(x) == len(perm) and not is_constant(x)
    }

    def aligned(b: Builder, x: ir.Value) -> ir.Value:
        if all(size == 1 for size in dims(x)):
            return x
        if is_constant(x):
            ones = [1] * (len(perm) - rank(x))
            x = weights.transpose(weights.reshape(x, [*ones, *weights.shape_of(x)]), perm)
            shape = list(weights.shape_of(x))
            while full and shape[0] == 1:
                del shape[0]
            return weights.reshape(x, shape)
        return b.Transpose(b.Unsqueeze(x, list(range(len(perm) - rank(x)))), perm=perm)

    def build(b: Builder, inputs: list) -> list[ir.Value]:
        return [b.like(node, *(x if i in full else aligned(b, x) for i, x in enumerate(inputs)))]

    return Move(full, perm, build)


@_on("Concat", "GatherElements", "ScatterElements")
def _all_along_an_axis(node: ir.Node, perm: Perm) -> Move:
    inputs = dict.fromkeys(range(len(node.inputs)), perm)
    return Move(inputs, perm, _rebuilt(node, axis=perm.index(_axis(node))))


@_on("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "Split", "TopK")
def _along_an_axis(node: ir.Node, perm: Perm) -> Move:
    return Move({0: perm}, perm, _rebuilt(node, axis=perm.index(_axis(node))))


@_on("QuantizeLinear", "DequantizeLinear")
def _quantised(node: ir.Node, perm: Perm) -> Move | None:
    return None if attribute(node, "block_size") else _along_an_axis(node, perm)


@_on("ArgMax", "ArgMin")
def _arg_extreme(node: ir.Node, perm: Perm) -> Move:
    output = perm if attribute(node, "keepdims", 1) else _without(perm, [_axis(node)])
    return Move({0: perm}, output, _rebuilt(node, axis=perm.index(_axis(node))))


@_on("Gather")
def _gather(node: ir.Node, perm: Perm) -> Move | None:
    if (index_rank := rank(required(node, 1))) > 1:
        return None
    output = perm if index_rank else _without(perm, [_axis(node)])
    return Move({0: perm}, output, _rebuilt(node, axis=perm.index(_axis(node))))


@_on(*families.REDUCTIONS)
def _reduction(node: ir.Node, perm: Perm) -> Move | None:
    if not (reduced := reduced_axes(node)):
        return None
    output = perm if attribute(node, "keepdims", 1) else _without(perm, reduced)
    moved = sorted(map(perm.index, reduced))
    return Move({0: perm}, output, lambda b, inputs: [b.like(node, inputs[0], moved)])


@_on("CumSum")
def _cumulative(node: ir.Node, perm: Perm) -> Move | None:
    if (axis := scalar(node.inputs[1])) is None:
        return None
    moved = perm.index(axis % len(perm))
    return Move({0: perm}, perm, lambda b, inputs: [b.like(node, inputs[0], moved)])


@_on("Slice")
def _slice(node: ir.Node, perm: Perm) -> Move | None:
    if (cut := slice_axes(node)) is None:
        return None
    moved = [perm.index(axis) for axis in cut]
    return Move({0: perm}, perm, lambda b, x: [b.like(node, *x[:3], moved, *x[4:])])


@_on("Pad")
def _pad(node: ir.Node, perm: Perm) -> Move | None:
    if operand(node, 3) is None:
        order = [*perm, *np.add(perm, len(perm)).tolist()]
        return Move(
            {0: perm}, perm, lambda b, x: [b.like(node, x[0], b.Gather(x[1], order), *x[2:])]
        )
    if (padded := ints(node.inputs[3])) is None:
        return None
    moved = [perm.index(axis % len(perm)) for axis in padded]
    return Move({0: perm}, perm, lambda b, x: [b.like(node, *x[:3], moved)])


@_on("Expand", "Tile")
def _repeated(node: ir.Node, perm: Perm) -> Move | None:
    if static_shape(required(node, 1)) != (len(perm),):
        return None
    return Move({0: perm}, perm, lambda b, x: [b.like(node, x[0], b.Gather(x[1], list(perm)))])


@_on("Shape")
def _shape(node: ir.Node, perm: Perm) -> Move:
    """The result still lists the sizes in the source's order."""
    asked = list(axes.inverse(perm)[attribute(node, "start") : attribute(node, "end")])
    return Move({0: perm}, None, lambda b, x: [b.Gather(b.Shape(x[0]), asked)])
