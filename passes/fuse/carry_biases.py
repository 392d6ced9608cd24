"""Carry a convolution's bias into those of the convolutions that read it.

    a = Conv(x, w, b); y = Conv(a + s, v, c)    ->  a = Conv(x, w); y = Conv(a + s, v, c + v b)

Keras takes about as long to add a bias as to convolve a small image. This saves one bias in each
linear bottleneck. The tensors in between then lack the bias, so they are no longer the source's.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import (
    array,
    attribute,
    dtype,
    is_constant,
    is_ranked,
    kind,
    operand,
    present,
    required,
)
from irconv.core.ops import windows
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "carry-biases",
    "Move a linear bottleneck's bias into the next convolution, for Keras",
    applies=lambda goal: not goal.trainable,
    opt_in=True,
)
LARGEST = 100  # a larger bias may be there to cancel a large mean


def _has_fixed_bias(node: ir.Node) -> bool:
    fixed = operand(node, 2) is not None and all(map(is_constant, present(node)[1:]))
    return kind(node) == "Conv" and fixed and is_ranked(node)


def _paths_of_bias(start: ir.Value) -> tuple[list[ir.Value], list[ir.Node]] | None:
    """The tensors that each include the bias once, and the convolutions where they end."""
    holders, ends = [start], []
    for value in holders:
        if value.is_graph_output():
            return None
        for node, _ in value.uses():
            y = node.outputs[0]
            if kind(node) == "Add" and y.shape == start.shape and y not in holders:
                holders.append(y)
            elif _has_fixed_bias(node) and attribute(node, "group", 1) == 1:
                ends.append(node)
            else:
                return None
    padded = any(windows.Window.of(node).is_padded for node in ends)
    return None if padded or not ends else (holders, ends)


@rules.on("Conv")
def carry(b: Builder, node: ir.Node) -> ir.Value | None:
    if not _has_fixed_bias(node) or (reach := _paths_of_bias(node.outputs[0])) is None:
        return None
    bias = required(node, 2)
    if dtypes.is_half(dtype(bias)) or not (np.abs(array(bias)) < LARGEST).all():
        return None
    for end in reach[1]:
        kernel = array(required(end, 1))
        gain = kernel.reshape(*kernel.shape[:2], -1).sum(2, np.float64) @ array(bias)
        total = weights.combine(required(end, 2), [bias], gain.__add__)
        end.replace_input_with(2, b.adopt(total))
    for value in reach[0]:
        provenance.disown(value)
    return b.like(node, *node.inputs[:2])
