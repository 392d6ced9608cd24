"""Fuse a Pad of the spatial axes into the convolution or pool that reads it.

    y = Conv(Pad(x, [0,0,1,1, 0,0,1,1]), w)     ->  y = Conv<pads = [1,1,1,1]>(x, w)

An AveragePool must then count its padding. A MaxPool takes zeros only if its data is never
negative, and no pool takes padding that could fill a whole window.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    is_never_negative,
    is_used,
    kind,
    made_by,
    operand,
    pad_pairs,
    required,
    scalar,
)
from irconv.core.ops import windows
from irconv.passes.registry import rule_pass

rules = rule_pass("fuse-pad", "Fuse Pad into convolutions and pools")


@rules.on("Conv", "AveragePool", "MaxPool")
def fuse(b: Builder, node: ir.Node) -> ir.Value | None:
    pad = made_by(node.inputs[0], "Pad")
    if pad is None or required(pad).shape is None or not windows.has_fixed_kernel(node):
        return None
    pairs, window = pad_pairs(pad), windows.Window.of(node)
    if pairs is None or window.pads is None or attribute(pad, "mode", "constant") != "constant":
        return None
    if np.any(pairs[:2]) or np.min(pairs) < 0 or not _is_neutral(pad, node, window):
        return None
    total = np.add(pairs[2:], window.pads)
    if kind(node) != "Conv" and (
        window.ceil_mode or window.is_dilated or (total.max(axis=1) >= window.kernel).any()
    ):
        return None
    counted = {"count_include_pad": 1} if kind(node) == "AveragePool" else {}
    pads = total.T.reshape(-1).tolist()
    return b.like(node, pad.inputs[0], *node.inputs[1:], pads=pads, auto_pad=None, **counted)


def _is_neutral(pad: ir.Node, node: ir.Node, window: windows.Window) -> bool:
    """Whether the Pad's fill value has the same effect as the node's own padding."""
    fill = 0 if operand(pad, 2) is None else scalar(pad.inputs[2])
    if kind(node) == "MaxPool":
        below = fill == -np.inf or (fill == 0 and is_never_negative(required(pad)))
        return below and not any(map(is_used, node.outputs[1:]))
    if kind(node) == "AveragePool" and window.is_padded:
        return fill == 0 and bool(attribute(node, "count_include_pad"))
    return fill == 0
