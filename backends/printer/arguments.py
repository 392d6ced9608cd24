"""The sizes that operators take as inputs, as arguments for a framework's call."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.printer.sizes import Size
from irconv.core.graph import attribute, dims, ints, operand, rank, required
from irconv.core.ops import resizing
from irconv.core.ops.operators import channels_first_dims, is_channels_last


def reshape_target(p: FunctionPrinter, node: ir.Node) -> list[Size | int]:
    """A Reshape's sizes, with those that it copies filled in."""
    x, wanted = required(node), p.sizes(required(node, 1))
    for axis, dim in enumerate(dims(node.outputs[0])):
        if wanted[axis] == 0 and not attribute(node, "allowzero"):
            wanted[axis] = p.size(x, axis)
        elif isinstance(dim, int) and (wanted[axis] != -1 or 0 in wanted):
            wanted[axis] = dim
    return wanted


def expand_target(p: FunctionPrinter, node: ir.Node) -> list[Size | int | None] | None:
    """An Expand's sizes, with None for those that stay; None if only a run can tell."""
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
    """The spatial sizes that a Resize gives, where they are fixed or the node states them."""
    x, stated = required(node), resizing.given(node, 3)
    wanted = dict(zip(resizing.listed_axes(node), p.sizes(stated), strict=True)) if stated else {}
    after, shift = channels_first_dims(node, node.outputs[0]), is_channels_last(node)
    return [
        dim if isinstance(dim, int) else wanted.get(axis) or p.size(x, axis - shift)
        for axis, dim in enumerate(after)
        if axis > 1
    ]
