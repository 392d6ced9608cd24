"""Operators whose older meaning takes other nodes, or shapes and types, to express today."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, constant, present, required
from irconv.core.rewriting import Rule
from irconv.passes.enter.changes import Changes

REWRITES: Changes[Rule] = Changes()


@REWRITES.on("Clip", before=11)
def _clip(b: Builder, node: ir.Node) -> ir.Value:
    return b.Clip(required(node), attribute(node, "min"), attribute(node, "max"))


@REWRITES.on("Pad", before=11)
def _pad_value(b: Builder, node: ir.Node) -> ir.Value:
    return b.like(node, *node.inputs, attribute(node, "value") or None, value=None)


@REWRITES.on("Softmax", "LogSoftmax", "Hardmax", before=13)
def _over_all_later_axes(b: Builder, node: ir.Node) -> ir.Value:
    x, axis = required(node), attribute(node, "axis", 1)
    if axis == -1:
        return b.like(node, x)
    if x.shape is not None:
        long = [index for index in range(len(x.shape))[axis:] if x.shape[index] != 1]
        if len(long) <= 1:
            return b.like(node, x, axis=long[0] if long else axis)
    return b.Reshape(b.like(node, b.Flatten(x, axis=axis), axis=1), b.Shape(x))


@REWRITES.on("BatchNormalization", before=9)
def _per_element(b: Builder, node: ir.Node) -> ir.Value | None:
    """With `spatial=0` there are statistics for each element of a sample."""
    spatial = node.attributes.pop("spatial", None)
    x, scale, bias, mean, variance = present(node)
    if spatial is None or spatial.value or (x.shape is not None and len(x.shape) == 2):
        return None
    factor = b.Div(scale, b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5))))
    return b.Add(b.Mul(b.Sub(x, mean), factor), bias)


@REWRITES.on("GroupNormalization", before=21)
def _per_group(b: Builder, node: ir.Node) -> ir.Value:
    """There was a scale and a bias for each group. Now there is one for each channel."""
    x, *parameters = present(node)
    channels = b.Shape(x, start=1, end=2)
    shape = b.vector(1, b.Div(channels, attribute(node, "num_groups")))
    spread = [b.Reshape(b.Expand(b.Unsqueeze(each, [1]), shape), [-1]) for each in parameters]
    return b.like(node, x, *spread)


@REWRITES.on("Resize", before=11)
def _rounding_by_scale(b: Builder, node: ir.Node) -> ir.Value | None:
    """The first Resize rounds up along an axis that shrinks, and down along any other."""
    x, scales = required(node), required(node, 2)
    known = constant(scales)
    if attribute(node, "mode") != "nearest" or (known is not None and known.min() >= 1):
        return None
    shrunk = b.like(node, x, None, b.Min(scales, 1), nearest_mode="ceil")
    if known is not None and known.max() <= 1:
        return shrunk
    return b.like(node, shrunk, None, b.Max(scales, 1))
