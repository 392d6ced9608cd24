"""Finds the ONNX nodes that one call of PyTorch's LSTM, GRU or RNN replaces.

One call covers stacked layers, dropout between them, batch-first data, zero initial states, and the
joining of directions.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    attributes,
    constant,
    dims,
    ints,
    is_used,
    kind,
    made_by,
    made_only_for,
    only_reader,
    operand,
    present,
    required,
    scalar,
    transpose_perm,
)
from irconv.core.ops import families, recurrent
from irconv.core.provenance import behaviour, is_trained, node_origin
from irconv.core.training import Kind

STATES = (5, 6)  # the inputs that hold the initial hidden and cell states
_TIME_FIRST, _BATCH_FIRST = "TBH", "BTH"


@dataclass
class Stack:
    """The recurrent nodes of one `nn.LSTM`, `nn.GRU` or `nn.RNN`, and how the module is called."""

    layers: list[ir.Node]
    input: ir.Value
    batch_first: bool = False
    dropout: float = 0.0  # between the layers
    output: ir.Value | None = None  # the value that equals the module's output, if any
    swaps_output: bool = False  # whether `output` has time and batch the other way round
    # For the hidden and the cell state of all layers: None for zeros, or what to join.
    states: list[list[ir.Value] | None] = field(default_factory=list)
    # The values that are all layers' last states, joined, by the index of the layers' outputs.
    finals: dict[int, ir.Value] = field(default_factory=dict)


def find(nodes: Sequence[ir.Node]) -> tuple[dict[ir.Node, Stack], set[ir.Node]]:
    """The stacks, keyed by their last layers, and the other nodes that they replace."""
    places = {node: index for index, node in enumerate(nodes)}
    stacks: dict[ir.Node, Stack] = {}
    covered: set[ir.Node] = set()
    for node in nodes:
        if kind(node) in ("GRU", "LSTM", "RNN") and node not in covered and node not in stacks:
            stack = _grow(node, places, covered)
            stacks[stack.layers[-1]] = stack
            covered.update(stack.layers[:-1])
    for stack in stacks.values():
        _take_states(stack, places, covered)
    return stacks, covered


def _grow(first: ir.Node, places: dict[ir.Node, int], covered: set[ir.Node]) -> Stack:
    stack = Stack([first], required(first))
    while True:
        steps, order = _joined(stack.layers[-1], places)
        covered.update(steps)
        stack.output = steps[-1].outputs[0] if steps else None
        after = stack.output and only_reader(stack.output)
        dropout = after if after in places and _drops_within(first, after) else None
        rate = float(scalar(dropout.inputs[1]) or 0) if dropout else 0.0
        given = dropout.outputs[0] if dropout else stack.output
        after = given and only_reader(given)
        if after is None or after not in places or after.inputs[0] is not given:
            break
        is_new_rate = stack.layers[1:] and rate != stack.dropout
        if order != _TIME_FIRST or not _continues(stack, after, places) or is_new_rate:
            break
        stack.layers.append(after)
        stack.dropout = rate
        covered.update([dropout] if dropout else [])
    swap = made_only_for(stack.input, "Transpose")
    if swap in places and swap not in covered and transpose_perm(swap) == (1, 0, 2):
        stack.input, stack.batch_first = required(swap), True
        covered.add(swap)
    stack.swaps_output = stack.batch_first != (order == _BATCH_FIRST)
    return stack


def _joined(layer: ir.Node, places: Collection[ir.Node]) -> tuple[list[ir.Node], str]:
    """The nodes that turn (time, direction, batch, hidden) into three axes, and the axis order."""
    value, order = layer.outputs[0], "TDBH"
    steps: list[ir.Node] = []
    if not is_used(value):
        return [], ""
    directions = dims(value)[1]
    while (node := only_reader(value)) is not None and node in places and node.inputs[0] is value:
        if kind(node) == "Transpose":
            order = "".join(order[axis] for axis in transpose_perm(node))
        elif (
            kind(node) in families.RESHAPES and "D" in order and (directions == 1 or "DH" in order)
        ):
            sizes = dict(zip(order, dims(value), strict=True))
            sizes["H"] = recurrent.hidden_size(layer) * directions
            order = order.replace("D", "")
            if dims(node.outputs[0]) != tuple(sizes[axis] for axis in order):
                break
        else:
            break
        steps.append(node)
        value = node.outputs[0]
        if order in (_TIME_FIRST, _BATCH_FIRST) and not _is_swap(only_reader(value), places):
            return steps, order
    return [], ""


def _is_swap(node: ir.Node | None, places: Collection[ir.Node]) -> bool:
    if node is None or node not in places:
        return False
    return kind(node) == "Transpose" and transpose_perm(node) == (1, 0, 2)


def _drops_within(layer: ir.Node, node: ir.Node | None) -> bool:
    """Whether the node is a Dropout of the layer's own module."""
    if node is None or kind(node) != "Dropout" or scalar(operand(node, 1)) is None:
        return False
    return node_origin(node).scope == node_origin(layer).scope


