"""Pad in every mode, from constant padding, slices and gathers."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import END, Builder
from irconv.core.graph import (
    constant,
    dims,
    ints,
    pad_pairs,
    rank,
    scalar,
)
from irconv.core.shapes.elements import padded_axes
from irconv.passes.decompose.registry import decomposition


@decomposition("Pad")
def pad(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    pads: ir.Value,
    fill: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str,
) -> ir.Value | None:
    if axes is not None and constant(axes) is None:
        return None
    listed = [axis % rank(x) for axis in ints(axes) or range(rank(x))]
    if mode == "constant" and (pairs := pad_pairs(node)) and _crops_within(x, pairs):
        for axis, (before, after) in enumerate(pairs):
            x = b.slice(x, axis, max(-before, 0), min(after, 0) or END)
        return b.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], fill)
    for i, axis in enumerate(listed):
        if axis in padded_axes(node):
            first, last = b.Gather(pads, i), b.Gather(pads, i + len(listed))
            x = _along(b, x, axis, first, last, mode, fill)
    return x


def _crops_within(x: ir.Value, pairs: list[tuple[int, int]]) -> bool:
    """Whether there is a crop, and none reaches into the padding at the other end."""
    crops = [max(-before, 0) + max(-after, 0) for before, after in pairs]
    sized = zip(crops, dims(x), strict=True)
    return any(crops) and all(not isinstance(size, int) or crop <= size for crop, size in sized)


def _along(
    b: Builder,
    x: ir.Value,
    axis: int,
    before: ir.Value,
    after: ir.Value,
    mode: str,
    fill: ir.Value | None,
) -> ir.Value:
    """Pad one axis by gathering the source element for each position of the result."""
    size = b.Squeeze(b.size(x, axis), [0])
    places = b.Range(b.Neg(before), b.Add(size, after), 1)
    if mode == "constant":
        later, is_known = rank(x) - axis - 1, scalar(fill) is not None
        x = b.pad(x, [(0, 1), *[(0, 0)] * later], fill if is_known else None)
        outside = b.Or(b.Less(places, 0), b.GreaterOrEqual(places, size))
        y = b.Gather(x, b.Where(outside, size, places), axis=axis)
        if fill is None or is_known:
            return y
        return b.Where(b.Reshape(outside, [-1, *[1] * later]), b.Reshape(fill, []), y)
    # Negative pads crop first, and the border continues what is left.
    first = b.Max(b.Neg(before), 0)
    places, size = b.Sub(places, first), b.Add(b.Sub(size, first), b.Min(after, 0))
    last = b.Sub(size, 1)
    if mode == "edge":
        places = b.Min(b.Max(places, 0), last)
    elif mode == "wrap":
        places = b.Mod(places, size)
    else:
        places = b.Sub(last, b.Abs(b.Sub(b.Mod(places, b.Max(b.Mul(last, 2), 1)), last)))
    return b.Gather(x, b.Add(places, first), axis=axis)
