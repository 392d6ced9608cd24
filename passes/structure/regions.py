"""Splits a list of nodes into nested regions, at the points that only one tensor crosses."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from irconv.core.blocks import Block
from irconv.passes.structure.order import reads


class _Edge(NamedTuple):
    value: ir.Value
    start: int
    end: int


def find(nodes: Sequence[ir.Node]) -> list[ir.Node | Block]:
    """Each region is split again without its longest edges, so the time is O(n log n)."""
    places = {node: index for index, node in enumerate(nodes)}
    first = nodes[0].inputs[:1] if nodes else ()
    edges = [
        _Edge(value, places.get(value.producer(), -1), index)  # type: ignore[arg-type]
        for index, node in enumerate(nodes)
        for value in reads(node)
        if value.producer() in places or value in first
    ]
    return _cut(nodes, 0, len(nodes), edges)


def _cut(
    nodes: Sequence[ir.Node], low: int, high: int, edges: Sequence[_Edge]
) -> list[ir.Node | Block]:
    while len(cuts := _cut_points(low, high, edges)) == 2 and high - low > 1:
        edges = _shorter(edges, low)
    ending = collections.defaultdict(list)
    for edge in edges:
        ending[edge.end].append(edge)
    items: list[ir.Node | Block] = []
    for start, stop in itertools.pairwise(cuts):
        if stop - start == 1:
            items.append(nodes[start])
        else:
            inner = [edge for index in range(start, stop) for edge in ending[index]]
            items.append(Block("", (), _cut(nodes, start, stop, inner)))
    return items


def _cut_points(low: int, high: int, edges: Sequence[_Edge]) -> list[int]:
    """The two ends, and the points between them that at most one tensor crosses."""
    spans = {edge.value: (max(edge.start + 1, low), edge.end) for edge in edges}
    changes = [0] * (high - low + 1)
    for first, last in spans.values():
        changes[first - low] += 1
        changes[last + 1 - low] -= 1
    alive = enumerate(itertools.accumulate(changes), low)
    return [place for place, count in alive if count <= 1 or place in (low, high)]


def _shorter(edges: Sequence[_Edge], low: int) -> list[_Edge]:
    """Drop edges over half the longest, and all edges of a tensor that has 3 or more such."""
    lengths = [edge.end - max(edge.start, low - 1) for edge in edges]
    limit = max(lengths) // 2
    far = collections.Counter(e.value for e, n in zip(edges, lengths, strict=True) if n > limit)
    return [e for e, n in zip(edges, lengths, strict=True) if n <= limit and far[e.value] < 3]
