"""Rewrites the forms of convolution that a target lacks into those that it has."""

from __future__ import annotations

import math

import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import END, Builder
from irconv.core.graph import attribute, dims, is_constant, kind, operand, rank, required
from irconv.core.ops import limits, windows
from irconv.core.ops.windows import Spread, Window
from irconv.core.rewriting import Results
from irconv.passes.decompose import pools
from irconv.passes.decompose.registry import remedy

MOST_BRANCHES = 4  # a transposed convolution with more groups is not split into one layer each


@remedy(limits.EXPLICIT_PADS, limits.UNEVEN_PADS, limits.UNEVEN_BUT_NOT_SAME, limits.WIDE_PADS)
def separate_padding(b: Builder, node: ir.Node) -> ir.Value | None:
    if kind(node) == "ConvTranspose":
        return _separate_crop(b, node)
    if kind(node) != "Conv":
        return pools.separate_padding(b, node)
    x = required(node)
    padded = b.pad(x, pools.padding(b, x, Window.of(node)))
    return b.like(node, padded, *node.inputs[1:], pads=None, auto_pad=None)


def _separate_crop(b: Builder, node: ir.Node) -> ir.Value | None:
    if (crops := Spread.of(node).crops) is None:
        return None
    x, kernel, bias = required(node), required(node, 1), operand(node, 2)
    grows = min(map(min, crops)) < 0  # what is added holds the bias alone
    plain = dict.fromkeys(["auto_pad", "output_padding", "output_shape", "pads"])
    full = b.like(node, x, kernel, None if grows else bias, **plain)
    y = b.pad(full, [(-before, -after) for before, after in crops])
    return b.Add(y, b.Reshape(bias, [-1, *[1] * len(crops)])) if grows and bias else y


@remedy(limits.STRIDE_WITH_DILATION, limits.GROUPS_WITH_UNEQUAL_STRIDES)
def separate_stride(b: Builder, node: ir.Node) -> ir.Value:
    """Convolve densely, then keep every n-th result."""
    x, window = required(node), Window.of(node)
    common, count = 1 if window.is_dilated else math.gcd(*window.strides), window.rank
    padded = b.pad(x, pools.padding(b, x, window))
    y = b.like(node, padded, *node.inputs[1:], pads=None, auto_pad=None, strides=[common] * count)
    steps = [stride // common for stride in window.strides]
    return b.Slice(y, [0] * count, [END] * count, list(range(2, 2 + count)), steps)


@remedy(limits.GROUPS, limits.GROUPS_IN_3D, limits.GROUPS_WITH_COMPUTED_WEIGHTS)
def split_groups(b: Builder, node: ir.Node) -> Results | None:
    x, groups = required(node), attribute(node, "group")
    if kind(node) == "ConvTranspose" and groups > MOST_BRANCHES and rank(x) < 5:
        return as_convolution(b, node)

    def shares(value: ir.Value | None, axis: int) -> list:
        if value is None:
            return [None] * groups
        if axis or not is_constant(value) or provenance.is_whole(value):
            return b.multi("Split", groups, value, axis=axis, num_outputs=groups)
        size = weights.shape_of(value)[0] // groups
        return [weights.take(value, 0, [(i * size, (i + 1) * size)]) for i in range(groups)]

    parts = zip(shares(x, 1), shares(node.inputs[1], 0), shares(operand(node, 2), 0), strict=True)
    return b.Concat(*(b.like(node, *part, group=None) for part in parts), axis=1)


@remedy(limits.DILATION, limits.STRIDE_PAST_KERNEL)
def as_convolution(b: Builder, node: ir.Node) -> ir.Value | None:
    """A ConvTranspose is a Conv, with the kernel mirrored, of its input with zeros in between."""
    if kind(node) != "ConvTranspose" or not windows.has_fixed_kernel(node):
        return None
    x, kernel, spread = required(node), required(node, 1), Spread.of(node)
    groups, (inputs, outputs) = attribute(node, "group", 1), dims(kernel)[:2]
    if spread.crops is None or not isinstance(inputs, int) or not isinstance(outputs, int):
        return None
    spatial = list(range(2, 2 + spread.rank))
    for axis, stride in zip(spatial, spread.strides, strict=True):
        if stride > 1:
            gaps = [(0, stride - 1), *[(0, 0)] * (rank(x) - axis - 1)]
            shape = [*dims(x)[:axis], dims(x)[axis] * stride, *dims(x)[axis + 1 :]]
            own = [*dims(x)[: axis + 1], stride, *dims(x)[axis + 1 :]]
            x = b.reshape(b.pad(b.Unsqueeze(x, [axis + 1]), gaps), shape, own)
    ends = zip(spread.spans, spread.strides, spread.crops, strict=True)
    x = b.pad(x, [(span - 1 - first, span - stride - last) for span, stride, (first, last) in ends])
    kernel = b.Reshape(kernel, [groups, inputs // groups, outputs, -1])
    kernel = b.slice(b.Transpose(kernel, perm=[0, 2, 1, 3]), 3, -1, -END, -1)
    kernel = b.Reshape(kernel, [groups * outputs, inputs // groups, *spread.kernel])
    return b.Conv(x, kernel, operand(node, 2), group=groups, dilations=spread.dilations)
