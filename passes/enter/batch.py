"""Lets a graph that was exported for one batch size take any other.

    y = Reshape(x: [N, 4, 2, 2], [1, 16])       ->  y = Reshape(x, [N, 16])
    y = Concat(token: [1, 1, 8], x: [N, 5, 8])  ->  y = Concat(Expand(token, [N, 1, 1]), x)

The batch is followed from the inputs, and constants that spell its old size are made to follow it.
Where it goes in a Reshape is a guess, so the caller must check the result by running it.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core import weights
from irconv.core.graph import (
    attribute,
    dims,
    is_tensor,
    kind,
    operand,
    present,
    rank,
    required,
    slice_axes,
    walk,
)
from irconv.core.names import Namespace
from irconv.core.ops import resizing
from irconv.core.shapes import elements
from irconv.core.shapes.inference import forget, infer_node
from irconv.core.shapes.symbols import ShapeError, expression
from irconv.passes.enter.lift import lift

_BATCH = ir.SymbolicDim("_batch")


@dataclass(frozen=True)
class Batch:
    """The batch size that a graph was exported for, and the batch axis of each input."""

    size: int
    axes: Mapping[str, int]  # by input


@dataclass(frozen=True)
class _Edit:
    """A change to one operand of a node."""

    index: int
    place: int  # which of its `count` elements or axes is the batch
    count: int
    is_shape: bool  # whether it lists sizes; else it is a tensor that each sample needs


def follow(model: ir.Model, exported: ir.Model, batch: Batch) -> bool:
    """Edit `model`, and return whether it changed. `exported` is a copy with the old sizes."""
    copy = lift(exported.clone(), strict=False)
    for value in copy.graph.inputs:
        if (axis := batch.axes.get(str(value.name))) is not None:
            value.shape = ir.Shape([*dims(value)[:axis], _BATCH, *dims(value)[axis + 1 :]])
    forget(copy.graph)
    tracker, changed = _Tracker(batch.size), False
    in_copy, in_model = _Editor(copy, batch), _Editor(model, batch)
    twins = {(node.name, node.op_type): node for node in model.graph}
    for node in list(copy.graph):
        added = []
        for edit in list(tracker.edits(node)):
            added += in_copy.apply(node, edit)
            twin = twins.get((node.name, node.op_type))
            if twin is not None and operand(twin, edit.index) is not None:
                changed |= bool(in_model.apply(twin, edit))
        for item in (*added, node):
            with contextlib.suppress(ShapeError):
                infer_node(copy, item)
    return changed


def _batch_axis(value: ir.Value | None) -> int | None:
    """The one axis whose size grows with the batch."""
    if value is None or not is_tensor(value):
        return None
    found = [axis for axis, size in enumerate(dims(value)) if _has_batch(size)]
    return found[0] if len(found) == 1 else None


def _has_batch(size: Any) -> bool:
    return expression(size).has(expression(_BATCH))


class _Tracker:
    """Finds the operands of each node that hold the old batch size."""

    def __init__(self, size: int) -> None:
        self._size = size
        # For a size such as 50 * batch, the factor whose axis lay outside the batch's.
        self._outer: dict[sympy.Expr, sympy.Expr] = {}

    def edits(self, node: ir.Node) -> Iterator[_Edit]:
        name, axis = kind(node), _batch_axis(operand(node, 0))
        if name in ("Concat", "GridSample"):
            yield from self._beside_batch(node)
        elif axis is None:
            return
        elif name == "Reshape":
            yield from self._reshape(node, axis)
        elif name == "Resize":
            yield from self._listed(node, 3, resizing.listed_axes(node), axis)
        elif name == "Slice":
            yield from self._listed(node, 2, slice_axes(node) or (), axis)
        elif name in ("GRU", "LSTM", "RNN"):
            for index, place in ((4, 0), (5, axis), (6, axis)):
                yield from self._shared(node, index, place)

    def _as_exported(self, size: Any) -> sympy.Expr:
        return expression(size).subs(expression(_BATCH), self._size)

    def _listed(self, node: ir.Node, index: int, axes: Sequence[int], axis: int) -> Iterator[_Edit]:
        """Edit an operand that lists one size for each of `axes`."""
        listed, whole = elements.as_dims(operand(node, index)), dims(required(node))[axis]
        if listed and axis in axes and listed[axes.index(axis)] == self._as_exported(whole):
            yield _Edit(index, axes.index(axis), len(listed), is_shape=True)

    def _beside_batch(self, node: ir.Node) -> Iterator[_Edit]:
        shapes = [dims(value) for value in present(node) if is_tensor(value)]
        for shape in [shape for shape in shapes if _BATCH in shape][:1]:
            axis = shape.index(_BATCH)
            if axis != attribute(node, "axis", -1) % len(shape):
                for index in range(len(node.inputs)):
                    yield from self._shared(node, index, axis)

    def _shared(self, node: ir.Node, index: int, axis: int) -> Iterator[_Edit]:
        value = operand(node, index)
        if value and is_tensor(value) and dims(value)[axis : axis + 1] == (self._size,):
            yield _Edit(index, axis, rank(value), is_shape=False)

    def _reshape(self, node: ir.Node, axis: int) -> Iterator[_Edit]:
        """Find the batch in the new shape: as many elements lie ahead of it as before."""
        shape, target = dims(required(node)), elements.as_dims(node.inputs[1])
        if not target:
            return
        if not attribute(node, "allowzero"):
            target = [
                shape[i] if size == 0 and i < len(shape) else size for i, size in enumerate(target)
            ]
        before, after = ([self._as_exported(size) for size in side] for side in (shape, target))
        if any(map(_has_batch, target)) or 0 in after:
            return
        rest = -sympy.Mul(*before) / sympy.Mul(*after)
        after = [rest if size == -1 else size for size in after]
        ahead = sympy.Mul(*before[:axis]) * self._outer.get(expression(shape[axis]), 1)
        starts = list(itertools.accumulate([sympy.Integer(1), *after[:-1]], operator.mul))
        fitting = [i for i, start in enumerate(starts) if (ahead / start).is_integer] or [0]
        alone = [i for i in fitting if starts[i] == ahead and after[i] == self._size]
        place = alone[0] if alone else fitting[-1]
        if not alone and 0 < place == len(after) - 1 and starts[place] == ahead:
            place -= 1  # the last axis holds features, so the batch joins the one before
        self._outer[after[place] / self._size * expression(_BATCH)] = ahead / starts[place]
        if target[place] != -1:
            yield _Edit(1, place, len(target), is_shape=True)


class _Editor:
    """Writes edits with operators that are the same from opset 8 on."""

    def __init__(self, model: ir.Model, batch: Batch) -> None:
        self._graph, self._size = model.graph, batch.size
        self._input = next(value for value in model.graph.inputs if value.name in batch.axes)
        self._axis = batch.axes[str(self._input.name)]
        nodes = (str(node.name) for node in walk(model.graph))
        self._names = Namespace([*nodes, *ir.convenience.create_value_mapping(model.graph)])

    def apply(self, node: ir.Node, edit: _Edit) -> list[ir.Node]:
        """Apply an edit to the node, and return the nodes that this adds."""
        added: list[ir.Node] = []

        def add(op_type: str, *operands: Any, **settings: Any) -> ir.Value:
            inputs = [x if isinstance(x, ir.Value) else self._constant(x) for x in operands]
            node.prepend(new := ir.node(op_type, inputs, settings))
            new.name = new.outputs[0].name = self._names.claim(f"node_{op_type}")
            added.append(new)
            return new.outputs[0]

        before, after = [1] * edit.place, [1] * (edit.count - edit.place - 1)
        size = add("Gather", add("Shape", self._input), [self._axis])
        factors = add("Concat", *(part for part in (before, size, after) if part), axis=0)
        value = required(node, edit.index)
        if self._size > 1 and edit.is_shape:
            value = add("Div", value, [*before, self._size, *after])
        elif self._size > 1:
            value = add("Gather", value, [0], axis=edit.place)
        scaled = add("Mul" if edit.is_shape else "Expand", value, factors)
        node.replace_input_with(edit.index, scaled)
        return added

    def _constant(self, items: Sequence[int]) -> ir.Value:
        value = weights.from_array(np.array(items, np.int64), self._names.claim("constant"))
        self._graph.register_initializer(value)
        return value
