"""Operators that read a feature map at computed, fractional positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, rank, required, static_shape
from irconv.core.ops import limits
from irconv.core.ops.support import limit
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition

# The pixels that one coordinate draws on, along its axis: (index, weight) for each.
Taps = list[tuple[ir.Value, ir.Value]]
CUBIC = -0.75  # the kernel's slope at a distance of 1


def taps_at(b: Builder, position: ir.Value, mode: str = "linear") -> Taps:
    """The pixels and weights that interpolate at a position, along one axis."""
    if mode == "nearest":
        return [(b.cast(b.Round(position), np.int64), b.constant(1, position))]
    floor = b.Floor(position)
    first, after = b.cast(floor, np.int64), b.Sub(position, floor)
    before = b.Sub(1, after)
    if mode == "linear":
        return [(first, before), (b.Add(first, 1), after)]

    def near(t: ir.Value) -> ir.Value:
        return b.Add(b.Mul(b.Sub(b.Mul(t, CUBIC + 2), CUBIC + 3), b.Mul(t, t)), 1)

    def far(t: ir.Value, rest: ir.Value) -> ir.Value:
        return b.Mul(b.Mul(t, CUBIC), b.Mul(rest, rest))

    factors = far(after, before), near(after), near(before), far(before, after)
    return [(b.Add(first, offset), factor) for offset, factor in enumerate(factors, -1)]


def inside(b: Builder, taps: Taps, size: ir.Value, padding: str, corners: int = 0) -> Taps:
    """Bring each tap's index within an axis of that size, as the padding mode says."""
    last = b.Sub(size, 1)

    def moved(index: ir.Value, weight: ir.Value) -> tuple[ir.Value, ir.Value]:
        if padding == "reflection":
            period = b.Max(b.Mul(last, 2), 1) if corners else b.Mul(size, 2)
            phase = b.Mod(index, period)
            return b.Min(phase, b.Sub(period if corners else b.Sub(period, 1), phase)), weight
        clamped = b.Min(b.Max(index, 0), last)
        if padding == "zeros":
            weight = b.Where(b.Equal(clamped, index), weight, 0)
        return clamped, weight

    return [moved(*tap) for tap in taps]


def pixel_table(b: Builder, x: ir.Value) -> ir.Value:
    """Flatten `x` to one row of channels for each pixel of each image."""
    return b.Flatten(common.move_axis(b, x, 1, -1), axis=rank(x) - 1)


def weighted_pixels(
    b: Builder, x: ir.Value, table: ir.Value, image: ir.Value, taps: Sequence[Taps]
) -> Iterator[ir.Value]:
    """The terms of an interpolation, channels last: one for each choice of a tap on each axis."""
    for choice in itertools.product(*taps):
        row = image
        for axis, (index, _) in enumerate(choice, 2):
            row = b.Add(b.Mul(row, b.size(x, axis)), index)
        weight = functools.reduce(b.Mul, (weight for _, weight in choice))
        yield b.Mul(b.Gather(table, row), b.Unsqueeze(weight, [-1]))


def _interpolate(b: Builder, x: ir.Value, count: int, taps: Sequence[Taps]) -> ir.Value:
    """Sample `x` with taps of rank `count`, whose first axis is the batch."""
    image = common.along(b, common.arange(b, b.size(x, 0)), 0, count)
    return functools.reduce(b.Add, weighted_pixels(b, x, pixel_table(b, x), image, taps))


