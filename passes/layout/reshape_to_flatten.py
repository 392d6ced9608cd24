"""A Reshape that keeps the batch and merges all other axes becomes a Flatten.

    y = Reshape(x: [N, 2, 4, 5], [-1, 40])      ->  y = Flatten(x)

The inferred shapes decide, so `Reshape(x, [-1, 20])` stays.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, required
from irconv.passes.registry import rule_pass

rules = rule_pass("reshape-to-flatten", "A Reshape that flattens becomes a Flatten")


@rules.on("Reshape", "Squeeze")
def flatten(b: Builder, node: ir.Node) -> ir.Value | None:
    before, after = dims(required(node)), dims(node.outputs[0])
    if len(before) > len(after) == 2 and before[0] == after[0] != 0:
        return b.Flatten(node.inputs[0])
    return None
