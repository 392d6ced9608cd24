"""Simplify the arithmetic by which Keras and TensorFlow models make their masks.

Range(0, int(Ceil(float(L))), 1)                ->  Range(0, L, 1)
float(rows) >= float(columns)                   ->  rows >= columns
Min(padding, int(causal)) > 0                   ->  And(padding > 0, causal)
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    dims,
    dtype,
    is_float,
    is_tensor,
    made_by,
    made_only_for,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops import families
from irconv.core.rewriting import Rules
from irconv.core.shapes.elements import as_dims
from irconv.passes.idioms.functions import match

rules = Rules()


@rules.on("Range")
def counted_in_floats(b: Builder, node: ir.Node) -> ir.Value | None:
    """TensorFlow finds the length of a range of floats in floats, also where it is a size."""
    whole = match(("Cast", "floats"), node.inputs[1], {})
    found = whole and match(("Ceil", ("Cast", "size")), whole["floats"], whole)
    if not found or as_dims(found["size"]) is None or dtype(found["floats"]).itemsize < 4:
        return None
    return b.like(node, node.inputs[0], b.cast(found["size"], node.outputs[0]), node.inputs[2])


@rules.on("Gather")
def length_of_input(b: Builder, node: ir.Node) -> ir.Value | None:
    """Each layer measures its own tensor. Measured on the input, their tables are made once."""
    found, known = match(("Cast", ("Shape", "x")), node.inputs[0], {}), as_dims(node.outputs[0])
    if not found or not known or rank(node.outputs[0]) or node.graph is not b.model.graph:
        return None
    inputs = filter(is_tensor, b.model.graph.inputs)
    x = next((x for x in inputs if known[0] in dims(x)[1:]), None)
    if x is None or isinstance(known[0], int) or found["x"].is_graph_input():
        return None
    return b.cast(b.Squeeze(b.size(x, dims(x).index(known[0])), [0]), node.outputs[0])


@rules.on(*families.COMPARISONS)
def positions_as_floats(b: Builder, node: ir.Node) -> ir.Value | None:
    """Compare positions as the integers that they are, so that a causal mask can be seen."""

    def integers(x: ir.Value) -> ir.Value | None:
        if unit := made_by(x, "Unsqueeze"):
            return (inner := integers(required(unit))) and b.like(unit, inner, unit.inputs[1])
        cast = made_by(x, "Cast") if is_float(x) and dtype(x).itemsize >= 4 else None
        count = made_by(cast.inputs[0], "Range") if cast else None
        is_plain = count and [scalar(count.inputs[i]) for i in (0, 2)] == [0, 1]
        return count.outputs[0] if count and is_plain and not is_float(count.outputs[0]) else None

    left, right = map(integers, present(node))
    return b.like(node, left, right) if left and right and left.dtype == right.dtype else None


@rules.on("Greater")
def least_of_masks(b: Builder, node: ir.Node) -> ir.Value | None:
    x = required(node)
    unit = made_only_for(x, "Unsqueeze")
    is_least = made_only_for(unit.inputs[0] if unit else x, "Min") and not is_float(x)
    if not is_least or scalar(node.inputs[1]) != 0 or x.shape != node.outputs[0].shape:
        return None

    def is_set(x: ir.Value) -> ir.Value:
        if least := made_only_for(x, "Min"):
            return functools.reduce(b.And, map(is_set, present(least)))
        cast = made_by(x, "Cast")
        was_flag = cast and required(cast).dtype == ir.DataType.BOOL
        return required(cast) if cast and was_flag else b.Greater(x, 0)

    return b.like(unit, is_set(required(unit)), unit.inputs[1]) if unit else is_set(x)
