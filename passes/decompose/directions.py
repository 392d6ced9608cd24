"""A bidirectional recurrent operator as two that run forwards, one on the reversed steps."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, operand, required
from irconv.core.ops import recurrent
from irconv.passes.decompose import idioms
from irconv.passes.decompose.registry import remedy

_LENGTHS = 4  # the one input, but for the steps, that has no axis of directions


@remedy(recurrent.MASK_PER_DIRECTION)
def each_direction(b: Builder, node: ir.Node) -> list[ir.Value]:
    lengths = operand(node, _LENGTHS)

    def reversed_(steps: ir.Value) -> ir.Value:
        if lengths is None:
            return idioms.flip(b, steps, 0)
        return b.ReverseSequence(steps, b.Cast(lengths, to=ir.DataType.INT64))

    def run(index: int, steps: ir.Value) -> list[ir.Value]:
        others = [
            x if x is None or place == _LENGTHS else b.slice(x, 0, index, index + 1)
            for place, x in enumerate(node.inputs[1:], 1)
        ]
        names = attribute(node, "activations")
        own = names[: len(names) // 2] if names else None
        return b.multi_like(
            node, len(node.outputs), steps, *others, direction=None, activations=own
        )

    ahead, *states = run(0, required(node))
    back, *others = run(1, reversed_(required(node)))
    back = b.Unsqueeze(reversed_(b.Squeeze(back, [1])), [1])
    lasts = [b.Concat(*pair, axis=0) for pair in zip(states, others, strict=True)]
    return [b.Concat(ahead, back, axis=1), *lasts]
