"""Rewrites Scan as a Loop, and the sequences that a Loop grows or an If chooses as tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    captures,
    dims,
    is_tensor,
    kind,
    only_reader,
    operand,
    present,
    rank,
    required,
)
from irconv.core.ops import limits
from irconv.core.ops.support import limit
from irconv.core.rewriting import inline
from irconv.core.shapes.symbols import Symbols, is_minted
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition, remedy
from irconv.passes.decompose.sequences import is_sequence, items


@limit("results of unknown rank")
def NO_SEQUENCE(node: ir.Node) -> bool:
    return not any(map(is_sequence, node.outputs))


@decomposition("If", unless=[NO_SEQUENCE], outputs=None, needs_ranks=False)
def choose_items(
    b: Builder, node: ir.Node, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> list[ir.Value] | None:
    """Lists of one length in both branches become that many outputs."""
    counts = []
    for branch in (then_branch, else_branch):
        lists = [items(b, y) if is_sequence(y) else [y] for y in inline(b, branch)]
        counts.append([len(found or ()) for found in lists])
    if counts[0] != counts[1] or 0 in counts[0]:
        return None

    def flattened(branch: ir.Graph) -> ir.Graph:
        return b.subgraph([], lambda b: [x for y in inline(b, branch) for x in items(b, y) or [y]])

    branches = {"then_branch": flattened(then_branch), "else_branch": flattened(else_branch)}
    results = iter(b.multi("If", sum(counts[0]), condition, **branches))
    return [
        b.SequenceConstruct(*itertools.islice(results, count)) if is_sequence(y) else next(results)
        for y, count in zip(node.outputs, counts[0], strict=True)
    ]


@decomposition("Loop", unless=[NO_SEQUENCE], outputs=None, needs_ranks=False)
def collect_items(
    b: Builder, node: ir.Node, *inputs: ir.Value | None, body: ir.Graph
) -> list[ir.Value] | None:
    """A list that the body appends to becomes a scan output, or a tensor that grows."""
    slot = next((i for i, x in enumerate(body.inputs[2:]) if is_sequence(x)), None)
    if slot is None or (first := items(b, required(node, slot + 2))) is None:
        return None
    added = _appended(body.inputs[slot + 2], body.outputs[slot + 1])
    if not added or not all(map(is_tensor, first + added)):
        return None
    readers = {
        (attribute(use.node, "axis"), attribute(use.node, "new_axis", 0))
        if kind(use.node) == "ConcatFromSequence"
        else None
        for use in node.outputs[slot].uses()
    }
    join = readers.pop() if len(readers) == 1 else None
    if _are_alike(node, body, first + added) or (join and join[1]):
        return _as_scan_output(b, node, body, slot, first)
    if join and not node.outputs[slot].is_graph_output():
        return _as_growing_tensor(b, node, body, slot, first, join[0], added[0])
    return None


def _appended(sequence: ir.Value, result: ir.Value) -> list[ir.Value]:
    """The items that a body appends to a list, or none if it does anything else with the list."""
    added = []
    while sequence is not result:
        reader = only_reader(sequence)
        if not reader or kind(reader) not in ("Identity", "SequenceInsert") or operand(reader, 2):
            return []
        added += present(reader)[1:]
        sequence = reader.outputs[0]
    return [] if result.uses() else added


def _are_alike(node: ir.Node, body: ir.Graph, parts: Sequence[ir.Value]) -> bool:
    """Whether all parts have one shape, which is the same in every iteration."""
    outer = {dim for x in (*present(node), *captures(body)) if is_tensor(x) for dim in dims(x)}
    return all(dims(part) == dims(parts[0]) for part in parts) and all(
        dim in outer or not is_minted(dim) for dim in dims(parts[0])
    )


def _blank(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def _one_step(
    b: Builder, body: ir.Graph, slot: int, given: Sequence[ir.Value]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Inline the body. Returns its outputs without the list, and the items that it appends."""
    empty = b.SequenceEmpty(dtype=body.inputs[slot + 2].dtype)
    results = inline(b, body, [*given[: slot + 2], empty, *given[slot + 2 :]])
    return results, items(b, results.pop(slot + 1)) or []


def _without(values: Sequence, index: int) -> list:
    return [*values[:index], *values[index + 1 :]]


