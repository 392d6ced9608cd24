"""Sequences and optionals, resolved where they are read, so that none reaches a back end.

A sequence is either a list of tensors that is known here, or the pieces of one tensor. The nodes
that build it are dropped with their last reader.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_tensor,
    kind,
    made_by,
    operand,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.rewriting import inline
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition


def _origin(value: ir.Value) -> ir.Value:
    while alias := made_by(value, "Identity"):
        value = required(alias)
    return value


def items(b: Builder, sequence: ir.Value) -> list[ir.Value] | None:
    """The sequence's tensors, if their number and order are fixed."""
    edits = []
    while edit := made_by(_origin(sequence), "SequenceInsert", "SequenceErase"):
        edits.append(edit)
        sequence = required(edit)
    if start := made_by(_origin(sequence), "SequenceConstruct", "SequenceEmpty"):
        found = present(start)
    elif (split := _split_of(sequence)) and (count := scalar(_count(b, split))) is not None:
        found = [_piece(b, split, b.constant([index])) for index in range(count)]
    else:
        return None
    for edit in reversed(edits):
        inserts = kind(edit) == "SequenceInsert"
        given = operand(edit, 2 if inserts else 1)
        position = len(found) - (not inserts) if given is None else scalar(given)
        if position is None or not -len(found) <= position < len(found) + inserts:
            return None
        if inserts:
            found.insert(position, required(edit, 1))
        else:
            del found[position]
    return found


def _split_of(sequence: ir.Value) -> ir.Node | None:
    split = made_by(_origin(sequence), "SplitToSequence")
    return split if split and all(map(is_tensor, present(split))) else None


def _drops_axis(split: ir.Node) -> bool:
    return operand(split, 1) is None and not attribute(split, "keepdims", 1)


def _lengths(b: Builder, split: ir.Node) -> ir.Value:
    """A vector of the pieces' lengths, or a scalar if they all have one length."""
    return b.cast(operand(split, 1) or b.constant(1), np.int64)


def _count(b: Builder, split: ir.Node) -> ir.Value:
    lengths, total = _lengths(b, split), b.size(required(split), attribute(split, "axis", 0))
    return b.size(lengths, 0) if rank(lengths) else b.Div(b.Add(total, b.Sub(lengths, 1)), lengths)


def _piece(b: Builder, split: ir.Node, index: ir.Value) -> ir.Value:
    x, axis, length = required(split), attribute(split, "axis", 0), _lengths(b, split)
    if _drops_axis(split):
        return b.Gather(x, common.as_scalar(b, index), axis=axis)
    if (known := scalar(index)) is None or known < 0:
        index = common.wrapped(b, index, _count(b, split))
    if rank(length) == 0:
        start = b.Mul(index, length)
        return b.slice(x, axis, start, b.Add(start, length))
    end = b.Gather(b.CumSum(length, 0), index)
    return b.slice(x, axis, b.Sub(end, b.Gather(length, index)), end)


@decomposition("SequenceLength", needs_ranks=False)
def length(b: Builder, node: ir.Node, sequence: ir.Value) -> ir.Value | None:
    if split := _split_of(sequence):
        return common.as_scalar(b, _count(b, split))
    return None if (found := items(b, sequence)) is None else b.constant(len(found))


@decomposition("SequenceAt", needs_ranks=False)
def item_at(b: Builder, node: ir.Node, sequence: ir.Value, position: ir.Value) -> ir.Value | None:
    if not is_tensor(position):
        return None
    if split := _split_of(sequence):
        return _piece(b, split, common.as_size(b, position))
    if not (found := items(b, sequence)):
        return None
    if (known := scalar(position)) is not None:
        return found[known] if -len(found) <= known < len(found) else None
    if not all(map(is_tensor, found)) or len(set(map(rank, found))) > 1:
        return None
    index = common.as_scalar(b, b.cast(position, np.int64))
    if all(dims(item) == dims(found[0]) for item in found):
        return b.Gather(common.stack(b, found, 0), index)
    return _choose(b, common.wrapped(b, index, len(found)), found)


def _choose(b: Builder, index: ir.Value, options: Sequence[ir.Value], first: int = 0) -> ir.Value:
    """Select one of several tensors of different shapes, by a binary tree of Ifs."""
    if (half := len(options) // 2) == 0:
        return options[0]
    return b.If(
        b.Less(index, first + half),
        then_branch=b.subgraph([], lambda b: [_choose(b, index, options[:half], first)]),
        else_branch=b.subgraph([], lambda b: [_choose(b, index, options[half:], first + half)]),
    )


@decomposition("ConcatFromSequence", needs_ranks=False)
def join(
    b: Builder, node: ir.Node, sequence: ir.Value, *, axis: int, new_axis: int
) -> ir.Value | None:
    if (split := _split_of(sequence)) and _drops_axis(split):
        x = required(split)
        axis %= rank(x) - (not new_axis)
        x = common.move_axis(b, x, attribute(split, "axis", 0), axis)
        if new_axis:
            return x
        before, after = (common.sizes(b, x, r) for r in (range(axis), range(axis + 2, rank(x))))
        return common.reshape(b, x, before, common.volume(b, x, (axis, axis + 1)), after)
    if split and not new_axis and (attribute(split, "axis", 0) - axis) % rank(required(split)) == 0:
        return required(split)
    if not (found := items(b, sequence)):
        return None
    return common.stack(b, found, axis) if new_axis else b.Concat(*found, axis=axis)


@decomposition("SequenceMap", outputs=None, needs_ranks=False)
def map_items(
    b: Builder, node: ir.Node, *inputs: ir.Value, body: ir.Graph
) -> list[ir.Value] | None:
    if any(x.type is None for x in inputs):
        return None

    def apply(b: Builder, index: ir.Value) -> list[ir.Value] | None:
        given = [item_at(b, node, x, index) if is_sequence(x) else x for x in inputs]
        return inline(b, body, given) if all(given) else None

    if (count := length(b, node, inputs[0])) is None or apply(b, b.constant(0)) is None:
        return None
    if scalar(count) is not None:
        rows = [apply(b, b.constant(index)) or [] for index in range(scalar(count))]
        return [b.SequenceConstruct(*column) for column in zip(*rows, strict=True)]
    if not all(_split_of(x) for x in inputs if is_sequence(x)):
        return None

    def append(b: Builder, index: ir.Value, *lists: ir.Value) -> list[ir.Value]:
        return list(map(b.SequenceInsert, lists, apply(b, index) or []))

    return common.loop(b, count, [b.SequenceEmpty(dtype=y.dtype) for y in node.outputs], append)


def is_sequence(value: ir.Value) -> bool:
    """Whether the value is an ONNX sequence, not a tensor."""
    return isinstance(value.type, ir.SequenceType)


@decomposition("OptionalHasElement", needs_ranks=False)
def has_element(b: Builder, node: ir.Node, x: ir.Value | None = None) -> ir.Value | None:
    if x is not None and (wrapper := made_by(_origin(x), "Optional")):
        return b.constant(bool(present(wrapper)))
    return b.constant(x is not None) if x is None or _is_bare(x) else None


@decomposition("OptionalGetElement", needs_ranks=False)
def get_element(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    if wrapper := made_by(_origin(x), "Optional"):
        return operand(wrapper, 0)
    return x if _is_bare(x) else None


def _is_bare(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType | ir.SequenceType)
