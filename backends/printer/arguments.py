"""Reads the sizes and bounds that operators take as inputs, and writes them as arguments."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.printer.sizes import Size, extreme
from irconv.core.graph import (
    attribute,
    dims,
    ints,
    operand,
    rank,
    required,
    slice_axes,
    slice_steps,
)
from irconv.core.ops import resizing
from irconv.core.ops.operators import channels_first_dims, is_channels_last
from irconv.core.shapes.rules import FAR


def reshape_target(p: FunctionPrinter, node: ir.Node) -> list[Size | int]:
    """A Reshape's target shape, with each 0 replaced by the size that it copies."""
    x, wanted = required(node), p.sizes(required(node, 1))
    for axis, dim in enumerate(dims(node.outputs[0])):
        if wanted[axis] == 0 and not attribute(node, "allowzero"):
            wanted[axis] = p.size(x, axis)
        elif isinstance(dim, int) and (wanted[axis] != -1 or 0 in wanted):
            wanted[axis] = dim
    return wanted


def expand_target(p: FunctionPrinter, node: ir.Node) -> list[Size | int | None] | None:
    """An Expand's sizes, with None where an axis is unchanged. None if that depends on the data."""
    x, count = required(node), rank(node.outputs[0])
    own = [*[None] * (count - rank(x)), *dims(x)]
    wanted = [*[1] * count, *p.sizes(required(node, 1))][-count:] if count else []
    result: list[Size | int | None] = []
    for has, size, dim in zip(own, wanted, dims(node.outputs[0]), strict=True):
        if has is not None and (has == dim or size == 1):
            result.append(None)
        elif has is None or has == 1 or isinstance(size, int):
            result.append(size)
        else:
            return None
    return result


def pad_pairs(p: FunctionPrinter, node: ir.Node) -> list[tuple[Size | int, Size | int]]:
    """A Pad's (before, after) for every axis."""
    count, pads = rank(required(node)), p.sizes(required(node, 1))
    axes = ints(operand(node, 3)) or range(count)
    pairs = {axis % count: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    return [pairs.get(axis, (0, 0)) for axis in range(count)]


def resize_target(p: FunctionPrinter, node: ir.Node) -> list[Size | int]:
    """The spatial sizes of a Resize's result. They must be static, or an input of the node."""
    x, stated = required(node), resizing.given(node, 3)
    wanted = dict(zip(resizing.listed_axes(node), p.sizes(stated), strict=True)) if stated else {}
    after, shift = channels_first_dims(node, node.outputs[0]), is_channels_last(node)
    return [
        dim if isinstance(dim, int) else wanted.get(axis) or p.size(x, axis - shift)
        for axis, dim in enumerate(after)
        if axis > 1
    ]


def subscript(count: int, items: Mapping[int, object]) -> str:
    """Write `[:, 3]` or `[..., 1:]` for a tensor of rank `count`, or "" if that takes all of it."""
    parts = [str(items.get(axis, ":")) for axis in range(count)]
    taken = [axis for axis, part in enumerate(parts) if part != ":"]
    if not taken:
        return ""
    if taken[0] > 1 and taken[-1] == count - 1:
        return f"[..., {', '.join(parts[taken[0] :])}]"
    return f"[{', '.join(parts[: taken[-1] + 1])}]"


def slice_parts(p: FunctionPrinter, node: ir.Node) -> tuple[list[int], str]:
    """Split a Slice into the axes to flip first, and a subscript with positive steps."""
    x, flipped, items = required(node), [], {}
    bounds = p.sizes(required(node, 1)), p.sizes(required(node, 2))
    for axis, step, start, end in zip(
        slice_axes(node) or (), slice_steps(node) or (), *bounds, strict=True
    ):
        size = dims(x)[axis]
        if step < 0:
            flipped.append(axis)
            start, end, step = -1 - start, -1 - end, -step
            if isinstance(size, int) and isinstance(start, int):
                start = min(start, size - 1)  # ONNX clamps a start before the first element to it
            elif not (isinstance(start, int) and start <= 0):
                clamped = min(start, FAR) if isinstance(start, int) else start
                start = extreme("min", clamped, p.size(x, axis) - 1)
        items[axis] = _range(start, end, step, size if isinstance(size, int) else FAR)
    return flipped, subscript(rank(x), items)


def _range(start: Size | int, end: Size | int, step: int, size: int) -> str:
    def bound(at: Size | int) -> Size | int:
        return max(-size, min(at, size)) if isinstance(at, int) else at

    first = "" if bound(start) in (0, -size) else bound(start)
    last = "" if bound(end) == size else bound(end)
    return f"{first}:{last}" + (f":{step}" if step > 1 else "")
