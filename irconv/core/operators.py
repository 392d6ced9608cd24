"""irconv's own operators, each defined by its expansion into standard ones.

- `Linear(x, weight, bias?)`: `x @ weight.T + bias`, for `x` of any rank.
- `Silu(x)`: `x * sigmoid(x)`.
- `ChannelsLast<Op>`: an operator of `families.SPATIAL` whose first input and first output have
  their channels last. Its other inputs and its attributes keep ONNX's order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv.core import axes
from irconv.core.graph import Dim, attributes, dims, kind, operand, rank, required

if TYPE_CHECKING:
    from irconv.core.builder import Builder

DOMAIN = "irconv"
LINEAR, SILU = "irconv.Linear", "irconv.Silu"
_TWIN = "irconv.ChannelsLast"


def channels_last_twin(operator: str) -> str:
    return _TWIN + operator


def is_channels_last(node: ir.Node) -> bool:
    return kind(node).startswith(_TWIN)


def plain_kind(node: ir.Node) -> str:
    """`Conv` for both Conv and its channels-last twin."""
    return kind(node).removeprefix(_TWIN)


def channels_first_dims(node: ir.Node, value: ir.Value) -> tuple[Dim, ...]:
    """The shape of the node's first input or output, in ONNX's order."""
    if is_channels_last(node):
        return axes.permute(dims(value), axes.to_first(rank(value)))
    return dims(value)


def expand(b: Builder, node: ir.Node) -> ir.Value:
    """The node's result from standard operators."""
    x = required(node)
    if kind(node) == SILU:
        return b.Mul(x, b.Sigmoid(x))
    if kind(node) == LINEAR:
        weight, bias = required(node, 1), operand(node, 2)
        if rank(x) == 2:
            return b.Gemm(x, weight, bias, transB=1)
        product = b.MatMul(x, b.Transpose(weight, perm=[1, 0]))
        return product if bias is None else b.Add(product, bias)
    first = b.Transpose(x, perm=axes.to_first(rank(x)))
    result = b.op(plain_kind(node), first, *node.inputs[1:], **attributes(node))
    return b.Transpose(result, perm=axes.to_last(rank(x)))
