"""Operators that move blocks of pixels into the channels and back."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import attribute, dims, is_constant, kind, made_only_for, present, required
from irconv.core.ops import limits
from irconv.core.ops.operators import PIXEL_UNSHUFFLE, interleaving
from irconv.passes.decompose.registry import decomposition, remedy


@decomposition("DepthToSpace")
def depth_to_space(
    b: Builder, node: ir.Node, x: ir.Value, *, blocksize: int, mode: str
) -> ir.Value:
    batch, channels, height, width = (b.size(x, axis) for axis in range(4))
    depth, block = b.Div(channels, blocksize**2), [blocksize] * 2
    split = [block, depth] if mode == "DCR" else [depth, block]
    perm = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    x = b.Transpose(b.Reshape(x, b.vector(batch, *split, height, width)), perm=perm)
    return b.Reshape(x, b.vector(batch, depth, b.Mul(height, blocksize), b.Mul(width, blocksize)))


@decomposition("SpaceToDepth")
def space_to_depth(
    b: Builder, node: ir.Node, x: ir.Value, *, blocksize: int, mode: str = "DCR"
) -> ir.Value:
    batch, channels = b.size(x, 0), b.size(x, 1)
    height, width = (b.Div(b.size(x, axis), blocksize) for axis in (2, 3))
    x = b.Reshape(x, b.vector(batch, channels, height, blocksize, width, blocksize))
    x = b.Transpose(x, perm=[0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return b.Reshape(x, b.vector(batch, b.Mul(channels, blocksize**2), height, width))


@remedy(limits.DEPTH_FIRST, limits.DEPTH_LAST)
def other_order(b: Builder, node: ir.Node) -> ir.Value | None:
    """Use the operator's other mode, and reorder the channels to match."""
    x, block = required(node), attribute(node, "blocksize")
    channels, is_first = dims(x)[1], limits.DEPTH_FIRST.applies(node)
    if not isinstance(channels, int) or not channels:
        return None
    if kind(node) == "DepthToSpace":
        counts = block**2, channels // block**2
        order = interleaving(*counts[:: 1 if is_first else -1])
        return b.like(node, _reordered(b, x, order), mode="CRD" if is_first else "DCR")
    y = b.op(PIXEL_UNSHUFFLE, x, blocksize=block, channels=channels)
    return b.Gather(y, interleaving(channels, block**2), axis=1) if is_first else y


def _reordered(b: Builder, x: ir.Value, order: list[int]) -> ir.Value:
    """Reorder the channels, at no cost in the weights if a convolution makes them."""
    conv = made_only_for(x, "Conv")
    if conv and attribute(conv, "group", 1) == 1 and all(map(_can_reorder, present(conv)[1:])):
        ranges = [(index, index + 1) for index in order]
        reordered = (weights.take(w, 0, ranges) for w in present(conv)[1:])
        return b.like(conv, conv.inputs[0], *reordered)
    return b.Gather(x, order, axis=1)


def _can_reorder(weight: ir.Value) -> bool:
    """A reordered copy of a tied weight would train separately from it."""
    return is_constant(weight) and not (provenance.is_whole(weight) and weight.consumers()[1:])
