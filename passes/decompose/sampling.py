"""Operators that read a feature map at computed, fractional positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import limits
from irconv.core.builder import Builder
from irconv.core.graph import rank, required, static_shape
from irconv.core.support import limit
from irconv.passes.decompose import idioms
from irconv.passes.decompose.registry import decomposition

# The pixels that one coordinate draws on, along its axis: (index, weight) for each.
Taps = list[tuple[ir.Value, ir.Value]]
CUBIC = -0.75  # the kernel's slope at a distance of 1


def _taps(b: Builder, position: ir.Value, mode: str = "linear") -> Taps:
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


def _inside(b: Builder, taps: Taps, size: ir.Value, padding: str, corners: int = 0) -> Taps:
    """The same taps, with every index within an axis of that size."""
    last = b.Sub(size, 1)

    def moved(index: ir.Value, weight: ir.Value) -> tuple[ir.Value, ir.Value]:
        if padding == "reflection":
            period = b.Max(b.Mul(last, 2), 1) if corners else b.Mul(size, 2)
            phase = b.Mod(index, period)
            return b.Min(phase, b.Sub(period if corners else b.Sub(period, 1), phase)), weight
        clamped = b.Min(b.Max(index, 0), last)
        return clamped, b.Where(
            b.Equal(clamped, index), weight, 0
        ) if padding == "zeros" else weight

    return [moved(*tap) for tap in taps]


def _pixel_table(b: Builder, x: ir.Value) -> ir.Value:
    """One row of channels for each pixel of each image."""
    return b.Flatten(idioms.move_axis(b, x, 1, -1), axis=rank(x) - 1)


def _weighted_pixels(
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
    """Taps with `count` axes, of which the first is the batch."""
    image = idioms.along(b, idioms.arange(b, b.size(x, 0)), 0, count)
    return functools.reduce(b.Add, _weighted_pixels(b, x, _pixel_table(b, x), image, taps))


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
    grid, taps = idioms.at_least_single(b, grid), []
    for axis in range(2, rank(x)):
        shifted = b.Add(b.Gather(grid, rank(x) - 1 - axis, axis=-1), 1)
        size = b.cast(b.size(x, axis), grid)
        if align_corners:
            position = b.Mul(b.Div(shifted, 2), b.Sub(size, 1))
        else:
            position = b.Div(b.Sub(b.Mul(shifted, size), 1), 2)
        own = _taps(b, position, mode)
        taps.append(_inside(b, own, b.size(x, axis), padding_mode, align_corners))
    sampled = _interpolate(b, b.cast(x, grid), rank(x) - 1, taps)
    return b.cast(idioms.move_axis(b, sampled, -1, 1), x)


@limit("weights of free size")
def FREE_WEIGHTS(node: ir.Node) -> bool:
    return static_shape(required(node, 1)) is None


@decomposition(
    "DeformConv",
    unless=[idioms.UNRANKED_INPUTS, FREE_WEIGHTS],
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
    batch, places = b.size(x, 0), idioms.sizes(b, offset, spatial)
    images = b.Mul(batch, offset_group)
    x = idioms.reshape(b, x, images, depth * group // offset_group, idioms.sizes(b, x, spatial))
    shifts = idioms.reshape(b, idioms.at_least_single(b, offset), images, area, count, places)
    taps = []
    for axis, within in enumerate(np.indices(kernel).reshape(count, area, *[1] * count)):
        start = within * (dilations or [1] * count)[axis] - (pads or [0] * count)[axis]
        steps = b.Mul(idioms.positions(b, offset, axis + 2), (strides or [1] * count)[axis])
        position = b.Add(b.Gather(shifts, axis, axis=2), b.cast(b.Add(steps, start), shifts))
        taps.append(_inside(b, _taps(b, position), b.size(x, axis + 2), "zeros"))
    seen = b.cast(_interpolate(b, b.cast(x, shifts), count + 2, taps), x)
    seen = idioms.move_axis(b, seen, -1, 1)
    if mask is not None:
        seen = b.Mul(seen, idioms.reshape(b, mask, images, 1, area, places))
    columns = idioms.reshape(b, seen, batch, group, depth * area, idioms.volume(b, offset, spatial))
    y = b.MatMul(b.Reshape(w, [group, filters // group, depth * area]), columns)
    y = idioms.reshape(b, y, batch, filters, places)
    return y if bias is None else b.Add(y, idioms.along(b, bias, 1, rank(y)))


@decomposition(
    "RoiAlign",
    unless=[
        limits.attribute_outside("mode", "avg", "max"),
        limits.attribute_outside(
            "coordinate_transformation_mode", "half_pixel", "output_half_pixel"
        ),
    ],
)
def roi_align(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    rois: ir.Value,
    images: ir.Value,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> ir.Value:
    """A loop takes one sample in every bin at a time, so that memory stays that of the result."""
    wide, bins = idioms.at_least_single(b, x), (output_height, output_width)
    centred = coordinate_transformation_mode == "half_pixel"
    corners = b.Sub(b.Mul(b.cast(rois, wide), spatial_scale), 0.5 * centred)
    starts = b.Gather(corners, [1, 0], axis=1)
    extents = b.Sub(b.Gather(corners, [3, 2], axis=1), starts)
    spans = b.Div(extents if centred else b.Max(extents, 1), list(bins))
    if sampling_ratio:
        samples = b.constant([[sampling_ratio] * 2], wide)
    else:
        samples = b.Max(b.Ceil(spans), 0)
    most = b.cast(b.ReduceMax(b.pad(samples, [(0, 1), (0, 0)], 1), [0], keepdims=0), np.int64)
    rows, columns = b.Gather(most, 0), b.Gather(most, 1)
    pitches = b.Div(spans, b.Max(samples, 1))
    table, image = _pixel_table(b, wide), idioms.along(b, images, 0, 3)

    def add_sample(b: Builder, index: ir.Value, result: ir.Value) -> list[ir.Value]:
        which = b.cast(idioms.stack(b, [b.Div(index, columns), b.Mod(index, columns)], 0), wide)
        firsts = b.Add(starts, b.Mul(b.Add(which, 0.5), pitches))
        taps = [_bin_taps(b, x, firsts, spans, axis, bins[axis]) for axis in range(2)]
        terms = _weighted_pixels(b, wide, table, image, taps)
        combine = b.Add if mode == "avg" else b.Max
        sample = functools.reduce(combine, terms)
        due = b.Less(which, samples)
        is_due = idioms.along(b, b.And(*(b.Gather(due, i, axis=1) for i in range(2))), 0, 4)
        combined = b.Where(b.Equal(index, 0), sample, combine(result, sample))
        return [b.Where(is_due, combined, result)]

    blank = idioms.full(b, b.vector(b.size(rois, 0), *bins, b.size(x, 1)), 0, wide)
    [result] = idioms.loop(b, b.Mul(rows, columns), [blank], add_sample)
    if mode == "avg":
        result = b.Div(
            result, idioms.along(b, b.Max(b.ReduceProd(samples, [1], keepdims=0), 1), 0, 4)
        )
    return b.cast(idioms.move_axis(b, result, -1, 1), x)


def _bin_taps(
    b: Builder, x: ir.Value, firsts: ir.Value, spans: ir.Value, axis: int, count: int
) -> Taps:
    """Taps by region, row and column. Samples over a pixel outside the image count as 0."""
    first, span = (idioms.along(b, b.Gather(v, axis, axis=1), 0, 3) for v in (firsts, spans))
    position = b.Add(first, b.Mul(span, np.arange(count).reshape(count, *[1] * (1 - axis))))
    size = b.cast(b.size(x, axis + 2), position)
    near = b.And(b.GreaterOrEqual(position, -1), b.LessOrEqual(position, size))
    taps = _taps(b, b.Min(b.Max(position, 0), b.Sub(size, 1)))
    taps = [(index, b.Where(near, weight, 0)) for index, weight in taps]
    return _inside(b, taps, b.size(x, axis + 2), "border")


@decomposition("MaxRoiPool", unless=[idioms.UNRANKED_INPUTS], needs_ranks=False)
def max_roi_pool(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    rois: ir.Value,
    *,
    pooled_shape: list[int],
    spatial_scale: float,
) -> ir.Value:
    rois = idioms.at_least_single(b, rois)
    scaled = b.Mul(b.slice(rois, 1, 1), spatial_scale)
    corners = b.Mul(b.Sign(scaled), b.Floor(b.Add(b.Abs(scaled), 0.5)))  # halves round outwards
    images = b.cast(b.Gather(rois, 0, axis=1), np.int64)

    def pool(b: Builder, index: ir.Value) -> list[ir.Value]:
        corner, y = b.Gather(corners, index), b.Gather(x, b.Gather(images, index))
        for axis, count in enumerate(pooled_shape):
            start, end = b.Gather(corner, 1 - axis), b.Gather(corner, 3 - axis)
            span = b.Div(b.Max(b.Add(b.Sub(end, start), 1), 1), count)
            low = b.Floor(b.Mul(span, np.arange(count)[:, None]))
            high = b.Ceil(b.Mul(span, np.arange(1, count + 1)[:, None]))
            offsets = b.Sub(b.cast(idioms.arange(b, b.size(x, axis + 2)), rois), start)
            in_bin = b.And(b.GreaterOrEqual(offsets, low), b.Less(offsets, high))
            lines = b.Unsqueeze(b.transpose(y, [0, 2, 1]), [2])  # the pooled axis ends up last
            y = b.ReduceMax(b.Where(in_bin, lines, -np.inf), [3], keepdims=0)
        return [b.Where(b.Equal(y, -np.inf), 0, y)]

    return idioms.loop(b, b.size(rois, 0), [], pool)[0]
