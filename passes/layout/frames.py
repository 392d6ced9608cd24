"""Finds the tensors that can have either layout, starting from the operators that demand one."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core import axes
from irconv.core.axes import Perm
from irconv.core.graph import (
    Dim,
    dims,
    is_constant,
    is_ranked,
    is_used,
    kind,
    rank,
    required,
    transpose_perm,
    walk,
)
from irconv.core.ops import families, operators, resizing
from irconv.passes.layout import moves, reshapes
from irconv.passes.layout.moves import Move


def moves_no_data(shape: Sequence[Dim], perm: Perm) -> bool:
    """Whether only axes of size 1 change places."""
    order = [axis for axis in perm if shape[axis] != 1]
    return order == sorted(order)


def conversion(node: ir.Node) -> Perm | None:
    """The permutation of a Transpose, or of a Reshape that stands for one.

    tf2onnx writes the conversion of a tensor with one channel as a Reshape.
    """
    if kind(node) not in ("Transpose", "Reshape") or not is_ranked(node):
        return None
    if kind(node) == "Transpose":
        return transpose_perm(node)
    before, after = dims(required(node)), dims(node.outputs[0])
    if not 3 <= len(before) == len(after) <= 5 or before == after:
        return None
    usual = axes.to_last(len(before)), axes.to_first(len(before))
    fitting = (p for p in usual if axes.permute(before, p) == after and moves_no_data(before, p))
    return next(fitting, None)


@dataclass(frozen=True)
class Frame:
    """A tensor's current layout, and the permutation to the other one."""

    last: bool  # whether the tensor is now channels last
    other: Perm  # what takes it to the other layout


class Frames:
    """The frames of a graph's tensors, and the nodes that can work in the other layout."""

    def __init__(self, graph: ir.Graph) -> None:
        self.of: dict[ir.Value, Frame] = {}
        self.moves: dict[ir.Node, tuple[bool, Move]] = {}  # True if it is now channels last
        self.conversions: set[ir.Node] = set()  # Transposes from one layout to the other
        self.demand_last = False
        self._queue: collections.deque[ir.Value] = collections.deque()
        for node in filter(_demands_a_layout, walk(graph)):
            self.demand_last = last = operators.is_channels_last(node)
            other = (axes.to_first if last else axes.to_last)(rank(required(node)))
            self._claim({required(node): Frame(last, other)})
            self._claim({node.outputs[0]: Frame(last, other)})
        while self._queue:
            value = self._queue.popleft()
            for node in filter(None, (value.producer(), *value.consumers())):
                if kind(node) == "Transpose":
                    self._cross(node, value)
                elif node not in self.moves:
                    self._follow(node, value)

    def _claim(self, wanted: dict[ir.Value, Frame]) -> bool:
        """Assign these frames, unless one of the values already has a different frame."""
        if any(self.of.get(value, frame) != frame for value, frame in wanted.items()):
            return False
        self._queue.extend(value for value in wanted if value not in self.of)
        self.of.update(wanted)
        return True

    def _cross(self, node: ir.Node, value: ir.Value) -> None:
        frame, forward = self.of[value], value is node.inputs[0]
        other = node.outputs[0] if forward else required(node)
        if is_ranked(node) and not is_constant(other):
            step = transpose_perm(node) if forward else axes.inverse(transpose_perm(node))
            across = Frame(not frame.last, axes.inverse(step))
            if step == frame.other and self._claim({other: across}):
                self.conversions.add(node)

    def _follow(self, node: ir.Node, value: ir.Value) -> None:
        frame = self.of[value]
        if kind(node) in families.RESHAPES:
            across = self.of.get(node.outputs[0] if value is node.inputs[0] else required(node))
            move = reshapes.follow(node, value, frame.other, across.other if across else None)
        else:
            move = moves.follow(node, value, frame.other)
        if move is not None:
            wanted = {v: Frame(frame.last, perm) for v, perm in permuted(node, move).items()}
            if self._claim(wanted):
                self.moves[node] = frame.last, move


def permuted(node: ir.Node, move: Move) -> dict[ir.Value, Perm]:
    """The tensors whose axes the move changes."""
    pairs = [(required(node, index), perm) for index, perm in move.inputs.items()]
    pairs += [(value, move.output) for value in node.outputs if move.output and is_used(value)]
    return {x: perm for x, perm in pairs if not (axes.is_identity(perm) or is_constant(x))}


def _demands_a_layout(node: ir.Node) -> bool:
    name = operators.plain_kind(node)
    if name not in families.SPATIAL | families.CONVOLUTIONS | families.POOLS or not is_ranked(node):
        return False
    if name == "Resize" and resizing.Resizing.of(node) is None:
        return False
    return 3 <= rank(required(node)) <= 5 and not is_constant(node.inputs[0])
