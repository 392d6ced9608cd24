"""Resize in every form, one axis at a time: each result is a weighted sum of gathered pixels.

Positions are computed in float32 and in onnxruntime's order, so that ties round the same way.
Where the sizes are fixed, all of it folds into constant indices and weights.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, dims, dtype, is_float, rank, required, scalar
from irconv.core.ops import resizing
from irconv.passes.decompose.registry import decomposition

TIE = 1e-6  # onnxruntime takes a position this close to a half for one


@dataclass(frozen=True)
class _Axis:
    """One resized axis. The sizes are int64 scalars. The later fields are float32, so may round."""

    index: int
    old_size: ir.Value
    new_size: ir.Value
    before: ir.Value
    after: ir.Value
    scale: ir.Value
    region: tuple[ir.Value, ir.Value] | None


@decomposition("Resize", reads=resizing.ATTRIBUTES)
def resize(b: Builder, node: ir.Node, x: ir.Value, *how: ir.Value | None, mode: str) -> ir.Value:
    y = x if is_float(x) or mode == "nearest" else b.cast(x, np.float32)
    outside = []
    for axis in _axes(b, node):
        positions = _positions(b, node, axis)
        along = [-1, *[1] * (rank(x) - axis.index - 1)]
        if axis.region is not None:
            beyond = b.Or(b.Less(positions, 0), b.Greater(positions, b.Sub(axis.before, 1)))
            outside.append(b.Reshape(beyond, along))
        if mode == "nearest":
            y = b.Gather(y, _indices(b, _rounded(b, node, positions), axis), axis=axis.index)
        else:
            y = _interpolated(b, node, y, axis, positions, along)
    for beyond in outside:
        y = b.Where(beyond, attribute(node, "extrapolation_value", 0.0), y)
    return b.cast(y, x)


def _axes(b: Builder, node: ir.Node) -> list[_Axis]:
    """The axes that the node changes."""
    x, listed = required(node), resizing.listed_axes(node)
    roi, scales, sizes = (resizing.given(node, index) for index in (1, 2, 3))
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")

    def item(vector: ir.Value | None, index: int) -> ir.Value:
        return b.cast(b.Gather(vector, index), np.float32)

    before = [item(b.size(x, axis), 0) for axis in listed]
    if sizes is None:
        ratios = [item(scales, i) for i in range(len(listed))]
        after = [b.Floor(b.Mul(size, ratio)) for size, ratio in zip(before, ratios, strict=True)]
    else:
        after = [item(sizes, i) for i in range(len(listed))]
        ratios = [b.Div(new, old) for old, new in zip(before, after, strict=True)]
        if policy != "stretch":
            ratios = [b.op("Min" if policy == "not_larger" else "Max", *ratios)] * len(listed)
            after = [b.Floor(b.Add(b.Mul(size, ratios[0]), 0.5)) for size in before]
    stretches = sizes is not None and policy == "stretch"
    found = []
    for i, axis in enumerate(listed):
        region = (item(roi, i), item(roi, i + len(listed))) if crops and roi else None
        whole = region is None or tuple(map(scalar, region)) == (0, 1)
        same = scalar(ratios[i]) == 1 or (sizes and dims(x)[axis] == dims(node.outputs[0])[axis])
        if not (whole and same):
            old = b.Gather(b.size(x, axis), 0)
            new = b.Gather(sizes, i) if stretches else b.cast(after[i], np.int64)
            found.append(_Axis(axis, old, new, before[i], after[i], ratios[i], region))
    return found


def _positions(b: Builder, node: ir.Node, axis: _Axis) -> ir.Value:
    """Where in the input each element of the output lies."""
    how = attribute(node, "coordinate_transformation_mode", "half_pixel")
    places = b.cast(b.Range(0, axis.new_size, 1), np.float32)
    extent, steps = b.Sub(axis.before, 1), b.Max(b.Sub(axis.after, 1), 1)
    if how == "asymmetric":
        return b.Div(places, axis.scale)
    if how in ("align_corners", "tf_crop_and_resize"):
        if axis.region is None:
            return b.Div(b.Mul(places, extent), steps)
        start, end = axis.region
        spread = b.Div(b.Mul(b.Mul(places, b.Sub(end, start)), extent), steps)
        middle = b.Mul(b.Mul(b.Add(start, end), 0.5), extent)
        return b.Where(b.Greater(axis.after, 1), b.Add(b.Mul(start, extent), spread), middle)
    centres = b.Div(b.Add(places, 0.5), axis.scale)
    if how == "tf_half_pixel_for_nn":
        return centres
    if how == "half_pixel_symmetric":
        kept = b.Div(axis.after, b.Mul(axis.scale, axis.before))
        centres = b.Add(b.Mul(b.Div(axis.before, 2), b.Sub(1, kept)), centres)
    positions = b.Sub(centres, 0.5)
    if how == "pytorch_half_pixel":
        return b.Where(b.Greater(axis.after, 1), positions, 0)
    return positions


def _rounded(b: Builder, node: ir.Node, positions: ir.Value) -> ir.Value:
    how = attribute(node, "nearest_mode", "round_prefer_floor")
    if how in ("floor", "ceil"):
        return b.op(how.capitalize(), positions)
    below = b.Floor(positions)
    past_half = b.Sub(b.Sub(positions, below), 0.5)
    is_ceil = how == "round_prefer_ceil"
    up = b.GreaterOrEqual(past_half, -TIE) if is_ceil else b.Greater(past_half, TIE)
    return b.Add(below, b.cast(up, below))


def _indices(b: Builder, places: ir.Value, axis: _Axis) -> ir.Value:
    return b.Min(b.Max(b.cast(places, np.int64), 0), b.Sub(axis.old_size, 1))


def _interpolated(
    b: Builder, node: ir.Node, x: ir.Value, axis: _Axis, positions: ir.Value, along: list[int]
) -> ir.Value:
    cubic, smooth = attribute(node, "mode") == "cubic", attribute(node, "antialias")
    radius, excludes = 2 if cubic else 1, attribute(node, "exclude_outside")
    narrowing = b.Min(axis.scale, 1) if smooth else b.constant(1.0)  # shrinking widens the filter
    reach = b.Ceil(b.Div(radius, narrowing))
    first, stop = b.cast(b.Sub(1, reach), np.int64), b.cast(b.Add(reach, 1), np.int64)
    offsets = b.cast(b.Range(first, stop, 1), reach)
    positions = b.Unsqueeze(positions, [1])
    places = b.Add(b.Floor(positions), offsets)
    distance = b.Abs(b.Mul(b.Sub(places, positions), narrowing))
    if cubic:
        factors = _cubic(b, distance, attribute(node, "cubic_coeff_a", -0.75))
    else:
        factors = b.Max(b.Sub(1, distance), 0)
    if excludes:
        factors = b.Where(
            b.And(b.GreaterOrEqual(places, 0), b.Less(places, axis.before)), factors, 0
        )
    if excludes or smooth:
        factors = b.Div(factors, b.ReduceSum(factors, [1]))
    indices, factors = _indices(b, places, axis), b.cast(factors, dtype(x))
    if smooth:
        factors = b.Reshape(factors, b.vector(b.Shape(factors), along[1:]))
        terms = b.Mul(b.Gather(x, indices, axis=axis.index), factors)
        return b.ReduceSum(terms, [axis.index + 1], keepdims=0)
    taps = []
    for i in range(2 * radius):
        pixels = b.Gather(x, b.Gather(indices, i, axis=1), axis=axis.index)
        taps.append(b.Mul(pixels, b.Reshape(b.Gather(factors, i, axis=1), along)))
    return functools.reduce(b.Add, taps)


def _cubic(b: Builder, distance: ir.Value, a: float) -> ir.Value:
    """Keys' cubic convolution kernel."""

    def polynomial(*coefficients: float) -> ir.Value:
        total = b.constant(coefficients[0], distance)
        for coefficient in coefficients[1:]:
            total = b.Add(b.Mul(total, distance), coefficient)
        return total

    far = b.Where(b.Less(distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return b.Where(b.LessOrEqual(distance, 1), polynomial(a + 2, -(a + 3), 0, 1), far)
