"""Recognise blocks of pixels that move into the channels or out of them.

y = Reshape(Transpose(Reshape(x, [N, C, 2, 2, H, W]), [0,1,4,2,5,3]), [N, C, 2 H, 2 W])
    ->  y = DepthToSpace<blocksize = 2, mode = "CRD">(x)
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import Dim, dims, made_by, made_only_for, rank, required, transpose_perm
from irconv.core.ops import families
from irconv.core.ops.operators import PIXEL_UNSHUFFLE
from irconv.core.shapes.symbols import expression
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "raise-pixel-shuffle",
    "Recognise pixels that move between space and channels",
    applies=lambda goal: goal.target.layout is not None,
)
# By permutation: the mode, and where the channels are among the three axes that they split into.
_TO_SPACE = {(0, 1, 4, 2, 5, 3): ("CRD", 0), (0, 3, 4, 1, 5, 2): ("DCR", 2)}
_TO_DEPTH = {(0, 1, 3, 5, 2, 4): PIXEL_UNSHUFFLE, (0, 3, 5, 1, 2, 4): "SpaceToDepth"}


def _is_multiple(long: Dim, short: Dim, block: int) -> bool:
    if isinstance(long, int) and long % block:
        return False
    return expression(short) in (expression(long) / block, expression(long) // block)


@rules.on("Reshape")
def blocks(b: Builder, node: ir.Node) -> ir.Value | None:
    """Only the last three sizes of each tensor are compared, since they imply the batch size."""
    y, transpose = node.outputs[0], made_only_for(node.inputs[0], "Transpose")
    if transpose is None or rank(y) != 4 or rank(required(node)) != 6:
        return None
    x = split = required(transpose)
    while len(x.shape or ()) > 4 and (step := made_by(x, *families.RESHAPES)):
        x = required(step)
    if len(x.shape or ()) != 4 or not isinstance(channels := dims(x)[1], int) or not channels:
        return None
    perm, sizes = transpose_perm(transpose), dims(split)
    if not isinstance(block := sizes[3 if perm in _TO_DEPTH else 2], int) or block < 2:
        return None
    if perm in _TO_SPACE:
        (mode, place), depth = _TO_SPACE[perm], channels // block**2
        parts = [block, block]
        parts.insert(place, depth)
        spread = depth, *(size * block for size in dims(x)[2:])
        if sizes[1:] == (*parts, *dims(x)[2:]) and dims(y)[1:] == spread:
            fits = depth * block**2 == channels
            return b.DepthToSpace(x, blocksize=block, mode=mode) if fits else None
    elif perm in _TO_DEPTH and sizes[1::2] == (channels, block, block):
        pairs = zip(dims(x)[2:], sizes[2::2], strict=True)
        fits = all(_is_multiple(long, short, block) for long, short in pairs)
        if fits and dims(y)[1:] == (channels * block**2, *sizes[2::2]):
            own = channels if _TO_DEPTH[perm] == PIXEL_UNSHUFFLE else None
            return b.op(_TO_DEPTH[perm], x, blocksize=block, channels=own)
    return None
