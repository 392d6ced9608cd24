"""irconv's own operators, for a target that lacks them or has them in another form."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, is_float, operand, present, rank, required
from irconv.core.ops import limits, operators
from irconv.core.training import Training
from irconv.passes.decompose.registry import decomposition, remedy


def spell_out(b: Builder, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
    """Replace one of irconv's operators by the expansion that defines it."""
    return operators.spell_out(b, node)


for _name, _definition in operators.DEFINITIONS.items():
    if _definition.family != "training":  # its expansion would lose what it does in training
        decomposition(_name, reads=_definition.attributes)(spell_out)


@remedy(limits.HEADS_FIRST)
def length_first(b: Builder, node: ir.Node) -> ir.Value:
    """Move the length ahead of the heads. The Transposes cancel those that split the heads."""
    tensors, mask = present(node)[:3], operand(node, 3)
    single, swap = rank(tensors[0]) == 3, operators.SWAP_HEADS
    if mask is not None and rank(mask) < 4:
        mask = b.Unsqueeze(mask, [0, 1] if rank(mask) == 2 else [int(single)])
    moved = [b.Unsqueeze(x, [2]) if single else b.transpose(x, swap) for x in tensors]
    y = b.like(node, *moved, mask, length_first=1)
    return b.Squeeze(y, [2]) if single else b.transpose(y, swap)


@remedy(limits.FULLY_MASKED_ROWS, limits.NAN_ROWS)
def fill_fully_masked_rows(b: Builder, node: ir.Node) -> ir.Value:
    mask = required(node, 3)
    highest = b.ReduceMax(mask, [-1])
    is_open = b.Greater(highest, -np.inf) if is_float(mask) else highest
    inputs = list(node.inputs)
    if is_float(mask) and Training.of(b.model).is_declared:
        inputs[3] = b.Where(is_open, mask, 0)  # a row of NaN would spoil the gradients
    if attribute(node, "length_first"):
        is_open = b.transpose(is_open, operators.SWAP_HEADS)
    fill = 0 if attribute(node, "fully_masked_rows") == "zero" else np.nan
    return b.Where(is_open, b.like(node, *inputs, fully_masked_rows=None), fill)
