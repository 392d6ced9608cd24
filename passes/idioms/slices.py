"""Reads the Slices, Splits and stacks that idioms are made of."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_ranked,
    kind,
    made_by,
    made_only_for,
    present,
    rank,
    required,
    scalar,
    slice_axes,
    slice_steps,
    unit_axes,
)


class Span(NamedTuple):
    """A part of one axis of a tensor."""

    whole: ir.Value
    axis: int
    places: range


def span(part: ir.Value | None) -> Span | None:
    """Where the value lies in another tensor, if it is cut from one axis of fixed size."""
    node = made_by(part, "Slice", "Split")
    if part is None or node is None or not is_ranked(node):
        return None
    x = required(node)
    if kind(node) == "Split":
        axis = attribute(node, "axis", 0) % rank(x)
        sizes = [
            dims(y)[axis] if y.shape else None for y in node.outputs[: (part.index() or 0) + 1]
        ]
        if not all(isinstance(size, int) for size in sizes):
            return None
        return Span(x, axis, range(sum(sizes[:-1]), sum(sizes)))  # type: ignore[arg-type]
    start, stop, cut, steps = *map(scalar, node.inputs[1:3]), slice_axes(node), slice_steps(node)
    if start is None or stop is None or not cut or not steps or steps[0] < 1:
        return None
    size = dims(x)[cut[0]]
    return Span(x, cut[0], range(size)[start : stop : steps[0]]) if isinstance(size, int) else None


def stacked(whole: ir.Value) -> tuple[list[ir.Value], int] | None:
    """The tensors that the value holds side by side on a new axis, and that axis."""
    if (join := made_by(whole, "Concat")) is None or not is_ranked(join):
        return None
    axis, parts = attribute(join, "axis") % rank(whole), []
    for x in present(join):
        unit = made_only_for(x, "Unsqueeze")
        if unit is None or not is_constant(unit.inputs[1]) or unit_axes(unit) != [axis]:
            return None
        parts.append(required(unit))
    return parts, axis


def sets_one_entry(scatter: ir.Node) -> bool:
    """Whether a ScatterElements overwrites one place on its axis, all along the other axes."""
    x = required(scatter)
    axis = attribute(scatter, "axis", 0) % rank(x)
    fits = dims(required(scatter, 2)) == (*dims(x)[:axis], 1, *dims(x)[axis + 1 :])
    return fits and attribute(scatter, "reduction", "none") == "none"