@decomposition(
    "GridSample",
    unless=[
        limits.attribute_outside("mode", "linear", "nearest", "cubic"),
        limits.attribute_outside("padding_mode", "zeros", "border", "reflection"),
    ],
)
def grid_sample(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    grid: ir.Value,
    *,
    align_corners: int,
    mode: str,
    padding_mode: str,
) -> ir.Value:
    grid, taps = common.upcast_half(b, grid), []
    for axis in range(2, rank(x)):
        shifted = b.Add(b.Gather(grid, rank(x) - 1 - axis, axis=-1), 1)
        size = b.cast(b.size(x, axis), grid)
        if align_corners:
            position = b.Mul(b.Div(shifted, 2), b.Sub(size, 1))
        else:
            position = b.Div(b.Sub(b.Mul(shifted, size), 1), 2)
        own = taps_at(b, position, mode)
        taps.append(inside(b, own, b.size(x, axis), padding_mode, align_corners))
    sampled = _interpolate(b, b.cast(x, grid), rank(x) - 1, taps)
    return b.cast(common.move_axis(b, sampled, -1, 1), x)


@decomposition("AffineGrid", unless=[common.UNRANKED_INPUTS], needs_ranks=False)
def affine_grid(
    b: Builder, node: ir.Node, theta: ir.Value, size: ir.Value, *, align_corners: int
) -> ir.Value | None:
    """ONNX's own function body is not used, since it branches on the rank."""
    if not isinstance(total := dims(size)[0], int):
        return None
    count, wide = total - 2, common.upcast_half(b, theta)
    extents, coordinates = b.slice(size, 0, 2), []
    for axis in reversed(range(count)):
        length = common.element(b, extents, axis)
        from_middle = b.Sub(b.Mul(common.arange(b, length), 2), b.Sub(length, 1))
        span = b.Max(b.Sub(length, 1), 1) if align_corners else length
        line = b.Div(b.cast(from_middle, wide), b.cast(span, wide))
        coordinates.append(b.Expand(common.along(b, line, axis, count), extents))
    points = common.stack(b, [*coordinates, common.full(b, extents, 1, wide)], -1)
    moved = b.MatMul(b.Flatten(points, axis=count), b.transpose(wide, (0, 2, 1)))
    return b.cast(common.reshape(b, moved, b.size(theta, 0), extents, count), theta)


@limit("weights of free size")
def FREE_WEIGHTS(node: ir.Node) -> bool:
    return static_shape(required(node, 1)) is None


@decomposition(
    "DeformConv",
    unless=[common.UNRANKED_INPUTS, FREE_WEIGHTS],
    reads=["kernel_shape"],
    needs_ranks=False,
)
def deformable_conv(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    offset: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> ir.Value:
    """Sample what each element of the kernel sees, then multiply by the weights."""
    filters, depth, *kernel = static_shape(w) or ()
    count, area, spatial = len(kernel), math.prod(kernel), range(2, rank(x))
    batch, places = b.size(x, 0), common.sizes(b, offset, spatial)
    images = b.Mul(batch, offset_group)
    x = common.reshape(b, x, images, depth * group // offset_group, common.sizes(b, x, spatial))
    shifts = common.reshape(b, common.upcast_half(b, offset), images, area, count, places)
    taps = []
    for axis, within in enumerate(np.indices(kernel).reshape(count, area, *[1] * count)):
        start = within * (dilations or [1] * count)[axis] - (pads or [0] * count)[axis]
        steps = b.Mul(common.positions(b, offset, axis + 2), (strides or [1] * count)[axis])
        position = b.Add(b.Gather(shifts, axis, axis=2), b.cast(b.Add(steps, start), shifts))
        taps.append(inside(b, taps_at(b, position), b.size(x, axis + 2), "zeros"))
    seen = b.cast(_interpolate(b, b.cast(x, shifts), count + 2, taps), x)
    seen = common.move_axis(b, seen, -1, 1)
    if mask is not None:
        seen = b.Mul(seen, common.reshape(b, mask, images, 1, area, places))
    columns = common.reshape(b, seen, batch, group, depth * area, common.volume(b, offset, spatial))
    y = b.MatMul(b.Reshape(w, [group, filters // group, depth * area]), columns)
    y = common.reshape(b, y, batch, filters, places)
    return y if bias is None else b.Add(y, common.along(b, bias, 1, rank(y)))
