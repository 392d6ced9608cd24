"""Moving blocks of pixels into channels and back."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.passes.decompose.registry import decomposition


@decomposition("DepthToSpace")
def depth_to_space(
    b: Builder, node: ir.Node, x: ir.Value, *, blocksize: int, mode: str
) -> ir.Value:
    batch, channels, height, width = (b.size(x, axis) for axis in range(4))
    depth, block = b.Div(channels, blocksize**2), [blocksize] * 2
    split, perm = (
        ([block, depth], [0, 3, 4, 1, 5, 2])
        if mode == "DCR"
        else ([depth, block], [0, 1, 4, 2, 5, 3])
    )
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
