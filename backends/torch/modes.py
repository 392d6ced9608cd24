"""Tells `if self.training` from other branches."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.graph import captures, made_by, present, subgraphs
from irconv.core.training import Kind


def is_mode(value: ir.Value | None) -> bool:
    """Whether the value is true in training and false in inference."""
    return made_by(value, Kind.MODE.value) is not None


def is_mode_branch(node: ir.Node) -> bool:
    """Whether the node is an If on the training flag."""
    return node.op_type == "If" and is_mode(node.inputs[0])


def tensors_read(node: ir.Node) -> list[ir.Value]:
    """The node's operands and its subgraphs' captures, except the flag, which every module has."""
    inner = (value for graph in subgraphs(node) for value in captures(graph))
    return [value for value in (*present(node), *inner) if not is_mode(value)]
