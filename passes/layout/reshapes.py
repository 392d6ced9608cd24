"""Decides whether a Reshape can work in the other layout."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from irconv.core import axes, provenance, weights
from irconv.core.axes import Perm
from irconv.core.builder import Builder, can_reshape
from irconv.core.graph import (
    Dim,
    dims,
    is_constant,
    is_ranked,
    kind,
    made_only_for,
    only_reader,
    operand,
    present,
    required,
)
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR
from irconv.core.shapes.symbols import same_product
from irconv.core.training import Kind
from irconv.passes.layout.moves import Move

_PER_ELEMENT = families.UNARY | {"Clip", "Dropout", Kind.STOP_GRADIENT}


def follow(node: ir.Node, value: ir.Value, perm: Perm, preferred: Perm | None) -> Move | None:
    """Like `moves.follow`. `preferred` is the permutation wanted on the node's other side."""
    x, y = required(node), node.outputs[0]
    if value not in (x, y) or not is_ranked(node) or 0 in dims(x):
        return None
    other = y if value is x else x
    found = _carried_over(dims(value), dims(other), perm, preferred)
    if found is None:
        return _into_linear(node, perm) if value is x else _out_of_linear(node, perm)
    before, after = (perm, found) if value is x else (found, perm)
    moved, shape = axes.permute(dims(x), before), axes.permute(dims(y), after)
    if not can_reshape(moved, shape):
        return None

    def build(b: Builder, inputs: list) -> list[ir.Value]:
        if kind(node) == "Flatten" and moved[0] == shape[0]:
            return [b.Flatten(inputs[0])]
        return [_by_unit_axes(b, inputs[0], moved, shape) or b.reshape(inputs[0], shape, moved)]

    return Move({0: before}, after, build)


def _by_unit_axes(
    b: Builder, x: ir.Value, own: tuple[Dim, ...], shape: Sequence[Dim]
) -> ir.Value | None:
    """Reshape by one Squeeze or Unsqueeze if possible, since those need no sizes."""
    longer, shorter = sorted([own, tuple(shape)], key=len, reverse=True)
    units = [axis for axis, size in enumerate(longer) if size == 1]
    for extra in itertools.combinations(units, len(longer) - len(shorter)):
        if extra and tuple(s for axis, s in enumerate(longer) if axis not in extra) == shorter:
            return b.op("Squeeze" if longer == own else "Unsqueeze", x, list(extra))
    return None


def same_data_as(b: Builder, x: ir.Value, shape: Sequence[Dim]) -> ir.Value:
    """Reshape `x` to a shape that differs only in where its axes of size 1 are."""
    if sum(not isinstance(size, int) for size in shape[1:]) <= 1 and shape[0] == dims(x)[0]:
        return b.reshape(x, shape)
    sizes = tuple(size for size in shape if size != 1)
    bare = _by_unit_axes(b, x, dims(x), sizes) or x
    return _by_unit_axes(b, bare, sizes, shape) or bare


def groups_of(a: tuple[Dim, ...], b: tuple[Dim, ...]) -> list[tuple[list[int], list[int]]]:
    """Pair up the runs of axes that hold the same elements in both shapes, ignoring size 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b))
    groups = []
    while left:
        lengths = itertools.product(range(1, len(left)), range(1, len(right)))
        fitting = (
            (i, j)
            for i, j in lengths
            if same_product(axes.permute(a, left[:i]), axes.permute(b, right[:j]))
        )
        i, j = next(fitting, (len(left), len(right)))
        groups.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return groups


def _carried_over(
    shape: tuple[Dim, ...], other: tuple[Dim, ...], perm: Perm, preferred: Perm | None
) -> Perm | None:
    """The permutation of `other` that orders the elements as `perm` does those of `shape`."""
    order = [axis for axis in perm if shape[axis] != 1]
    groups = sorted(groups_of(shape, other), key=lambda group: order.index(group[0][0]))
    if [axis for own, _ in groups for axis in own] != order:
        return None
    wanted, count = [axis for _, theirs in groups for axis in theirs], len(other)
    units = [axis for axis in range(count) if other[axis] == 1]
    usual = [axes.to_last(count), axes.to_first(count)] if count > 2 else []
    spare = (*units[:1], *wanted, *units[1:])
    candidates = (p for p in (preferred, axes.identity(count), *usual, spare) if p is not None)
    fitting = (p for p in candidates if [axis for axis in p if other[axis] != 1] == wanted)
    return next((p for p in fitting if len(p) == count), None)


def _features(flat: ir.Value, full: ir.Value, perm: Perm) -> tuple[int, ...] | None:
    """The sizes that `flat` merges into its second axis, if the batch stays where it is."""
    batch, *sizes = dims(full)
    fixed = tuple(size for size in sizes if isinstance(size, int))
    plain = perm[0] == 0 and dims(flat)[:-1] == (batch,) and len(fixed) == len(sizes)
    return fixed if plain else None


def _has_fixed_weights(node: ir.Node) -> bool:
    return kind(node) == LINEAR and all(map(is_constant, present(node)[1:]))


def _reorder(
    b: Builder, linear: ir.Node, index: int, axis: int, sizes: tuple[int, ...], perm: Perm
) -> None:
    """Permute the flattened features along one axis of a Linear's weight or bias."""
    if (weight := operand(linear, index)) is None:
        return
    shape = weights.shape_of(weight)
    order = [
        *range(axis),
        *(axis + p - 1 for p in perm[1:]),
        *range(axis + len(sizes), len(shape) + len(sizes) - 1),
    ]
    spread = weights.reshape(weight, [*shape[:axis], *sizes, *shape[axis + 1 :]])
    moved = weights.reshape(weights.transpose(spread, order), shape)
    linear.replace_input_with(index, b.adopt(moved))


def _into_linear(node: ir.Node, perm: Perm) -> Move | None:
    """Flatten, then Linear: the permutation goes into the weights' columns."""
    between = [node.outputs[0]]
    while (reader := only_reader(between[-1])) and kind(reader) in _PER_ELEMENT:
        between.append(reader.outputs[0])
    sizes, linears = _features(between[0], required(node), perm), between[-1].consumers()
    if sizes is None or between[-1].is_graph_output() or not all(map(_has_fixed_weights, linears)):
        return None

    def build(b: Builder, inputs: list) -> list[ir.Value]:
        for linear in linears:
            _reorder(b, linear, 1, 1, sizes, perm)
        for value in between:
            provenance.disown(value)
        return [b.Flatten(inputs[0])]

    return Move({0: perm}, None, build)


def _out_of_linear(node: ir.Node, perm: Perm) -> Move | None:
    """Linear, then Reshape: the permutation goes into the weights' rows."""
    between = [required(node)]
    while maker := made_only_for(between[-1], *_PER_ELEMENT):
        between.append(required(maker))
    sizes, linear = _features(between[0], node.outputs[0], perm), made_only_for(between[-1], LINEAR)
    if sizes is None or linear is None or not _has_fixed_weights(linear):
        return None

    def build(b: Builder, inputs: list) -> list[ir.Value]:
        for index in (1, 2):
            _reorder(b, linear, index, 0, sizes, perm)
        for value in between:
            provenance.disown(value)
        return [b.Reshape(inputs[0], [0, *axes.permute((0, *sizes), perm)[1:]])]

    return Move({}, perm, build)
