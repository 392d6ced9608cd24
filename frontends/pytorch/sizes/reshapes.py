"""Makes the reshapes of a fresh trace rely less on the sizes and strides that it was made with."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from irconv.frontends.pytorch import graphs

aten = torch.ops.aten


def settle(program: ExportedProgram) -> None:
    """Edit the trace in place, so that the checks of its guards run the edited graph."""
    for node in list(graphs.calls(program.graph_module)):
        if node.target in (aten.view.default, aten.reshape.default) and len(node.args) > 1:
            _spell_out(node)
        if node.target is aten.view.default:
            _keep_viewable(node.all_input_nodes[0])
    graphs.recompile(program.graph_module)


def _spell_out(reshape: Node) -> None:
    """Put the number for the -1 in `x.view(batch, length, -1, 64)`.

    The length may be read from another input than `x` came from. Shape inference does not take the
    two to be equal, so it could not tell the number of heads.
    """
    wanted: Any = reshape.args[1]
    if -1 in wanted and any(isinstance(item, Node) for item in wanted):
        size = graphs.dimensions(reshape)[axis := wanted.index(-1)]
        if size.isdigit():
            reshape.update_arg(1, [*wanted[:axis], int(size), *wanted[axis + 1 :]])


def _keep_viewable(x: Node) -> None:
    """Restore the `contiguous` in `attention(...).transpose(1, 2).contiguous().view(...)`.

    The trace leaves it out, as the kernel's result has that layout. Its decomposition has another.
    """
    if graphs.name(x) in ("permute", "transpose"):
        made = x.all_input_nodes[0]
        while graphs.name(made) == "reshape" and _has_one_reader(made):
            made = made.all_input_nodes[0]
        if made.target is aten.scaled_dot_product_attention.default and _has_one_reader(made):
            copy = graphs.insert(x.next, aten.clone.default, x, like=x)
            copy.update_kwarg("memory_format", torch.contiguous_format)
            x.replace_all_uses_with(copy, lambda user: user is not copy)


def _has_one_reader(node: Node) -> bool:
    return sum(graphs.is_float(user) for user in node.users) == 1
