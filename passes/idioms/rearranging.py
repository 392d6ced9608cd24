"""Recognise the rearrangements that exporters spell out.

Reshape(Expand(Unsqueeze(x: [N, 2, L], 2), [N, 2, 4, L]), [N, 8, L])    ->  Repeat<times = 4>(x)
Concat(Unsqueeze(x, 1), Unsqueeze(y, 1), axis = 1)                      ->  Stack(x, y)
a = x[..., :8]; b = x[..., 8:16]                                        ->  a, b = Split(x)
ScatterElements(x, Expand(i), Unsqueeze(y, 1), axis = 1)                ->  SelectScatter(x, y, i)
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import modules
from irconv.core.builder import Builder
from irconv.core.graph import (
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
    required,
    unit_axes,
)
from irconv.core.ops.operators import REPEAT, SELECT_SCATTER, STACK
from irconv.core.rewriting import replace
from irconv.passes.idioms.masks import uniform_value
from irconv.passes.idioms.slices import Span, sets_one_entry, span, stacked
from irconv.passes.registry import Position, rule_pass, target_has

rules = rule_pass(
    "raise-rearranging",
    "Recognise repeats, stacks and chunks, for targets that print them",
    applies=target_has(REPEAT),
    position=Position.ANYWHERE,
)
assignments = rule_pass(
    "raise-assignments",
    "Recognise assignments to one index of an axis, for targets that print them",
    applies=target_has(SELECT_SCATTER),
    position=Position.ANYWHERE,
)
MOST_CHUNKS = 3  # more would each need a variable, where a slice can stand in its reader


@rules.on("Reshape")
def merged_copies(b: Builder, node: ir.Node) -> ir.Value | None:
    copies = made_only_for(node.inputs[0], "Expand", "Tile")
    unit = made_by(copies.inputs[0], "Reshape", "Unsqueeze") if copies else None
    if unit is None or not is_ranked(unit):
        return None
    x, spread = required(unit), dims(required(node))
    for axis, (size, times) in enumerate(zip(dims(x), spread[1:], strict=False)):
        if isinstance(size, int) and isinstance(times, int) and size and times > 1:
            steps = (unit.outputs[0], required(node), node.outputs[0])
            middles = (size, 1), (size, times), (size * times,)
            wanted = [(*dims(x)[:axis], *middle, *dims(x)[axis + 1 :]) for middle in middles]
            if list(map(dims, steps)) == wanted:
                return b.op(REPEAT, x, times=times, axis=axis)
    return None


@rules.on("Concat")
def new_axis(b: Builder, node: ir.Node) -> ir.Value | None:
    parts, axis = stacked(node.outputs[0]) or ([], 0)
    if not parts or not is_float(parts[0]) or not rank(parts[0]) or any(map(is_constant, parts)):
        return None
    return b.op(STACK, *parts, axis=axis)


@rules.on("Slice")
def chunks(b: Builder, node: ir.Node) -> ir.Value | None:
    """Match at the first of the Slices that cut all of a tensor into equal parts."""
    x, own = required(node), span(node.outputs[0])
    readers = [reader for reader in x.consumers() if kind(reader) != "Shape"]
    if own is None or not is_float(x) or is_constant(x) or not 1 < len(readers) <= MOST_CHUNKS:
        return None
    if any(reader.graph is not node.graph or kind(reader) != "Slice" for reader in readers):
        return None
    width, found = len(own.places), {span(reader.outputs[0]): reader for reader in readers}
    wanted = [Span(x, own.axis, range(i * width, (i + 1) * width)) for i in range(len(readers))]
    if dims(x)[own.axis] != width * len(readers) or not width or set(wanted) != found.keys():
        return None
    if len({modules.path(reader) for reader in readers}) > 1:
        return None
    if next(step for step in node.graph or () if step in readers) is not node:
        return None
    parts = b.multi("Split", len(readers), x, [width] * len(readers), axis=own.axis)
    for place, part in zip(wanted, parts, strict=True):
        if found[place] is not node:
            replace(b, found[place], part)
    return parts[wanted.index(own)]


@assignments.on("ScatterElements")
def one_entry(b: Builder, node: ir.Node) -> ir.Value | None:
    x, indices, updates = present(node)
    axis = attribute(node, "axis", 0) % rank(x)
    if not sets_one_entry(node):
        return None
    spread = made_by(indices, "Expand")
    if spread and is_ranked(spread) and rank(required(spread)) == 0:
        index = required(spread)
    elif (number := uniform_value(indices)) is not None:
        index = b.constant(number, indices)
    else:
        return None
    unit = made_by(updates, "Unsqueeze")
    is_entry = unit and is_constant(unit.inputs[1]) and unit_axes(unit) == [axis]
    entry = required(unit) if unit and is_entry else b.Squeeze(updates, [axis])
    return b.op(SELECT_SCATTER, x, entry, index, axis=axis)
