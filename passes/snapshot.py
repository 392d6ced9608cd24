"""Tells whether a graph changed, for a pass that cannot know that from its own steps."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import weights
from irconv.core.graph import kind, walk


def snapshot(model: ir.Model) -> list[object]:
    """The ports, nodes and constants, in a form that stays equal while the graph does."""
    graphs = [[*map(_key, (*graph.inputs, *graph.outputs))] for graph in model.graphs()]
    nodes = [
        (kind(node), [*map(_key, (*node.inputs, *node.outputs))], dict(node.attributes))
        for node in walk(model.graph)
    ]
    return [*graphs, *nodes, len(model.graph.initializers)]


def _key(value: ir.Value | None) -> object:
    """A large constant is compared by identity, so that no weight is read."""
    if value is None or (tensor := value.const_value) is None:
        return value and (value.name, value.dtype)
    is_small = tensor.size <= weights.SMALL and tensor.dtype != ir.DataType.STRING
    return tensor.dtype, tensor.shape, tensor.tobytes() if is_small else tensor
