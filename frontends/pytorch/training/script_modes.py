"""What a TorchScript file says about training. A script reads its mode; a trace has lost it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.torchscript.interpreter import (
    inline_functions,
    method_graphs,
    nodes_in,
)
from irconv.frontends.pytorch.training.markers import Findings

_STOPPING = "aten::detach", "aten::detach_", "aten::set_grad_enabled", "prim::data", "prim::Enter"
_PLAIN_LAYERS = "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Dropout"
_RECURRENT = "GRU", "LSTM", "RNN"
_SWITCHED = *_PLAIN_LAYERS, *_RECURRENT, "AlphaDropout", "Dropout1d", "Dropout2d", "Dropout3d"


def has_traced_part(script: Any) -> bool:
    """Whether any part of the file came from `torch.jit.trace`, and so has only one mode."""
    return not _reads_mode(script) or bool(_traced_layers(script))


def _reads_mode(script: Any) -> bool:
    return any(_reads_own_mode(part) for part in script.modules())


def lost_modes(script: Any) -> Callable[[Node], bool]:
    """Return a test for the nodes that come from traced modules, which a script may contain."""
    if not _reads_mode(script):
        return lambda node: True
    paths = _traced_layers(script)
    return lambda node: graphs.module_path(node) in paths


def record_losses(script: Any, findings: Findings) -> None:
    """Record what would be lost if the script had to go through PyTorch's older exporter."""
    for path, part in script.named_modules():
        inlined = [inline_functions(graph) for graph in method_graphs(part).values()]
        if any(node.kind() in _STOPPING for graph in inlined for node in nodes_in(graph)):
            findings.unsupported(path, "a stopped gradient in a script that cannot be traced")
        if any(map(_has_padding_row, _nodes(part))):
            findings.unsupported(path, "padding_idx in a script that cannot be traced")
        is_idle = part.original_name in _RECURRENT and not getattr(part, "dropout", 0)
        if _reads_own_mode(part) and part.original_name not in _PLAIN_LAYERS and not is_idle:
            findings.unsupported(path, "training code in a script that cannot be traced")


def _traced_layers(script: Any) -> set[str]:
    parts = script.named_modules()
    return {path for path, x in parts if x.original_name in _SWITCHED and not _reads_own_mode(x)}


def _nodes(part: Any) -> list[Any]:
    return [node for graph in method_graphs(part).values() for node in nodes_in(graph)]


def _reads_own_mode(part: Any) -> bool:
    return any(x.kind() == "prim::GetAttr" and x.s("name") == "training" for x in _nodes(part))


def _has_padding_row(node: Any) -> bool:
    if node.kind() == "aten::embedding":
        return node.inputsAt(2).toIValue() != -1
    if node.kind() == "prim::CallFunction" and node.inputsAt(0).node().s("name") == "embedding":
        return not isinstance(node.inputsAt(3).type(), torch.NoneType)
    return False