def _as_scan_output(
    b: Builder, node: ir.Node, body: ir.Graph, slot: int, first: list[ir.Value]
) -> list[ir.Value]:
    def step(b: Builder, *given: ir.Value) -> list[ir.Value]:
        results, added = _one_step(b, body, slot, given)
        return [*results, added[0] if single else common.stack(b, added, 0)]

    single = len(_appended(body.inputs[slot + 2], body.outputs[slot + 1])) == 1
    new_body = b.subgraph([_blank(x) for x in _without(list(body.inputs), slot + 2)], step)
    inputs = _without(node.inputs, slot + 2)
    *results, stacked = b.multi("Loop", len(node.outputs), *inputs, body=new_body)
    if not single:
        rest = common.sizes(b, stacked, range(2, rank(stacked)))
        stacked = common.reshape(b, stacked, common.volume(b, stacked, (0, 1)), rest)
    if first:
        stacked = b.Concat(common.stack(b, first, 0), stacked, axis=0)
    results.insert(slot, b.SplitToSequence(stacked, keepdims=0))
    return results


def _as_growing_tensor(
    b: Builder,
    node: ir.Node,
    body: ir.Graph,
    slot: int,
    first: list[ir.Value],
    axis: int,
    example: ir.Value,
) -> list[ir.Value]:
    """Carry the joined items flattened, with their shape, which the first item determines."""
    count, carried = rank(example), len(body.inputs) - 3

    def absorb(b: Builder, state: Sequence[ir.Value], parts: list[ir.Value]) -> list[ir.Value]:
        flat, shape = state
        for part in (common.move_axis(b, part, axis, 0) for part in parts):
            flat = b.Concat(flat, b.Reshape(part, [-1]), axis=0)
            shape = b.Add(b.Mul(shape, [1] + [0] * (count - 1)), b.Shape(part))
        return [flat, shape]

    def step(b: Builder, *given: ir.Value) -> list[ir.Value]:
        results, added = _one_step(b, body, slot, given[:-2])
        return [*results[: carried + 1], *absorb(b, given[-2:], added), *results[carried + 1 :]]

    start = absorb(b, [b.constant([], example), b.constant(np.zeros(count, np.int64))], first)
    flat = ir.Value(type=example.type, shape=ir.Shape([Symbols.of(b.model).unknown()]))
    given = [*map(_blank, _without(list(body.inputs), slot + 2)), flat, _blank(start[1])]
    inputs = [*_without(node.inputs, slot + 2), *start]
    results = b.multi("Loop", len(node.outputs) + 1, *inputs, body=b.subgraph(given, step))
    joined = common.reshape(b, results.pop(carried), results.pop(carried))
    results.insert(slot, b.SequenceConstruct(common.move_axis(b, joined, 0, axis)))
    return results


@decomposition("Scan", unless=[common.UNRANKED_INPUTS], outputs=None, needs_ranks=False)
def scan(
    b: Builder,
    node: ir.Node,
    *inputs: ir.Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[ir.Value] | None:
    count = len(inputs) - num_scan_inputs
    states, scanned = inputs[:count], list(inputs[count:])
    if any(value.shape is None for value in body.outputs[count:]):
        return None
    for i, axis in enumerate(scan_input_axes or ()):
        scanned[i] = common.move_axis(b, scanned[i], axis, 0)
    for i, backwards in enumerate(scan_input_directions or ()):
        scanned[i] = common.flip(b, scanned[i], 0) if backwards else scanned[i]

    def step(b: Builder, index: ir.Value, *now: ir.Value) -> list[ir.Value]:
        return inline(b, body, [*now, *(b.Gather(x, index) for x in scanned)])

    if dims(scanned[0])[0] == 0:  # one step on zeros tells the shapes of the empty results
        blanks = [common.full(b, common.sizes(b, x, range(1, rank(x))), 0, x) for x in scanned]
        steps = inline(b, body, [*states, *blanks])[count:]
        results = [*states, *(common.full(b, b.vector(0, b.Shape(y)), 0, y) for y in steps)]
    else:
        results = common.loop(b, b.size(scanned[0], 0), states, step)
    for i, backwards in enumerate(scan_output_directions or (), count):
        results[i] = common.flip(b, results[i], 0) if backwards else results[i]
    for i, axis in enumerate(scan_output_axes or (), count):
        results[i] = common.move_axis(b, results[i], 0, axis)
    return results


@remedy(limits.SINGLE_TRIP)
def run_once(b: Builder, node: ir.Node) -> list[ir.Value]:
    body, states = attribute(node, "body"), node.inputs[2:]
    counters = zip(body.inputs, (0, True), strict=False)
    first = [b.constant(np.full([1] * rank(x), start), x) for x, start in counters]
    results = inline(b, body, [*first, *states])[1:]
    return [*results[: len(states)], *(b.Unsqueeze(y, [0]) for y in results[len(states) :])]
