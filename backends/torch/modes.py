"""Tells the control flow that is printed in place from that which needs methods."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import blocks
from irconv.core.graph import captures, made_by, present, subgraphs
from irconv.core.training import Kind


def is_mode(value: ir.Value | None) -> bool:
    """Whether the value is true in training and false in inference."""
    return made_by(value, Kind.MODE.value) is not None


def is_mode_branch(node: ir.Node) -> bool:
    """Whether the node is an If on the training flag."""
    return node.op_type == "If" and is_mode(node.inputs[0])


def is_plain_loop(node: ir.Node) -> bool:
    """Whether the node is a Loop with neither blocks nor control flow in its body."""
    if node.op_type != "Loop":
        return False
    (body,) = subgraphs(node)
    return not any(map(subgraphs, body)) and not any(blocks.of_body(body).blocks())


def is_in_place(node: ir.Node) -> bool:
    """Whether the node's subgraphs are printed where it stands."""
    return is_mode_branch(node) or is_plain_loop(node)


def tensors_read(node: ir.Node) -> list[ir.Value]:
    """The node's operands and its subgraphs' captures, except the flag, which every module has."""
    inner = (value for graph in subgraphs(node) for value in captures(graph))
    return [value for value in (*present(node), *inner) if not is_mode(value)]
