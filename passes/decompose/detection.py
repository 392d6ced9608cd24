"""Operators of object detectors: pooling over regions of interest, and non-maximum suppression."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.ops import limits
from irconv.passes.decompose import common, sampling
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
    """Each iteration takes one sample in every bin, so memory use stays that of the result."""
    wide, bins = common.upcast_half(b, x), (output_height, output_width)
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
    table, image = sampling.pixel_table(b, wide), common.along(b, images, 0, 3)

    def add_sample(b: Builder, index: ir.Value, result: ir.Value) -> list[ir.Value]:
        which = b.cast(common.stack(b, [b.Div(index, columns), b.Mod(index, columns)], 0), wide)
        firsts = b.Add(starts, b.Mul(b.Add(which, 0.5), pitches))
        taps = [_bin_taps(b, x, firsts, spans, axis, bins[axis]) for axis in range(2)]
        terms = sampling.weighted_pixels(b, wide, table, image, taps)
        combine = b.Add if mode == "avg" else b.Max
        sample = functools.reduce(combine, terms)
        due = b.Less(which, samples)
        is_due = common.along(b, b.And(*(b.Gather(due, i, axis=1) for i in range(2))), 0, 4)
        combined = b.Where(b.Equal(index, 0), sample, combine(result, sample))
        return [b.Where(is_due, combined, result)]

    blank = common.full(b, b.vector(b.size(rois, 0), *bins, b.size(x, 1)), 0, wide)
    [result] = common.loop(b, b.Mul(rows, columns), [blank], add_sample)
    if mode == "avg":
        count = b.Max(b.ReduceProd(samples, [1], keepdims=0), 1)
        result = b.Div(result, common.along(b, count, 0, 4))
    return b.cast(common.move_axis(b, result, -1, 1), x)


def _bin_taps(
    b: Builder, x: ir.Value, firsts: ir.Value, spans: ir.Value, axis: int, count: int
) -> sampling.Taps:
    """Taps by region, row and column. A sample more than a pixel outside the image counts as 0."""
    first, span = (common.along(b, b.Gather(v, axis, axis=1), 0, 3) for v in (firsts, spans))
    position = b.Add(first, b.Mul(span, np.arange(count).reshape(count, *[1] * (1 - axis))))
    size = b.cast(b.size(x, axis + 2), position)
    near = b.And(b.GreaterOrEqual(position, -1), b.LessOrEqual(position, size))
    taps = sampling.taps_at(b, b.Min(b.Max(position, 0), b.Sub(size, 1)))
    taps = [(index, b.Where(near, weight, 0)) for index, weight in taps]
    return sampling.inside(b, taps, b.size(x, axis + 2), "border")


@decomposition("MaxRoiPool", unless=[common.UNRANKED_INPUTS], needs_ranks=False)
def max_roi_pool(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    rois: ir.Value,
    *,
    pooled_shape: list[int],
    spatial_scale: float,
) -> ir.Value:
    rois = common.upcast_half(b, rois)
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
            offsets = b.Sub(b.cast(common.arange(b, b.size(x, axis + 2)), rois), start)
            in_bin = b.And(b.GreaterOrEqual(offsets, low), b.Less(offsets, high))
            lines = b.Unsqueeze(b.transpose(y, [0, 2, 1]), [2])  # the pooled axis ends up last
            y = b.ReduceMax(b.Where(in_bin, lines, -np.inf), [3], keepdims=0)
        return [b.Where(b.Equal(y, -np.inf), 0, y)]

    return common.loop(b, b.size(rois, 0), [], pool)[0]


@decomposition("NonMaxSuppression")
def suppress(
    b: Builder,
    node: ir.Node,
    boxes: ir.Value,
    scores: ir.Value,
    most: ir.Value | None = None,
    overlap: ir.Value | None = None,
    least: ir.Value | None = None,
    *,
    center_point_box: int,
) -> ir.Value:
    """Each iteration picks the best remaining box of every class at once."""
    # One more box, which is never alive, so that there is always a best one.
    boxes, scores = b.pad(boxes, [(0, 1), (0, 0)]), b.pad(scores, [(0, 1)], -np.inf)
    first, second = b.slice(boxes, 2, 0, 2), b.slice(boxes, 2, 2)
    if center_point_box:
        low, high = b.Sub(first, b.Div(second, 2)), b.Add(first, b.Div(second, 2))
    else:
        low, high = b.Min(first, second), b.Max(first, second)
    areas = b.Unsqueeze(b.ReduceProd(b.Sub(high, low), [2], keepdims=0), [1])
    numbers = b.Range(0, b.Squeeze(b.size(scores, 2), [0]), 1)
    threshold = b.constant(0.0) if overlap is None else b.Reshape(overlap, [])

    def step(b: Builder, count: ir.Value, going: ir.Value, alive: ir.Value) -> list[ir.Value]:
        best = b.ArgMax(b.Where(alive, scores, -np.inf), axis=2)
        twice = b.Concat(best, best, axis=2)
        own_low = b.Unsqueeze(b.GatherElements(low, twice, axis=1), [2])
        own_high = b.Unsqueeze(b.GatherElements(high, twice, axis=1), [2])
        ends = b.Min(own_high, b.Unsqueeze(high, [1]))
        sides = b.Sub(ends, b.Max(own_low, b.Unsqueeze(low, [1])))
        shared = b.ReduceProd(b.Max(sides, 0), [3], keepdims=0)
        own = b.ReduceProd(b.Sub(own_high, own_low), [3], keepdims=0)
        covered = b.Greater(b.Div(shared, b.Sub(b.Add(own, areas), shared)), threshold)
        left = b.And(alive, b.Not(b.Or(covered, b.Equal(numbers, best))))
        picked = b.Where(b.GatherElements(alive, best, axis=2), best, -1)
        return [b.ReduceMax(left, keepdims=0), left, b.Squeeze(picked, [2])]

    alive = b.Greater(scores, -np.inf if least is None else b.Reshape(least, []))
    flags = (ir.val(None, ir.DataType.BOOL, shape) for shape in (ir.Shape([]), alive.shape))
    state = [ir.val(None, ir.DataType.INT64, []), *flags]
    most = b.constant(0) if most is None else b.Reshape(most, [])
    _, picks = b.multi("Loop", 2, b.Max(most, 1), True, alive, body=b.subgraph(state, step))
    picks = b.Transpose(picks, perm=[1, 2, 0])
    found = b.Transpose(b.NonZero(b.And(b.GreaterOrEqual(picks, 0), b.Greater(most, 0))))
    return b.Concat(b.slice(found, 1, 0, 2), b.Unsqueeze(b.GatherND(picks, found), [1]), axis=1)
