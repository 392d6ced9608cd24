"""Separates a model's weights from training state and other constants, by the graph's wiring."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from irconv.core import dtypes
from irconv.frontends.tensorflow.body import SHAPE_LIKE, Body, NodeDef, node_name, operands
from irconv.frontends.tensorflow.formats import checkpoints
from irconv.frontends.tensorflow.graph import functions
from irconv.frontends.tensorflow.graph.freezing import VARIABLES, check_constants

_UPDATE = re.compile(r"(Resource)?(Sparse)?(Assign|Apply|CountUp|Scatter(?!Nd$|NdNon))")
_DATA = ("Placeholder", "IteratorGetNext", "QueueDequeue", "Unstage", "Random")
_PASSING = ("Identity", "RefIdentity", "ReadVariableOp", "Switch", "RefSwitch", "Enter", "RefEnter")


def _source(body: Body, tensor: str) -> NodeDef:
    node = body.nodes[node_name(tensor)]
    while node.op in _PASSING:
        node = body.nodes[node_name(node.input[0])]
    return node


def _on_data(body: Body) -> set[str]:
    """The nodes that depend on the model's data."""
    starts = [
        node
        for node in body.nodes.values()
        if node.op.startswith(_DATA)
        and (node.op != "PlaceholderWithDefault" or node.attr["dtype"].type != tf.string)
    ]
    return body.downstream([node for node in starts if not node.op.startswith("Random")] or starts)


def read_by_model(body: Body) -> set[str]:
    """The nodes needed for the results that depend on data, such as scores and losses.

    Savers and variable updates do not count as results.
    """
    readers, on_data = body.readers(), _on_data(body)
    ends = [
        name
        for name in on_data
        if not readers[name]
        and not _UPDATE.match(body.nodes[name].op)
        and not body.nodes[name].op.startswith(("Save", "Merge"))
    ]
    summaries = [node.name for node in body.nodes.values() if "Summary" in node.op]
    ends += on_data & (set(summaries) - {n.name for n in body.find("MergeSummary")})
    return set(body.upstream(ends))


def training_state(body: Body, read: Collection[str]) -> set[str]:
    """The variables outside `read` that only serve to update others, and unread counters."""
    on_data, steps = _on_data(body), []
    for node in body.nodes.values():
        if _UPDATE.match(node.op) and node.input:
            is_optimiser = "Apply" in node.op
            if is_optimiser or (node.name in on_data and _source(body, node.input[0]).name in read):
                steps.append(node)
    trained = {_source(body, node.input[0]).name for node in steps if "Apply" in node.op}
    used = body.upstream(tensor for node in steps for tensor in operands(node)[1:])
    return {
        node.name
        for node in body.find(*VARIABLES)
        if node.name not in read and node.name not in trained
        if (node.name in used and read) or _is_slot(body, node, steps) or _is_counter(node)
    }


def _is_slot(body: Body, variable: NodeDef, steps: list[NodeDef]) -> bool:
    given = (tensor for node in steps if "Apply" in node.op for tensor in operands(node)[1:])
    return any(_source(body, tensor) is variable for tensor in given)


def _is_counter(variable: NodeDef) -> bool:
    is_scalar = tf.TensorShape(variable.attr["shape"].shape).rank == 0
    return is_scalar and tf.as_dtype(variable.attr["dtype"].type).is_integer


def is_array_of_floats(variable: NodeDef) -> bool:
    """False for such state as a metric's total and a generator's seed."""
    is_scalar = tf.TensorShape(variable.attr["shape"].shape).rank == 0
    return not is_scalar and tf.as_dtype(variable.attr["dtype"].type).is_floating


def saved_keys(body: Body) -> dict[str, str]:
    """The key in the checkpoint of each variable that a saver restores."""
    found = {}
    for node in body.find("Assign", "AssignVariableOp"):
        tensor = node.input[1]
        while (producer := body.nodes[node_name(tensor)]).op == "Identity":
            tensor = producer.input[0]
        if producer.op == "RestoreV2" and (keys := body.constant(producer.input[1])) is not None:
            key = keys.ravel()[int(tensor.partition(":")[2])]
            found[_source(body, node.input[0]).name] = key.decode(errors="replace")
    return found


def objects_of(body: Body, saved: checkpoints.Checkpoint) -> dict[str, int]:
    """The index in TensorFlow 2's object graph of each variable. It inlines the body's saver."""
    if saved.restore not in body.nodes:
        return {}
    copies = checkpoints.restored_copies(body, saved)
    functions.inline_calls(body, [saved.restore])
    keys, places = saved_keys(body), checkpoints.objects_by_key(saved.prefix)
    own = {node.name: keys.get(copies.get(node.name, node.name)) for node in body.find(*VARIABLES)}
    return {name: places[key] for name, key in own.items() if key in places}


def constants(body: Body, among: Collection[str], is_frozen: bool) -> dict[str, np.ndarray]:
    """The weights that these nodes, and the functions that they call, hold as constants.

    A scalar counts as a weight only in a frozen graph, where it may have been a variable.
    """
    nodes = [node for name, node in body.nodes.items() if name in among]
    check_constants(body.with_callees(nodes))
    found = _constants(body, nodes, is_frozen)
    for name in body.functions(nodes):
        inner = functions.to_body(name, body.library)
        for own, contents in _constants(inner, list(inner.nodes.values()), is_frozen).items():
            found[f"{name}/{own}"] = contents
    return found


def _constants(body: Body, nodes: list[NodeDef], is_frozen: bool) -> dict[str, np.ndarray]:
    # What is looked up, cast or dequantised is data, whatever its dtype and its size.
    data = {
        _source(body, tensor).name
        for node in nodes
        if node.op in ("Gather", "GatherV2", "GatherNd", "Cast", "Dequantize")
        for tensor in operands(node)[: 3 if node.op == "Dequantize" else 1]
    }
    readers, found = body.readers(), {}
    for node in nodes:
        dtype = tf.as_dtype(node.attr["dtype"].type) if node.op == "Const" else tf.string
        if dtype in (tf.string, tf.resource, tf.variant):
            continue
        contents = tf.make_ndarray(node.attr["value"].tensor)
        if dtype.is_quantized:
            contents = contents.view(dtype.name.removeprefix("q"))
        # TensorFlow names a number from Python code after the node that reads it, as in `add/y`.
        scope = node.name.rpartition("/")[0]
        is_literal = not contents.ndim and any(
            reader.name == scope and reader.op not in (*_PASSING, "Dequantize")
            for reader in readers[node.name]
        )
        is_number = dtype.is_floating or dtype.is_complex or (dtype.size < 4 and not dtype.is_bool)
        if (
            contents.size > SHAPE_LIKE
            or (contents.ndim and (is_number or node.name in data))
            or (is_frozen and is_number and not is_literal)
        ):
            found[node.name] = contents
    return {name: contents for name, contents in found.items() if contents.size}


def is_learned(constant: np.ndarray) -> bool:
    """Whether a constant looks like a learned table: large, float and not one repeated value."""
    is_large = dtypes.is_float(constant.dtype) and constant.size > SHAPE_LIKE
    return is_large and bool(np.any(constant != constant.flat[0]))
