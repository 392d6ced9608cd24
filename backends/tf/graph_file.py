"""Writes a frozen graph one weight at a time.

A `tf.Graph` keeps several copies of each constant, and saving it makes more. So a placeholder
stands in for each large weight, and becomes a constant only on its way into the file.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv.backends.tf.graph import tf
from irconv.core.graph import array
from irconv.core.weights import contiguous


def save(graph: Any, weights: Mapping[str, ir.Value], path: Path) -> None:
    """Write the graph. `weights` maps the names of constants and placeholders to their data."""
    definition = graph.as_graph_def()
    with path.open("wb") as file:
        for node in definition.node:  # messages that follow each other are read as one
            piece = tf.compat.v1.GraphDef(node=[node])
            if node.op == "Placeholder" and node.name in weights:
                _make_constant(piece.node[0], weights[node.name])
            file.write(piece.SerializeToString(deterministic=True))
        definition.ClearField("node")
        file.write(definition.SerializeToString(deterministic=True))


def _make_constant(node: Any, weight: ir.Value) -> None:
    node.op = "Const"
    tensor = node.attr["value"].tensor
    tensor.dtype = node.attr["dtype"].type
    tensor.tensor_shape.CopyFrom(node.attr["shape"].shape)
    tensor.tensor_content = contiguous(array(weight)).tobytes()
    del node.attr["shape"]
