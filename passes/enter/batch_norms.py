"""Gives every BatchNorm a training mode, since files such as ONNX's do not state one."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import training
from irconv.core.graph import kind, walk
from irconv.core.training import Behaviour, Kind

_MODES = Kind.BATCH_STATISTICS, Kind.CUMULATIVE_STATISTICS, Kind.FIXED_STATISTICS


def mark(model: ir.Model) -> None:
    """Mark it as using batch statistics in training, unless the front end stated a mode."""
    for node in walk(model.graph):
        is_stated = any(item.kind in _MODES for item in training.marks(node))
        if kind(node) == "BatchNormalization" and not is_stated:
            is_unnamed = str(node.name).startswith("node_")
            owner = node.outputs[0].name if is_unnamed else node.name
            training.mark(node, Behaviour(Kind.BATCH_STATISTICS, str(owner)))