def _continues(stack: Stack, node: ir.Node, places: dict[ir.Node, int]) -> bool:
    """Whether the node is the next layer of the same module."""
    first = stack.layers[0]
    if kind(node) != kind(first) or behaviour(node, Kind.STEP_DROPOUT):
        return False
    if attributes(node) != attributes(first) or node_origin(node).scope != node_origin(first).scope:
        return False
    differs_in_bias = bool(operand(node, 3)) != bool(operand(first, 3))
    if differs_in_bias or operand(node, 4) is not operand(first, 4):
        return False
    if any(_is_zeros(operand(node, i)) != _is_zeros(operand(first, i)) for i in STATES):
        return False
    # The earlier layers' last states come only with the one call.
    lasts = (value for layer in stack.layers for value in layer.outputs[1:])
    return all(places.get(user, -1) > places[node] for v in lasts for user in v.consumers())


def _is_zeros(value: ir.Value | None) -> bool:
    while node := made_by(value, "Expand", "Slice", "Split", "Tile", *families.RESHAPES):
        value = node.inputs[0]
    if node := made_by(value, "ConstantOfShape"):
        return not attribute(node, "value", 0)
    known = constant(value)
    return value is None or (known is not None and not is_trained(value) and not known.any())


def _take_states(stack: Stack, places: Collection[ir.Node], covered: set[ir.Node]) -> None:
    unread: list[ir.Value] = []
    for index in STATES:
        given = [value for layer in stack.layers if (value := operand(layer, index))]
        whole = _sliced_from(given, stack)
        is_zeros = all(map(_is_zeros, given))
        stack.states.append(None if is_zeros else [whole] if whole else given)
        unread += given if is_zeros or whole else []
    for index in (1, 2) if stack.layers[1:] else ():
        lasts = [layer.outputs[index] for layer in stack.layers if index < len(layer.outputs)]
        join = only_reader(lasts[0]) if len(lasts) == len(stack.layers) else None
        is_join = join and join in places and kind(join) == "Concat" and list(join.inputs) == lasts
        if join and is_join and attribute(join, "axis") % 3 == 0 and all(map(only_reader, lasts)):
            stack.finals[index] = join.outputs[0]
            covered.add(join)
    _cover_unread(unread, stack, places, covered)


def _sliced_from(parts: Sequence[ir.Value], stack: Stack) -> ir.Value | None:
    """The tensor of which each layer's initial state is a slice, if there is one."""
    slices = [node for part in parts if (node := made_by(part, "Slice"))]
    if len(slices) != len(stack.layers) or len({node.inputs[0] for node in slices}) != 1:
        return None
    count, whole = dims(required(stack.layers[0], 1))[0], required(slices[0])
    for index, node in enumerate(slices):
        start, axes, steps = (ints(operand(node, i)) for i in (1, 3, 4))
        is_plain = axes == [0] and (operand(node, 4) is None or steps == [1])
        if not is_plain or start != [index * count]:
            return None
    return whole if dims(whole)[0] == len(slices) * count else None


def _cover_unread(
    values: list[ir.Value], stack: Stack, places: Collection[ir.Node], covered: set[ir.Node]
) -> None:
    """Mark as covered the nodes that only compute initial states which the call omits."""
    needed = {stack.input, *(value for state in stack.states for value in state or ())}
    gone: set[ir.Node] = set()
    while values:
        node = values.pop().producer()
        if node is None or node not in places or node in covered:
            continue
        is_needed = any(
            value in needed
            or value.is_graph_output()
            or any(user not in stack.layers and user not in gone for user in value.consumers())
            for value in node.outputs
        )
        if not is_needed:
            covered.add(node)
            gone.add(node)
            values += present(node)[:1] if kind(node) != "ConstantOfShape" else []
