"""Choose the layout of every node that can work in both, so that the least data is transposed.

    Conv -> Transpose -> Relu -> Transpose -> Conv      ->  Conv -> Relu -> Conv

A tensor that is needed in both layouts costs its size, once, however many nodes read it. A minimum
cut finds the cheapest choice. A node that changes sides is wrapped in Transposes, and those that
meet cancel.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable

import onnx_ir as ir

from irconv.core import axes, modules
from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    dims,
    is_constant,
    kind,
    made_by,
    made_only_for,
    required,
    transpose_perm,
    walk,
)
from irconv.core.ops.operators import LINEAR
from irconv.core.rewriting import Rules, attempt
from irconv.passes.clean import clean_up
from irconv.passes.layout import minimum_cut, reshapes
from irconv.passes.layout.frames import Frames, conversion, moves_no_data, permuted
from irconv.passes.layout.moves import Move
from irconv.passes.registry import Goal, Position, graph_pass
from irconv.passes.snapshot import snapshot

NOMINAL_SIZE = 128  # of a free axis

to_transposes, to_reshapes = Rules(), Rules()


@graph_pass(
    "layout", "Choose layouts so that the least data is transposed", position=Position.ANYWHERE
)
def run(model: ir.Model, goal: Goal) -> bool:
    if not any(map(conversion, walk(model.graph))):
        return False
    before = snapshot(model)  # `to_reshapes` may merely undo `to_transposes`
    to_transposes.apply(model)
    frames = Frames(model.graph)
    if frames.conversions:
        # A side is True for channels last. A tie goes to the layout that the convolutions have.
        demanded = frames.demand_last
        costs = _costs(frames)
        if goal.target.has_blocks:
            costs += _preferences(frames, model, goal)
        against = minimum_cut.first_side(costs, not demanded, demanded)
        for node in list(walk(model.graph)):
            if node in frames.moves and node.graph is not None:
                last, move = frames.moves[node]
                if (node in against) == (last == demanded):
                    attempt(model, node, functools.partial(_change_sides, move=move))
    clean_up.run(model, goal)
    to_reshapes.apply(model)
    return snapshot(model) != before


@to_transposes.on("Reshape")
def reshape_as_transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    perm = conversion(node)
    return None if perm is None else b.Transpose(node.inputs[0], perm=perm)


@to_reshapes.on("Transpose")
def transpose_as_reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    x = required(node)
    if not moves_no_data(dims(x), transpose_perm(node)):
        return None
    return reshapes.same_data_as(b, x, axes.permute(dims(x), transpose_perm(node)))


def _costs(frames: Frames) -> list[tuple[float, list[Hashable]]]:
    """For each tensor: its size, and its producer and readers, as movable nodes or fixed sides."""
    groups: dict[ir.Value, dict[Hashable, None]] = collections.defaultdict(dict)
    moved = {node: permuted(node, move) for node, (_, move) in frames.moves.items()}
    for value, frame in frames.of.items():
        original = value
        while (node := original.producer()) is not None and node in frames.conversions:
            original = required(node)
        members = groups[original]
        if value.is_graph_output():
            members[frame.last] = None
        for node in (value.producer(), *value.consumers()):
            if node is None or kind(node) != "Transpose":  # any Transpose absorbs a conversion
                members[node if node and value in moved.get(node, ()) else frame.last] = None
    return [
        (0 if moves_no_data(dims(value), frames.of[value].other) else _size(value), list(members))
        for value, members in groups.items()
    ]


def _preferences(frames: Frames, model: ir.Model, goal: Goal) -> list[tuple[float, list[Hashable]]]:
    """Costs that keep the source readable: repeated modules stay alike, and scales fold."""
    found: list[tuple[float, list[Hashable]]] = []
    for node, (last, _) in frames.moves.items():
        is_scale = kind(node) == "Mul" and any(map(is_constant, node.inputs))
        if is_scale and any(made_only_for(x, LINEAR) for x in node.inputs):
            found.append((1, [node, last]))
    for twins in modules.twins(model, [x for x in walk(model.graph) if x in frames.moves]):
        sides = {frames.moves[node][0] for node in twins}
        if len(sides) == 1:  # in the layout that the author wrote them for, they also stay
            members = [*twins, *(sides if goal.target.layout == "first" else ())]
            found.append((sum(_size(node.outputs[0]) for node in twins), members))
    return found


def _size(value: ir.Value) -> float:
    return math.prod(map(_nominal, dims(value)))


@functools.cache
def _nominal(dim: Dim) -> float:
    if isinstance(dim, int):
        return dim
    size = dim.evaluate(dict.fromkeys(dim.free_symbols(), NOMINAL_SIZE))
    return max(size, 1) if isinstance(size, int) else NOMINAL_SIZE


def _change_sides(b: Builder, node: ir.Node, move: Move) -> list[ir.Value]:
    inputs = list(node.inputs)
    for index, perm in move.inputs.items():
        x = required(node, index)
        if earlier := made_by(x, "Transpose"):
            x, perm = required(earlier), axes.permute(transpose_perm(earlier), perm)
        inputs[index] = b.transpose(x, perm)
    back = axes.inverse(move.output or ())
    return [b.transpose(result, back) for result in move.build(b, inputs)]
