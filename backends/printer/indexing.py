"""Subscripts, which read the same in every framework."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.printer.sizes import Size
from irconv.core.graph import dims, rank, required, slice_axes, slice_steps
from irconv.core.shapes.rules import FAR


def subscript(count: int, items: Mapping[int, object]) -> str:
    """`[:, 3]` or `[..., 1:]` for a tensor of `count` axes; nothing if all of it is taken."""
    parts = [str(items.get(axis, ":")) for axis in range(count)]
    taken = [axis for axis, part in enumerate(parts) if part != ":"]
    if not taken:
        return ""
    if taken[0] > 1 and taken[-1] == count - 1:
        return f"[..., {', '.join(parts[taken[0] :])}]"
    return f"[{', '.join(parts[: taken[-1] + 1])}]"


def slice_parts(p: FunctionPrinter, node: ir.Node) -> tuple[list[int], str]:
    """A Slice as the axes to flip and the subscript to apply then, whose steps are positive."""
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
                start = p.smaller(
                    min(start, FAR) if isinstance(start, int) else start, p.size(x, axis) - 1
                )
        items[axis] = _range(start, end, step, size if isinstance(size, int) else FAR)
    return flipped, subscript(rank(x), items)


def _range(start: Size | int, end: Size | int, step: int, size: int) -> str:
    def bound(at: Size | int) -> Size | int:
        return max(-size, min(at, size)) if isinstance(at, int) else at

    first = "" if bound(start) in (0, -size) else bound(start)
    last = "" if bound(end) == size else bound(end)
    return f"{first}:{last}" + (f":{step}" if step > 1 else "")
