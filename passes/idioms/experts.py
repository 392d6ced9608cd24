"""Recognise experts that each multiply their own rows, and keep their weights in one tensor.

    a, b = Split(x, sizes); y = Concat(MatMul(a, Gather(w, 0)), MatMul(b, Gather(w, 1)))
        ->  y = GroupedLinear(x, transpose(w), sizes)

It runs before constants are folded, which would cut the weights into one tensor for each expert.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import weights
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    is_tensor,
    made_by,
    made_only_for,
    operand,
    present,
    rank,
    required,
    scalar,
    static_shape,
    transpose_perm,
)
from irconv.core.ops.operators import GROUPED_LINEAR
from irconv.passes.registry import rule_pass

rules = rule_pass("raise-experts", "Recognise experts that each multiply their own rows")
_SWAP = 0, 2, 1


@rules.on("Concat")
def grouped_products(b: Builder, node: ir.Node) -> ir.Value | None:
    products = [made_only_for(part, "MatMul", "Gemm") for part in present(node)]
    splits = {product and _split(required(product), i) for i, product in enumerate(products)}
    if len(splits) != 1 or (split := splits.pop()) is None:
        return None
    x, sizes = required(split), operand(split, 1)
    if sizes is None or is_constant(sizes):
        return None
    count = (len(split.outputs),) if split.op_type == "Split" else static_shape(sizes)
    if count != (len(products),):
        return None
    if not is_tensor(x) or rank(x) != 2 or not is_float(x):
        return None
    if any(attribute(item, "axis", 0) % 2 for item in (node, split)):
        return None
    found = {_stack(product, i) if product else None for i, product in enumerate(products)}
    if len(found) != 1 or (stack := found.pop()) is None or dims(stack[0])[0] != len(products):
        return None
    weight, is_output_first = stack
    if (swap := made_by(weight, "Transpose")) and transpose_perm(swap) == _SWAP:
        weight, is_output_first = required(swap), not is_output_first
    if not is_output_first:
        is_stored = is_constant(weight)
        weight = weights.transpose(weight, _SWAP) if is_stored else b.transpose(weight, _SWAP)
    return b.op(GROUPED_LINEAR, x, weight, sizes)


def _split(part: ir.Value, index: int) -> ir.Node | None:
    """The node that splits a tensor, if this is its part number `index`."""
    if item := made_by(part, "SequenceAt"):
        is_in_order = scalar(item.inputs[1]) == index
        return made_by(item.inputs[0], "SplitToSequence") if is_in_order else None
    return made_by(part, "Split") if part.index() == index else None


def _stack(product: ir.Node, index: int) -> tuple[ir.Value, bool] | None:
    """The tensor whose matrix `index` the product takes, and whether it takes it transposed."""
    if operand(product, 2) or attribute(product, "transA") or attribute(product, "alpha", 1) != 1:
        return None
    matrix, is_transposed = required(product, 1), bool(attribute(product, "transB"))
    if (swap := made_by(matrix, "Transpose")) and transpose_perm(swap) == (1, 0):
        matrix, is_transposed = required(swap), not is_transposed
    pick = made_by(matrix, "Gather")
    if not pick or attribute(pick, "axis", 0) or scalar(pick.inputs[1]) != index:
        return None
    stack = required(pick)
    is_matrix = is_tensor(stack) and rank(stack) == 3 and rank(required(pick, 1)) == 0
    return (stack, is_transposed) if is_matrix else None
