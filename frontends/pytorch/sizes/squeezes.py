"""Removes free axes from `squeeze` calls, which leave them alone in the trace.

PyTorch traces `squeeze` as if a free size were never 1, and records no guard. The edited graph does
at every size what the ONNX graph will do, so that it can be compared with the source.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from irconv.frontends.pytorch import graphs

aten = torch.ops.aten
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)


def free_sizes(program: ExportedProgram) -> list[torch.SymInt]:
    """The free sizes that the source would drop if they were 1."""
    sizes = (size for node in _squeezes(program.graph_module) for size in _sizes(node).values())
    return [size for size in sizes if isinstance(size, torch.SymInt) and _is_free(size)]


def without_free_axes(program: ExportedProgram) -> ExportedProgram:
    """Return a program whose squeezes name only axes of size 1. The given one is not changed."""
    if not free_sizes(program):
        return program
    result = copy.copy(program)
    result._graph_module = graphs.copied(program.graph_module)
    for node in _squeezes(result.graph_module):
        if any(map(_is_free, (sizes := _sizes(node)).values())):
            units = [axis for axis, size in sizes.items() if not _is_free(size) and size == 1]
            is_in_place = node.target.overloadpacket is aten.squeeze_  # type: ignore[union-attr]
            squeeze = aten.squeeze_ if is_in_place else aten.squeeze
            node.target = squeeze.dims if units else aten.alias.default
            node.args, node.kwargs = (node.args[0], units) if units else node.args[:1], {}
    graphs.recompile(result.graph_module)
    return result


def _squeezes(root: GraphModule) -> list[Node]:
    return [x for x in graphs.calls(root) if getattr(x.target, "overloadpacket", None) in _SQUEEZES]


def _sizes(node: Node) -> dict[int, int | torch.SymInt]:
    """The axes that the node may drop, and their sizes."""
    shape = node.all_input_nodes[0].meta["val"].shape
    named: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
    axes = [named] if isinstance(named, int) else named
    return {axis % len(shape): shape[axis] for axis in axes} if shape else {}


def _is_free(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Integer
