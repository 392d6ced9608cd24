"""Keep a gradient finite where the source's is, though ONNX's spelling has an infinite slope.

    y = Sqrt(v), from torch.std                 ->  y = Sqrt(Where(v == 0, 0, v))
    p = Softmax(s); y = Where(IsNaN(p), 0, p)   ->  p = Softmax(Where(s == -inf, -inf, s))

The forward values do not change. The second form is attention with fully masked rows.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import is_ranked, kind, required, walk
from irconv.core.kinks import Kink
from irconv.core.rewriting import attempt
from irconv.passes.registry import Goal, Position, graph_pass


@graph_pass(
    "keep-gradients",
    "Keep gradients finite at zeros and in masked rows, where the source's are",
    required=True,
    applies=lambda goal: goal.trainable and bool(goal.target.trains),
    position=Position.FIRST,
)
def run(model: ir.Model, goal: Goal) -> bool:
    nodes = [node for node in walk(model.graph) if kind(node) in ("Pow", "Softmax", "Sqrt")]
    return bool([node for node in nodes if attempt(model, node, _guarded)])


def _guarded(b: Builder, node: ir.Node) -> ir.Value | None:
    if kind(node) == "Softmax":
        if is_ranked(node) and any(kind(reader) == "IsNaN" for reader in node.successors()):
            return b.like(node, b.stop_gradient_at(required(node), -math.inf))
    elif provenance.kink(node) is Kink.FLAT:
        return b.like(node, b.stop_gradient_at(required(node), 0), *node.inputs[1:])
    return None
