"""Pooling over regions of interest."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.ops import limits
from irconv.passes.decompose import idioms, sampling
from irconv.passes.decompose.registry import decomposition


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
    table, image = sampling.pixel_table(b, wide), idioms.along(b, images, 0, 3)

    def add_sample(b: Builder, index: ir.Value, result: ir.Value) -> list[ir.Value]:
        which = b.cast(idioms.stack(b, [b.Div(index, columns), b.Mod(index, columns)], 0), wide)
        firsts = b.Add(starts, b.Mul(b.Add(which, 0.5), pitches))
        taps = [_bin_taps(b, x, firsts, spans, axis, bins[axis]) for axis in range(2)]
        terms = sampling.weighted_pixels(b, wide, table, image, taps)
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
) -> sampling.Taps:
    """Taps by region, row and column. Samples over a pixel outside the image count as 0."""
    first, span = (idioms.along(b, b.Gather(v, axis, axis=1), 0, 3) for v in (firsts, spans))
    position = b.Add(first, b.Mul(span, np.arange(count).reshape(count, *[1] * (1 - axis))))
    size = b.cast(b.size(x, axis + 2), position)
    near = b.And(b.GreaterOrEqual(position, -1), b.LessOrEqual(position, size))
    taps = sampling.taps_at(b, b.Min(b.Max(position, 0), b.Sub(size, 1)))
    taps = [(index, b.Where(near, weight, 0)) for index, weight in taps]
    return sampling.inside(b, taps, b.size(x, axis + 2), "border")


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
