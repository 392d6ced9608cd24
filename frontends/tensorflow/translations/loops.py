"""Branches, loops, and the TensorArrays that loops read and write.

tf2onnx stacks what a loop writes, one row for each round, whatever the index and the array's size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import tf_loader

from irconv.frontends.tensorflow.translations.builder import END, Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates

_IN_ORDER = "A loop must write its TensorArray at 0, 1, 2, ..., one element in each round."


def _is_successor(result: Tensor, counter: Tensor) -> bool:
    terms = result.made_by("Add", "AddV2")
    adds_one = any(x.static == 1 for x in terms if x.static is not None and x.static.size == 1)
    return adds_one and any(x.origin.name == counter.origin.name for x in terms)


def check_old_write(graph: Any, node: Any) -> None:
    """Refuse a TensorFlow 1 loop whose TensorArrayWriteV3 does not count up from 0."""
    index = Builder(graph, node).inputs[1]
    entries = [x for merged in index.made_by("Switch")[:1] for x in merged.made_by("Merge")]
    starts = [x for entry in entries for x in entry.made_by("Enter")]
    results = [x for entry in entries for x in entry.made_by("NextIteration")]
    require(starts and results, _IN_ORDER)
    require(starts[0].static == 0 and _is_successor(results[0], index), _IN_ORDER)


def pad_old_stacks(graph: Any, nodes: list[Any]) -> list[Any]:
    """Give what a TensorFlow 1 loop wrote the array's length, as the loop may have ended early."""
    for node in [node for node in nodes if node.type == "TensorArrayGatherV3"]:
        b = Builder(graph, node)
        handle, rows, flow = b.inputs
        if b.readers(b.outputs[0]) and flow.made_by("Exit"):
            array = handle.made_by("TensorArrayV3")
            is_whole = array and _counts_up_to(rows, array[0])
            require(is_whole, f"The node {node.name!r} gathers a part of a TensorArray.")
            _edit_stack(b, b.outputs[0], array[0])
    return graph.get_nodes()


def _counts_up_to(rows: Tensor, size: Tensor) -> bool:
    if rows.static is not None:
        return size.static is not None and np.array_equal(rows.static, range(size.static.item()))
    if not (bounds := rows.made_by("Range")) or bounds[0].static != 0 or bounds[2].static != 1:
        return False
    return bool(bounds[1].made_by("TensorArraySizeV3")) or bounds[1].origin.name == size.origin.name


@translates("TensorListFromTensor")
def list_from_tensor(b: Builder, x: Tensor, _: Tensor) -> None:
    """A loop gathers from the tensor itself. tf2onnx leaves the Identity two inputs."""
    (result,) = b.outputs
    require(any(n.is_while() for n in b.readers(result)), "Only a loop may read a TensorArray.")
    b.graph.copy_dtype(x.name, result.name)
    b.graph.copy_shape(x.name, result.name)
    b.replace([x])


@translates("While", "StatelessWhile")
def loop(b: Builder, *operands: Tensor) -> None:
    """Refuse writes out of order, and give each stacked array the length that it has."""
    _narrow_counters(tf_loader.find_function(b.attribute("cond")))
    if (limit := operands[1].static) is not None:  # tf2onnx widens it in place, for all its readers
        b.graph.replace_input(b.node, operands[1].name, b.tensor(limit).name, 1)
    body = tf_loader.find_function(b.attribute("body"))
    for node in body.get_nodes():
        if node.type != "TensorListSetItem":
            continue
        inner = Builder(body, node)
        array, index = (x.origin for x in inner.inputs[:2])
        require(array.name in body.input_names, _IN_ORDER)
        slot = body.input_names.index(array.name)
        reserved = operands[slot].made_by("TensorListReserve", "TensorListResize")
        require(reserved, "A loop may only write a TensorArray that is empty before it.")
        size = reserved[1]
        if index.static == 0 and size.static == 1:  # how Keras keeps an RNN's last output
            _edit_stacks(b, b.outputs[slot], None)
            continue
        require(index.name in body.input_names, _IN_ORDER)
        place = body.input_names.index(index.name)
        is_counted = _is_successor(Tensor(inner, body.outputs[place]), index)
        require(is_counted and operands[place].static == 0, _IN_ORDER)
        if size.static != 0 and not _runs_to(b, size, [0, place]):
            _edit_stacks(b, b.outputs[slot], size)


def _narrow_counters(condition: Any) -> None:
    """ONNX counts a loop's rounds in int64, and the condition expects TensorFlow's int32."""
    for name in condition.input_names[:2]:  # the round, and the most that there may be
        if condition.find_output_consumers(name):
            condition.insert_new_node_on_output("Cast", name, to=TensorProto.INT32)
    condition.topological_sort(condition.get_nodes())


def _runs_to(b: Builder, size: Tensor, counters: list[int]) -> bool:
    """Whether the loop's condition says only that the counters are below `size`."""
    condition = tf_loader.find_function(b.attribute("cond"))
    names = condition.input_names

    def holds(x: Tensor) -> bool:
        if both := x.made_by("And"):
            return all(map(holds, both))
        sides = [(side.made_by("Cast") or [side])[0].origin for side in x.made_by("Less")]
        if not sides or sides[0].name not in [names[index] for index in counters]:
            return False
        limit = b.inputs[names.index(sides[1].name)] if sides[1].name in names else sides[1]
        if limit.static is not None and size.static is not None:
            return bool(limit.static >= size.static)
        return limit.origin.name == size.origin.name

    inner = Builder(condition, condition.get_node_by_output(condition.outputs[0]))
    return holds(Tensor(inner, condition.outputs[0]))


def _edit_stacks(b: Builder, array: Tensor, size: Tensor | None) -> None:
    """Pad each stack of the array with zeros up to `size`. With None, keep only its last row."""
    for node in b.readers(array):
        if node.type == "Identity":
            _edit_stacks(b, Tensor(b, node.output[0]), size)
        elif node.type == "TensorListStack":
            _edit_stack(b, Tensor(b, node.output[0]), size)


def _edit_stack(b: Builder, stack: Tensor, size: Tensor | None) -> None:
    readers = b.readers(stack)
    if size is None:
        edited = b.slice(stack, 0, -1, END)
    else:
        missing = b.Max(b.cast(size, np.int64) - b.Shape(stack, end=1), 0)
        shape = b.vector(missing, b.Shape(stack, start=1))
        edited = b.Concat(stack, b.Expand(b.tensor(0, stack.dtype), shape), axis=0)
    b.graph.copy_shape(stack.name, edited.name)
    b.graph.replace_all_inputs(stack.name, edited.name, readers)


@translates("If")
def branch(b: Builder, *operands: Tensor) -> None:
    """tf2onnx takes an If whose branches have no arguments for one that is converted already."""
    if not b.node.get_body_graphs():
        b.node.type = "StatelessIf"
