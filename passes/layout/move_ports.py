"""Give each port that is a feature map the target's layout, by a Transpose next to it.

A port is a feature map if it is joined to the data of a convolution or a pool by operators that
keep its rank and the meaning of its axes. A conversion between the two layouts is one of those.
"""

from __future__ import annotations

import collections

import onnx_ir as ir

from irconv.core import axes, provenance
from irconv.core.builder import Builder, value_names
from irconv.core.graph import dims, is_constant, is_tensor, kind, present, rank, required, walk
from irconv.core.ops import families
from irconv.core.ports import Labels
from irconv.passes.layout.frames import conversion
from irconv.passes.registry import Goal, graph_pass

_SEEDS = families.CONVOLUTIONS | families.POOLS
_JOIN_ALL_INPUTS = families.ELEMENTWISE | {"Concat"}
_JOIN_FIRST_INPUT = (
    _SEEDS
    | families.SPATIAL
    | families.REDUCTIONS
    | families.TRAINING
    | {"ArgMax", "ArgMin", "CastLike", "CumSum", "DequantizeLinear", "Expand", "Gather"}
    | {"DynamicQuantizeLinear", "GridSample", "Hardmax", "LogSoftmax", "LpNormalization", "Pad"}
    | {"MeanVarianceNormalization", "QuantizeLinear", "Slice", "Softmax", "Split", "Tile", "TopK"}
)


@graph_pass(
    "move-ports",
    "Give feature-map ports the target's layout",
    required=True,
    applies=lambda goal: goal.native_ports and goal.target.layout is not None,
)
def run(model: ir.Model, goal: Goal) -> bool:
    return move(model, goal.target.layout == "last")


def move(model: ir.Model, channels_last: bool) -> bool:
    """Give the feature-map ports one layout, and return whether any had the other."""
    graph, labels, is_last = model.graph, Labels.of(model), _feature_maps(model.graph)
    before = [*graph.inputs, *graph.outputs]
    named = dict(
        zip((x.source_name for x in (*labels.inputs, *labels.outputs)), before, strict=True)
    )
    for pair in labels.state.items():  # an output that is fed back needs its input's layout
        ports = [named[name] for name in pair if name in named]
        if known := [is_last[port] for port in ports if port in is_last]:
            is_last |= dict.fromkeys(ports, known[0])
    wanted = axes.to_last if channels_last else axes.to_first
    for index, (value, label) in enumerate(zip(list(graph.outputs), labels.outputs, strict=True)):
        if is_last.get(value, channels_last) != channels_last:
            label.perm = wanted(rank(value))
            producer = value.producer()
            assert producer is not None
            moved = graph.outputs[index] = Builder(model, producer, graph).Transpose(
                value, perm=label.perm
            )
            _pass_name_on(model, value, moved, label.perm)
    for index, (value, label) in enumerate(zip(list(graph.inputs), labels.inputs, strict=True)):
        if is_last.get(value, channels_last) != channels_last:
            label.perm = wanted(rank(value))
            shape = ir.Shape(axes.permute(dims(value), label.perm))
            moved = graph.inputs[index] = ir.Value(type=value.type, shape=shape)
            _pass_name_on(model, value, moved, label.perm)
            back = Builder(model, graph[0]).Transpose(moved, perm=axes.inverse(label.perm))
            value.replace_all_uses_with(back)
    return before != [*graph.inputs, *graph.outputs]


def _pass_name_on(model: ir.Model, old: ir.Value, port: ir.Value, perm: axes.Perm) -> None:
    provenance.inherit(port, old, perm)
    port.name, old.name = old.name, value_names(model).claim(str(old.name))


def _feature_maps(graph: ir.Graph) -> dict[ir.Value, bool]:
    """Every feature map, and whether its channels are last."""
    is_last = {
        value: False
        for node in walk(graph)
        if kind(node) in _SEEDS
        for value in (required(node), node.outputs[0])
        if is_tensor(value) and 3 <= rank(value) <= 5
    }
    queue = collections.deque(is_last)
    while queue:
        value = queue.popleft()
        for node in filter(None, (value.producer(), *value.consumers())):
            for other, last in _joined(node, value, is_last[value]):
                if other not in is_last and is_tensor(other) and rank(other) == rank(value):
                    is_last[other] = last
                    queue.append(other)
    return is_last


def _joined(node: ir.Node, value: ir.Value, last: bool) -> list[tuple[ir.Value, bool]]:
    if perm := conversion(node):
        forward = value is node.inputs[0]
        other = node.outputs[0] if forward else required(node)
        to_other = (axes.to_first if last else axes.to_last)(rank(value))
        return [(other, not last)] if (perm if forward else axes.inverse(perm)) == to_other else []
    if kind(node) in _JOIN_ALL_INPUTS:
        group = [*present(node), *node.outputs]
    elif kind(node) in _JOIN_FIRST_INPUT:
        group = [required(node), *node.outputs]
    else:
        return []
    return [(other, last) for other in group if not is_constant(other)] if value in group else []
