"""A pointwise convolution with its channels last becomes Linear, which is faster in Keras.

    y = ChannelsLastConv(x, w: (outputs, inputs, 1, 1), b)  ->  y = Linear(x, w, b)

Either all of a model's pointwise convolutions change or none does, so that blocks stay alike. None
changes if one has a stride or groups, or if they are too few to matter.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import weights
from irconv.core.builder import Builder
from irconv.core.graph import attribute, is_constant, kind, made_by, operand, present, required
from irconv.core.ops.operators import LINEAR, channels_last_twin
from irconv.core.ops.windows import Window
from irconv.core.rewriting import attempt
from irconv.passes.registry import Goal, Position, graph_pass

FEWEST = 16
_CONV = channels_last_twin("Conv")


@graph_pass(
    "pointwise-to-dense",
    "A Keras model's many pointwise convolutions become Dense layers, which run faster",
    applies=lambda goal: not goal.trainable,
    opt_in=True,
    position=Position.AFTER_LEGALISE,
)
def run(model: ir.Model, goal: Goal) -> bool:
    convolutions = (node for node in model.graph if kind(node) == _CONV)
    pointwise = [n for n in convolutions if max(Window.of(n).kernel) == 1 and not _is_separable(n)]
    if len(pointwise) < FEWEST or not all(map(_is_plain, pointwise)):
        return False
    for node in pointwise:
        attempt(model, node, _linear)
    return True


def _is_separable(node: ir.Node) -> bool:
    """Whether the node forms a separable convolution with the depthwise one before it."""
    before = made_by(node.inputs[0], _CONV)
    return before is not None and attribute(before, "group", 1) > 1 and not operand(before, 2)


def _is_plain(node: ir.Node) -> bool:
    window = Window.of(node)
    is_stored = all(map(is_constant, present(node)[1:])) and attribute(node, "group", 1) == 1
    return is_stored and not (window.is_strided or window.is_padded)


def _linear(b: Builder, node: ir.Node) -> ir.Value:
    kernel = required(node, 1)
    matrix = weights.reshape(kernel, weights.shape_of(kernel)[:2])
    return b.op(LINEAR, node.inputs[0], matrix, operand(node, 2))
