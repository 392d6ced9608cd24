"""Recognise a cyclic shift.

Concat(x[2:], x[:2])                ->  Roll<shifts = [-2]>(x)
Gather(x, Mod(Range(n) + 2, n))     ->  the same
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    made_by,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops.operators import ROLL
from irconv.core.shapes.elements import as_dims
from irconv.passes.idioms.functions import match
from irconv.passes.idioms.slices import span
from irconv.passes.registry import Position, rule_pass, target_has

rules = rule_pass(
    "raise-roll",
    "Recognise cyclic shifts, for targets that have them",
    applies=target_has(ROLL),
    position=Position.ANYWHERE,
)


def _roll(b: Builder, x: ir.Value, shift: int, axis: int) -> ir.Value:
    shifts, along = [shift], [axis]
    earlier = made_by(x, ROLL)
    if earlier and all(reader.op_type in ("Gather", "Slice", "Split") for reader in x.consumers()):
        x, shifts = required(earlier), [*attribute(earlier, "shifts"), shift]
        along = [*attribute(earlier, "axes"), axis]
    return b.op(ROLL, x, shifts=shifts, axes=along)


@rules.on("Concat")
def swapped_parts(b: Builder, node: ir.Node) -> ir.Value | None:
    end, start = map(span, node.inputs) if len(node.inputs) == 2 else (None, None)
    if end is None or start is None or end[:2] != start[:2]:
        return None
    size, cut = dims(end.whole)[end.axis], len(start.places)
    if not isinstance(size, int) or end.axis != attribute(node, "axis") % rank(end.whole):
        return None
    if (start.places, end.places) != (range(cut), range(cut, size)):
        return None
    return _roll(b, end.whole, -cut if 2 * cut <= size else size - cut, end.axis)


@rules.on("Gather")
def shifted_places(b: Builder, node: ir.Node) -> ir.Value | None:
    x, places = present(node)
    remainder, axis = made_by(places, "Mod"), attribute(node, "axis", 0) % rank(x)
    found = match(("Mod", ("Sub", ("Range", 0, "stop", 1), "shift"), "size"), places, {})
    if found is None or remainder is None or attribute(remainder, "fmod") or rank(places) != 1:
        return None
    is_whole = as_dims(found["stop"]) == as_dims(found["size"]) == [dims(x)[axis]]
    shift = scalar(found["shift"])
    return _roll(b, x, shift, axis) if is_whole and shift is not None else None
