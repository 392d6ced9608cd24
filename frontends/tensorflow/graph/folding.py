"""Folds constants other than weights, because tf2onnx needs constant axes, sizes and pads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from irconv.frontends.tensorflow.body import (
    Body,
    become_constant,
    called,
    node_name,
    operands,
    session,
)
from irconv.frontends.tensorflow.graph import functions, safety

_FLOW = ("Enter", "Exit", "Merge", "NextIteration", "Switch", "LoopCond")
_KEPT = ("Placeholder", "NoOp", "Tensor", "EmptyTensor", "Optional", "FakeQuant", "QuantizeAnd")
_SPREADING = ("BroadcastTo", "Fill", "Tile")
_LARGEST_SPREAD = 1 << 16


def foldable(body: Body, graph: tf.Graph | None = None) -> set[str]:
    """The nodes that depend on nothing but constants."""
    found: set[str] = set()
    for name, node in body.nodes.items():
        if all(node_name(tensor) in found for tensor in operands(node)) and is_pure(node):
            if graph is not None and node.op in _SPREADING:
                size = graph.get_tensor_by_name(f"{name}:0").shape.num_elements()
                if size is None or size > _LARGEST_SPREAD:
                    continue
            found.add(name)
    return found


def is_pure(node: NodeDef) -> bool:
    """Whether a node is safe to fold: stateless, harmless and not part of control flow."""
    if node.op.removeprefix("Ref") in _FLOW or node.op.startswith(_KEPT) or called(node):
        return False
    return not functions.is_stateful(node.op) and safety.is_harmless(node)


def evaluate(body: Body, tensors: Sequence[str]) -> dict[str, np.ndarray]:
    """Compute constant tensors in a session."""
    with session(data_flow(body, tensors)) as running:
        return dict(zip(tensors, map(np.asarray, running.run(list(tensors))), strict=True))


def data_flow(body: Body, tensors: Sequence[str]) -> tf.Graph:
    """A graph of the nodes that compute these tensors, without control inputs."""
    needed = body.upstream(tensors).values()
    copies = [NodeDef(name=n.name, op=n.op, input=operands(n), attr=n.attr) for n in needed]
    return body.imported(copies)


def fold_constants(body: Body) -> tf.Graph:
    """Fold until nothing changes, since each round may reveal shapes. Returns the graph."""
    while True:
        _bypass_identities(body)
        graph = body.imported()
        found_sizes = _fold_sizes(body, graph)
        constant = foldable(body, graph)
        read = [t for n in body.nodes.values() if n.name not in constant for t in n.input]
        wanted = [
            tensor
            for tensor in dict.fromkeys([*read, *body.outputs])
            if node_name(tensor) in constant and body.nodes[node_name(tensor)].op != "Const"
        ]
        if not wanted and not found_sizes:
            return graph
        replacements = {}
        for tensor, contents in (evaluate(body, wanted) if wanted else {}).items():
            source = graph.get_tensor_by_name(tensor)
            alone = len(source.op.outputs) == 1
            node = body.nodes[source.op.name] if alone else body.add(source.op.name)
            become_constant(node, contents, source.dtype)
            replacements[tensor] = f"{node.name}:0"
        body.redirect(replacements)


def _bypass_identities(body: Body) -> None:
    """Bypass those after constants and calls. tf2onnx needs the rest to find loops."""
    replacements: dict[str, str] = {}
    for node in body.find("Identity", "IdentityN"):
        for index, tensor in enumerate(node.input):
            producer = body.producer(tensor)
            if producer.op == "Const" or producer.name in body.weights:
                replacements[f"{node.name}:{index}"] = f"{producer.name}:0"
            elif node.op == "IdentityN":
                replacements[f"{node.name}:{index}"] = replacements.get(tensor, tensor)
    body.redirect(replacements)
    body.prune()


def _fold_sizes(body: Body, graph: tf.Graph) -> bool:
    """Fold the shapes, and the parts of shapes, that TensorFlow knows."""
    found = False
    for node in body.find("Shape", "Size", "Rank", "StridedSlice"):
        result = graph.get_tensor_by_name(f"{node.name}:0")
        contents = None
        if node.op != "StridedSlice":
            contents = tf.get_static_value(result)
        elif (producer := body.producer(node.input[0])).op == "Shape":
            contents = _part_of_shape(body, node, graph.get_tensor_by_name(producer.input[0]).shape)
        if contents is not None:
            become_constant(node, np.asarray(contents), result.dtype)
            found = True
    return found


def _part_of_shape(body: Body, node: NodeDef, shape: tf.TensorShape) -> np.ndarray | None:
    bounds = [body.constant(tensor) for tensor in node.input[1:]]
    known = [int(item[0]) for item in bounds if item is not None and item.shape == (1,)]
    masks = {name.removesuffix("_mask") for name, item in node.attr.items() if item.i}
    if shape.rank is None or len(known) < 3 or masks & {"ellipsis", "new_axis"}:
        return None
    begin, end, step = known
    sizes = np.array([-1 if size is None else size for size in shape], np.int64)
    part = slice(None if "begin" in masks else begin, None if "end" in masks else end, step)
    chosen = sizes[begin] if "shrink_axis" in masks else sizes[part]
    return None if np.any(chosen < 0) else chosen
