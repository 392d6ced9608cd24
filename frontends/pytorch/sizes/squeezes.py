"""Makes `squeeze` of a free axis do what it did in the trace, which is nothing.

PyTorch traces it as if the size were never 1, and records no guard. ONNX's Squeeze would fail at
every other size.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

aten = torch.ops.aten
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)


def free_sizes(program: ExportedProgram) -> list[torch.SymInt]:
    """The free sizes that the source would drop if they were 1."""
    sizes = (size for node in _squeezes(program.graph_module) for size in _sizes(node).values())
    return [size for size in sizes if isinstance(size, torch.SymInt) and _is_free(size)]


def without_free_axes(program: ExportedProgram) -> ExportedProgram:
    """A program whose squeezes name only axes of size 1. The given one is left as it was."""
    if not free_sizes(program):
        return program
    result = copy.copy(program)
    result._graph_module = _copied(program.graph_module)
    for node in _squeezes(result.graph_module):
        if any(map(_is_free, (sizes := _sizes(node)).values())):
            units = [axis for axis, size in sizes.items() if not _is_free(size) and size == 1]
            is_in_place = node.target.overloadpacket is aten.squeeze_  # type: ignore[union-attr]
            squeeze = aten.squeeze_ if is_in_place else aten.squeeze
            node.target = squeeze.dims if units else aten.alias.default
            node.args, node.kwargs = (node.args[0], units) if units else node.args[:1], {}
    for part in result.graph_module.modules():
        if isinstance(part, GraphModule):
            part.recompile()
    return result


def _copied(module: GraphModule) -> GraphModule:
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta.update(module.meta)
    for name, part in list(result.named_children()):
        if isinstance(part, GraphModule):
            setattr(result, name, _copied(part))
    return result


def _squeezes(root: GraphModule) -> Iterator[Node]:
    for part in root.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if getattr(node.target, "overloadpacket", None) in _SQUEEZES:
                yield node


def _sizes(node: Node) -> dict[int, int | torch.SymInt]:
    """The axes that the node may drop, and their sizes."""
    shape = node.all_input_nodes[0].meta["val"].shape
    named: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
    axes = [named] if isinstance(named, int) else named
    return {axis % len(shape): shape[axis] for axis in axes} if shape else {}


def _is_free(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Integer
