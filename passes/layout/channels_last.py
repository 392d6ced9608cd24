"""Run convolutions, pools and other spatial operators channels last.

y = Conv(x, w)      ->  y = Transpose(ChannelsLastConv(Transpose(x), w))
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import Builder
from irconv.core.graph import attributes, kind, rank, required
from irconv.core.ops import families, operators
from irconv.passes.registry import Position, rule_pass

rules = rule_pass(
    "channels-last",
    "Run convolutions, pools and other spatial operators channels last",
    required=True,
    applies=lambda goal: goal.target.layout == "last",
    position=Position.AFTER_LEGALISE,
)


@rules.on(*families.SPATIAL)
def to_channels_last(b: Builder, node: ir.Node) -> ir.Value | None:
    x = required(node)
    if rank(x) < 3:
        return None
    last = b.Transpose(x, perm=axes.to_last(rank(x)))
    y = b.op(operators.channels_last_twin(kind(node)), last, *node.inputs[1:], **attributes(node))
    return b.Transpose(y, perm=axes.to_first(rank(x)))
