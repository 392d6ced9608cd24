"""Recognise rotary position embeddings.

    x * cos + Concat(-second, first) * sin                          ->  Rotary(x, cos, sin)
    Concat(first * cos - second * sin, second * cos + first * sin)  ->  the same

`first` and `second` are the halves of the last axis of `x`, or its even and odd elements. They
are sliced from it, or unbound from a view that has an axis of size 2.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import onnx_ir as ir

from irconv.core.builder import Builder, can_reshape
from irconv.core.graph import (
    Dim,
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
    scalar,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import families
from irconv.core.ops.operators import REPEAT, ROTARY, SWAP_HEADS
from irconv.core.rewriting import Rules
from irconv.passes.clean import clean_up
from irconv.passes.idioms.slices import span
from irconv.passes.registry import Goal, Position, graph_pass, target_has

Shape = tuple[Dim, ...]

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
    if not fits or len(stacked) < 2 or not isinstance(half := stacked[-2], int):
        return None
    return (parts, True) if _has_shape(value, (*stacked[:-2], 2 * half)) else None


def _sliced(first: ir.Value, second: ir.Value, interleaved: bool) -> ir.Value | None:
    """The tensor whose pairs these two hold, if they are cut from its last axis."""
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


def _unbound(first: ir.Value, second: ir.Value, interleaved: bool) -> ir.Value | None:
    """The same for the two entries of an axis of size 2. The tensor still has that axis."""
    picks = [node for part in (first, second) if (node := made_by(part, "Gather"))]
    if len(picks) != 2 or picks[0].inputs[0] is not picks[1].inputs[0] or not is_ranked(picks[0]):
        return None
    x, axis = required(picks[0]), -1 if interleaved else -2
    if rank(x) < 2 or dims(x)[axis] != 2 or not isinstance(dims(first)[-1], int):
        return None
    for index, pick in enumerate(picks):
        if attribute(pick, "axis", 0) not in (axis, rank(x) + axis):
            return None
        if scalar(pick.inputs[1]) != index or rank(required(pick, 1)):
            return None
    return x if dims(first)[-1] else None


def _pairs(first: ir.Value, second: ir.Value, interleaved: bool) -> tuple[ir.Value, Shape] | None:
    """A tensor, and the shape in which it has these pairs on its last axis."""
    x = _sliced(first, second, interleaved) or _unbound(first, second, interleaved)
    return None if x is None else (x, (*dims(first)[:-1], 2 * cast(int, dims(first)[-1])))


def _views(x: ir.Value) -> list[ir.Value]:
    """The value, and those that it is reshaped from."""
    view = made_by(x, *families.RESHAPES)
    return [x, *_views(required(view))] if view and is_ranked(view) else [x]


def _has_shape(view: ir.Value, shape: Shape) -> bool:
    """Both hold as many elements, so one free size may go by two names."""
    if view.shape is None or rank(view) != len(shape):
        return False
    others = [
        size for pair in zip(dims(view), shape, strict=True) if pair[0] != pair[1] for size in pair
    ]
    return len(others) <= 2 and not any(isinstance(size, int) for size in others)


def _rotary(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool) -> ir.Value:
    return b.op(ROTARY, x, cos, sin, interleaved=int(interleaved), width=dims(x)[-1])


@rules.on("Add")
def turned_copy(b: Builder, node: ir.Node) -> ir.Value | None:
    for left, right in (node.inputs, node.inputs[::-1]) if is_float(node.outputs[0]) else ():
        for turned, sin in _factors(right):
            parts, interleaved = _joined(turned) or ([], False)
            negations = [made_only_for(part, "Neg") for part in parts]
            if sum(map(bool, negations)) != 1:
                continue
            second, first = (required(x) if x else y for x, y in zip(negations, parts, strict=True))
            if (pairs := _pairs(first, second, interleaved)) is None:
                continue
            for x, cos in _factors(left):
                if _views(x)[-1] is _views(pairs[0])[-1] and _has_shape(x, pairs[1]):
                    # With the other part negated, it turns the other way.
                    return _rotary(b, x, cos, sin if negations[0] else b.Neg(sin), interleaved)
    return None


def _complex_products(real: ir.Value, imaginary: ir.Value) -> Iterator[list[ir.Value]]:
    """Each way to read the two parts as `(first + i second) * (cos + i sin)`."""
    difference, total = made_only_for(real, "Sub"), made_only_for(imaginary, "Add")
    if difference is None or total is None:
        return
    terms = [_factors(term) for term in present(total)]
    for (first, cos), (second, sin) in itertools.product(*map(_factors, difference.inputs)):
        if any(
            [second, cos] in one and [first, sin] in other for one, other in (terms, terms[::-1])
        ):
            yield [first, second, cos, sin]


@rules.on("Concat", "Flatten", "Reshape")
def turned_parts(b: Builder, node: ir.Node) -> ir.Value | None:
    parts, interleaved = _joined(node.outputs[0]) or ([], False)
    if not parts or not is_float(node.outputs[0]):
        return None
    for first, second, *tables in _complex_products(*parts):
        pairs = _pairs(first, second, interleaved)
        if pairs is None:
            continue
        if not all(table.shape and dims(table)[-1:] == dims(first)[-1:] for table in tables):
            continue
        if interleaved and dims(tables[0]) == dims(first):
            continue  # the product of two complex signals, since angles are shared by the heads
        whole, shape = pairs
        x = next((view for view in _views(whole) if _has_shape(view, shape)), None)
        if x is not None or can_reshape(dims(whole), shape):
            cos, sin = (_doubled(b, table, interleaved) for table in tables)
            return _rotary(b, x or b.reshape(whole, shape), cos, sin, interleaved)
    return None


def _doubled(b: Builder, table: ir.Value, interleaved: bool) -> ir.Value:
    """One entry for each element, from one for each pair."""
    if interleaved:
        return b.op(REPEAT, table, times=2, axis=rank(table) - 1)
    return b.Concat(table, table, axis=-1)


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
