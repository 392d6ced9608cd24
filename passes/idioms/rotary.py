"""Recognise rotary position embeddings.

    x * cos + Concat(-second, first) * sin                          ->  Rotary(x, cos, sin)
    Concat(first * cos - second * sin, second * cos + first * sin)  ->  the same

`first` and `second` are the halves of the last axis of `x`, or its even and odd elements.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    is_ranked,
    made_by,
    made_only_for,
    present,
    rank,
    required,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import families
from irconv.core.ops.operators import ROTARY, SWAP_HEADS
from irconv.core.rewriting import Rules
from irconv.passes.clean import clean_up
from irconv.passes.idioms.functions import match
from irconv.passes.idioms.slices import span
from irconv.passes.registry import Goal, Position, graph_pass, target_has

rules, _ahead_of_transposes = Rules(), Rules()


@graph_pass(
    "raise-rotary",
    "Recognise rotary position embeddings, for targets that print them",
    applies=target_has(ROTARY),
    position=Position.ANYWHERE,
)
def run(model: ir.Model, goal: Goal) -> bool:
    if not rules.apply(model):
        return False
    if any(attribute(node, "length_first") for node in model.graph):
        _ahead_of_transposes.apply(model)
    clean_up.run(model, goal)  # each layer has made its own copy of the tables
    return True


def _factors(value: ir.Value | None) -> list[list[ir.Value]]:
    """The operands of a product, in both orders."""
    node = made_only_for(value, "Mul")
    return [present(node), present(node)[::-1]] if node else []


def _joined(value: ir.Value) -> tuple[list[ir.Value], bool] | None:
    """The two tensors that make up the last axis, and whether their elements alternate."""
    merge = made_by(value, *families.RESHAPES)
    join = made_only_for(merge.inputs[0], "Concat") if merge else made_by(value, "Concat")
    if join is None or not is_ranked(join) or len(join.inputs) != 2:
        return None
    if attribute(join, "axis") not in (-1, rank(join.outputs[0]) - 1):
        return None
    if merge is None:
        return present(join), False
    units = [made_only_for(part, "Reshape", "Unsqueeze") for part in present(join)]
    parts = [required(unit) for unit in units if unit and is_ranked(unit)]
    stacked = dims(join.outputs[0])
    fits = len(parts) == 2 and all((*dims(part), 2) == stacked for part in parts)
    return (parts, True) if fits and dims(value)[:-1] == stacked[:-2] else None


def _whole(first: ir.Value, second: ir.Value, interleaved: bool) -> ir.Value | None:
    """The tensor whose pairs these two hold."""
    left, right = span(first), span(second)
    if left is None or right is None or left[:2] != right[:2] or left.axis != rank(first) - 1:
        return None
    width = dims(left.whole)[-1]
    if not isinstance(width, int) or width % 2 or not width:
        return None
    places = range(width)
    wanted = (
        (places[::2], places[1::2]) if interleaved else (places[: width // 2], places[width // 2 :])
    )
    return left.whole if (left.places, right.places) == wanted else None


def _rotary(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool) -> ir.Value:
    return b.op(ROTARY, x, cos, sin, interleaved=int(interleaved), width=dims(x)[-1])


@rules.on("Add")
def turned_copy(b: Builder, node: ir.Node) -> ir.Value | None:
    for left, right in (node.inputs, node.inputs[::-1]) if is_float(node.outputs[0]) else ():
        for turned, sin in _factors(right):
            parts, interleaved = _joined(turned) or ([], False)
            if not parts or (negation := made_only_for(parts[0], "Neg")) is None:
                continue
            x = _whole(parts[1], required(negation), interleaved)
            for own, cos in _factors(left):
                if own is x:
                    return _rotary(b, own, cos, sin, interleaved)
    return None


@rules.on("Concat")
def turned_halves(b: Builder, node: ir.Node) -> ir.Value | None:
    if (joined := _joined(node.outputs[0])) is None:
        return None
    parts = joined[0]
    formula = "Sub", ("Mul", "first", "cos"), ("Mul", "second", "sin")
    found, total = match(formula, parts[0], {}), made_only_for(parts[1], "Add")
    if (
        not found
        or not total
        or not is_float(node.outputs[0])
        or not made_only_for(parts[0], "Sub")
    ):
        return None
    first, cos, second, sin = found.values()
    terms = [factors for term in present(total) for factors in _factors(term)]
    if [second, cos] not in terms or [first, sin] not in terms:
        return None
    x = _whole(first, second, interleaved=False)
    if x is None or any(dims(table)[-1:] != dims(first)[-1:] for table in (cos, sin)):
        return None
    return _rotary(b, x, b.Concat(cos, cos, axis=-1), b.Concat(sin, sin, axis=-1), False)


@_ahead_of_transposes.on(ROTARY)
def length_first(b: Builder, node: ir.Node) -> ir.Value | None:
    """Turn the tensor before its heads move ahead, since attention moves them back."""
    first, tables = made_only_for(node.inputs[0], "Transpose"), present(node)[1:]
    if first is None or transpose_perm(first) != SWAP_HEADS or any(rank(x) != 4 for x in tables):
        return None
    turned = b.like(node, first.inputs[0], *(_transposed(b, x, SWAP_HEADS) for x in tables))
    return b.like(first, turned)


def _transposed(b: Builder, x: ir.Value, perm: Sequence[int]) -> ir.Value:
    unit = made_by(x, "Unsqueeze")
    if unit and is_constant(unit.inputs[1]):
        kept = [axis for axis in perm if axis not in unit_axes(unit)]
        if kept == sorted(kept):
            return b.like(unit, unit.inputs[0], sorted(map(perm.index, unit_axes(unit))))
    return b.transpose(x, perm)
