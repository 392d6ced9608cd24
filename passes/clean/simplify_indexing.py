"""Simplify the indexing that exporters leave around position ids, masks and heads.

y = x[Range(N)[:, None, None], Range(L)[None, None, :]]     ->  y = Unsqueeze(x, 1)
y = Squeeze(Slice(x, 1, 2), 0)                              ->  y = Gather(x, 1)
y = e + Gather(table, Slice([0, 1, ..., 511], 0, L))        ->  y = e + Gather(table, Range(L))
y = Expand(Slice([[0, 0, ..., 0]], 0, L), [N, L])           ->  y = ConstantOfShape([N, L])
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    array,
    attribute,
    dims,
    dtype,
    ints,
    is_constant,
    is_embedding,
    is_float,
    is_ranked,
    is_tensor,
    kind,
    made_by,
    made_only_for,
    only_reader,
    present,
    rank,
    required,
    scalar,
    slice_axes,
    slice_steps,
    transpose_perm,
    unit_axes,
)
from irconv.core.indices import is_nonnegative
from irconv.core.rewriting import Rules
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import Symbols
from irconv.passes.idioms import positions
from irconv.passes.idioms.functions import match
from irconv.passes.idioms.slices import stacked

rules = Rules()


def input_sizes(
    b: Builder, wanted: Sequence[Dim], others: Sequence[ir.Value] = ()
) -> ir.Value | None:
    """Build a vector of these sizes, if each is fixed or is that of an input or of `others`."""
    ranked = [value for value in (*b.model.graph.inputs, *others) if is_tensor(value)]
    places = {size: (value, i) for value in ranked[::-1] for i, size in enumerate(dims(value))}
    if not all(isinstance(size, int) or size in places for size in wanted):
        return None
    return b.vector(*(size if isinstance(size, int) else b.size(*places[size]) for size in wanted))


def index_columns(indices: ir.Value) -> list[positions.Formula | None]:
    """The formula of each component of the index tuples. Empty if they cannot be told apart."""
    depth, join = dims(indices)[-1], made_by(indices, "Concat")
    if is_constant(indices) and isinstance(depth, int):
        return [positions.of_array(array(indices)[..., i]) for i in range(depth)]
    if join and len(join.inputs) == depth and attribute(join, "axis") in (-1, rank(indices) - 1):
        return [positions.formula(part) for part in present(join)]
    return []


def _counted_axes(indices: ir.Value) -> list[int | None] | None:
    """For each component of the index tuples: the axis that it counts along, or None if it is 0."""
    if not (columns := index_columns(indices)):
        return None
    found: list[int | None] = []
    for column in columns:
        if column is None or column.sides or column.offset:
            return None
        if [slope for slope in column.slopes if slope] not in ([], [1]):
            return None
        found.append(column.slopes.index(1) if column.is_ramp else None)
    return found


@rules.on("GatherND")
def identity_gather(b: Builder, node: ir.Node) -> ir.Value | None:
    """Indices that count along each axis in turn only slice the leading corner of the tensor."""
    x, shape, counted = required(node), dims(node.outputs[0]), _counted_axes(required(node, 1))
    if attribute(node, "batch_dims") or counted is None or len(counted) != rank(x):
        return None
    if [i for i in counted if i is not None] != [i for i, size in enumerate(shape) if size != 1]:
        return None
    lengths = [1 if axis is None else shape[axis] for axis in counted]
    if cut := [axis for axis, size in enumerate(dims(x)) if size != lengths[axis]]:
        if (ends := input_sizes(b, [lengths[axis] for axis in cut])) is None:
            return None
        x = b.Slice(x, [0] * len(cut), ends, cut)
    if idle := [axis for axis, size in enumerate(lengths) if size == 1]:
        x = b.Squeeze(x, idle)
    units = [axis for axis, size in enumerate(shape) if size == 1]
    return b.Unsqueeze(x, units) if units else x


@rules.on("GatherND")
def rows(b: Builder, node: ir.Node) -> ir.Value | None:
    """Index tuples of one component pick rows."""
    unit = made_by(node.inputs[1], "Unsqueeze")
    if unit is None or attribute(node, "batch_dims") or not is_constant(unit.inputs[1]):
        return None
    if is_constant(node.inputs[0]) and not is_nonnegative(required(unit)):
        return None  # it would pass for an embedding, whose ids are never negative
    is_last = is_ranked(unit) and unit_axes(unit) == [rank(unit.outputs[0]) - 1]
    return b.Gather(node.inputs[0], unit.inputs[0]) if is_last else None


@rules.on("Slice")
def slices_of_other_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    """Two Slices with constant bounds become one, if they cut different axes."""
    earlier = made_only_for(node.inputs[0], "Slice")
    if earlier is None or not is_ranked(earlier):
        return None
    if any(dims(required(step)) == dims(step.outputs[0]) for step in (earlier, node)):
        return None  # it may take everything, and then `clean-up` drops it
    first, second = (
        [ints(x.inputs[1]), ints(x.inputs[2]), slice_axes(x), slice_steps(x)]
        for x in (earlier, node)
    )
    if not all((*first, *second)) or set(first[2] or ()) & set(second[2] or ()):
        return None
    return b.Slice(earlier.inputs[0], *([*x, *y] for x, y in zip(first, second, strict=True)))  # type: ignore[misc]


@rules.on("Sub")
def floor_of_quotient(b: Builder, node: ir.Node) -> ir.Value | None:
    """`//` is exported as Div and a correction, which only a negative number needs."""
    quotient = "Div", "x", "divisor"
    formula = "Sub", quotient, ("Cast", ("Greater", ("Mul", quotient, "factor"), "x"))
    found = None if is_float(node.outputs[0]) else match(formula, node.outputs[0], {})
    if found is None or not 0 < (scalar(found["divisor"]) or 0) == scalar(found["factor"]):
        return None
    return node.inputs[0] if is_nonnegative(found["x"]) else None


@rules.on("Reshape")
def stacked_and_merged(b: Builder, node: ir.Node) -> ir.Value | None:
    """Tensors that are stacked ahead of their last axis, and merged with it, are concatenated."""
    x = required(node)
    parts, axis = (stacked(x) if made_only_for(x, "Concat") else None) or ([], 0)
    if not parts or axis != rank(x) - 2 or not isinstance(width := dims(x)[-1], int):
        return None
    is_merged = dims(node.outputs[0]) == (*dims(x)[:-2], len(parts) * width)
    return b.Concat(*parts, axis=-1) if is_merged else None


@rules.on("Squeeze")
def one_index(b: Builder, node: ir.Node) -> ir.Value | None:
    maker = made_only_for(node.inputs[0], "Slice") or made_by(node.inputs[0], "Split")
    if maker is None or not is_ranked(maker) or len(ints(node.inputs[-1]) or ()) != 1:
        return None
    x, dropped = required(maker), unit_axes(node)
    if len(node.inputs) != 2 or not isinstance(size := dims(x)[dropped[0]], int):
        return None
    if kind(maker) == "Split":
        unbinds = attribute(maker, "axis", 0) % rank(x) == dropped[0] and len(maker.outputs) == size
        unbinds = unbinds and all(dims(part)[dropped[0]] == 1 for part in maker.outputs)
        index = required(node).index() if unbinds else None
    else:
        start = scalar(maker.inputs[1])
        plain = slice_axes(maker) == dropped and slice_steps(maker) == [1]
        index = start if plain and start is not None and -size <= start < size else None
    return None if index is None else b.Gather(x, index, axis=dropped[0])


@rules.on("Gather")
def stored_positions(b: Builder, node: ir.Node) -> ir.Value | None:
    """Replace a sliced table of position ids by Range. A longer input fails in either form."""
    ids, total = required(node, 1), only_reader(node.outputs[0])
    cut = made_by(ids, "Slice")
    if cut is None or total is None or kind(total) != "Add" or not is_embedding(node):
        return None
    stored, ends = required(cut), as_dims(cut.inputs[2])
    if not is_constant(stored) or dims(stored) != (*[1] * (rank(ids) - 1), dims(required(node))[0]):
        return None
    counts = positions.formula(ids) == positions.Formula((*[0] * (rank(ids) - 1), 1), 0)
    if not counts or not is_ranked(total) or not ends or len(ends) != 1:
        return None
    if ends[0] not in Symbols.of(b.model).members(dims(total.outputs[0])[-2]):
        return None
    if (length := input_sizes(b, ends)) is None or dims(stored)[-1] == 1:
        return None
    count = b.Range(0, b.Squeeze(length, [0]), 1)
    units = list(range(rank(ids) - 1))
    return b.like(node, node.inputs[0], b.Unsqueeze(count, units) if units else count)


@rules.on("Expand")
def stored_fill(b: Builder, node: ir.Node) -> ir.Value | None:
    """Replace a gathered table of equal numbers, such as token types, by ConstantOfShape."""
    x, wanted = required(node), as_dims(node.inputs[1])
    if not made_by(x, "GatherElements", "Slice") or not wanted or not is_ranked(node):
        return None
    if len(wanted) != rank(x) or (found := positions.formula(x)) is None:
        return None
    pairs = zip(dims(x), wanted, strict=True)
    if found.uniform_value is None or not all(a == 1 or positions.fills(a, b) for a, b in pairs):
        return None
    return b.ConstantOfShape(node.inputs[1], value=np.full([1], found.uniform_value, dtype(x)))


@rules.on("Transpose")
def index_first(b: Builder, node: ir.Node) -> ir.Value | None:
    """Move an index out from between two Transposes, as a fused QKV projection has it."""
    gather = made_only_for(node.inputs[0], "Gather")
    first = made_by(gather.inputs[0], "Transpose") if gather else None
    if gather is None or first is None or not is_ranked(gather) or rank(required(gather, 1)):
        return None
    order = list(transpose_perm(first))
    axis = order.pop(attribute(gather, "axis", 0))
    perm = axes.permute([place - (place > axis) for place in order], transpose_perm(node))
    return b.transpose(b.like(gather, first.inputs[0], gather.inputs[1], axis=axis), perm)
