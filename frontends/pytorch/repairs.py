"""Takes out of an exported graph what the source never had, and marks what it never trains."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import made_by, operand, walk


def simplify(model: ir.Model) -> None:
    for node in walk(model.graph):
        if node.op_type in ("Conv", "ConvTranspose") and _is_filler(operand(node, 2)):
            node.resize_inputs(2)
        elif node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype is not None:
            # A weight that is read only for its dtype would keep the result from being folded.
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", int(like.dtype))
            node.resize_inputs(1)


def _is_filler(bias: ir.Value | None) -> bool:
    """Whether it is the row of zeros that the exporter gives a convolution without a bias."""
    if (expand := made_by(bias, "Expand")) is None:
        return False
    zero = expand.inputs[0]
    while cast := made_by(zero, "Cast") or made_by(zero, "CastLike"):
        zero = cast.inputs[0]
    if zero is None or not made_by(zero, "Constant"):
        return False
    tensor = ir.convenience.get_const_tensor(zero)
    return tensor is not None and not tensor.numpy().any()


def mark_buffers(model: ir.Model, parameters: Collection[str]) -> None:
    for name, value in model.graph.initializers.items():
        if name not in parameters:
            provenance.mark_buffer(value)
