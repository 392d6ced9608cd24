"""Pairs the nodes of two graphs, in about linear time, without looking at names or order.

Nodes with equal ancestors, equal weights or equal descendants are paired first. Each pair then
tries to pair its neighbours. A looser test is used only when no pair has a stricter one left.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from irconv.debug.vertices import INPUT, OUTPUT, Vertex, Vertices

MOST_BEYOND = 32  # vertices that are looked at past a direct neighbour

Near = tuple[Hashable, Vertex]  # with how it is joined to the pair, or with its key
Neighbours = Callable[[Vertex], list[Near]]


class _Test(NamedTuple):
    key: Callable[[Hashable, Vertex], Hashable]
    steps: int = 1  # more lead past nodes that were added or removed
    takes_ties: bool = False


_TESTS = (
    _Test(lambda slot, v: (slot, v.content)),
    _Test(lambda slot, v: v.content),
    _Test(lambda slot, v: (slot, v.form)),
    _Test(lambda slot, v: (slot, v.form, _context(v))),
    _Test(lambda slot, v: v.form, steps=2),
    _Test(lambda slot, v: (slot, v.kind)),
    _Test(lambda slot, v: v.form, steps=4),
    _Test(lambda slot, v: v.form, takes_ties=True),
    _Test(lambda slot, v: v.kind, steps=2),
    _Test(lambda slot, v: v.kind, takes_ties=True),
    _Test(lambda slot, v: (slot, len(v.operands), len(v.readers))),  # one operator for another
)


def _context(v: Vertex) -> Hashable:
    """The forms of a vertex's readers and producers, which tell similar vertices apart."""
    after = sorted((slot, reader.form) for slot, reader in v.readers[:MOST_BEYOND])
    return tuple(after), tuple(producer.form for producer, _ in v.operands.values())


def align(a: Vertices, b: Vertices) -> dict[Vertex, Vertex]:
    """Map each paired vertex to its partner, in both directions."""
    return _Alignment(a, b).partners


class _Alignment:
    def __init__(self, a: Vertices, b: Vertices) -> None:
        self.partners: dict[Vertex, Vertex] = {}
        self._waiting: list[collections.deque[Vertex]] = [collections.deque() for _ in _TESTS]
        self._pair_ports(a.inputs, b.inputs)
        self._pair_ports(a.outputs, b.outputs)
        anchors: list[Callable[[Vertex], Hashable]] = [
            lambda v: (v.upstream, v.downstream),
            lambda v: v.upstream,
            lambda v: v.content if v.has_weights else v,
            lambda v: v.downstream,
        ]
        for key in anchors:
            self._pair_by([(key(v), v) for v in a.all], [(key(v), v) for v in b.all])
        self._spread()

    def _pair_ports(self, a: Sequence[Vertex], b: Sequence[Vertex]) -> None:
        """By position, as callers pass them. If one has more, names may tell which are new."""
        named = {v.name: v for v in b} if len(a) != len(b) else {}
        for v in a:
            if v.name in named:
                self._pair(v, named.pop(v.name))
        rests = ([v for v in side if v not in self.partners] for side in (a, b))
        for x, y in zip(*rests, strict=False):
            self._pair(x, y)

    def _pair(self, x: Vertex, y: Vertex) -> None:
        self.partners[x], self.partners[y] = y, x
        self._waiting[0].append(x)

    def _pair_by(self, a: Iterable[Near], b: Iterable[Near], takes_ties: bool = False) -> None:
        groups: dict[Hashable, tuple[dict, dict]] = collections.defaultdict(lambda: ({}, {}))
        for side, keyed in enumerate((a, b)):
            for key, v in keyed:
                if self._is_open(v):
                    groups[key][side][v] = None
        for xs, ys in groups.values():
            if takes_ties or len(xs) == len(ys) == 1:
                ordered = (
                    sorted(side, key=lambda v: (_context(v), v.downstream)) for side in (xs, ys)
                )
                for x, y in zip(*ordered, strict=False):
                    if self._is_open(x) and self._is_open(y):
                        self._pair(x, y)

    def _is_open(self, v: Vertex) -> bool:
        return v not in self.partners and v.kind not in (INPUT, OUTPUT)

    def _spread(self) -> None:
        while any(self._waiting):
            level = next(level for level, queue in enumerate(self._waiting) if queue)
            x, test = self._waiting[level].popleft(), _TESTS[level]
            is_pending = False
            for neighbours in (_producers, _readers):
                a, b = (self._rings(v, neighbours, test) for v in (x, self.partners[x]))
                if a and b:
                    is_pending = True
                    self._pair_by(*_most_alike(a, b), test.takes_ties)
            if is_pending and level + 1 < len(_TESTS):
                self._waiting[level + 1].append(x)

    def _rings(self, v: Vertex, neighbours: Neighbours, test: _Test) -> list[list[Near]]:
        """The unpaired vertices one step away, those one more step from them, and so on."""
        rings, reached = [], neighbours(v)
        while ring := [(test.key(slot, w), w) for slot, w in reached if self._is_open(w)]:
            rings.append(ring)
            if len(rings) == test.steps:
                break
            reached = [near for _, w in ring[:MOST_BEYOND] for near in neighbours(w)[:MOST_BEYOND]]
        return rings


def _most_alike(a: list[list[Near]], b: list[list[Near]]) -> tuple[list[Near], list[Near]]:
    """The ring of each side that shares most keys with the other's. Nearer rings win a tie."""

    def distance(places: tuple[int, ...]) -> tuple[float, int]:
        x, y = ({key for key, _ in ring} for ring in (a[places[0]], b[places[1]]))
        return -len(x & y) / len(x | y), sum(places)

    i, j = min(itertools.product(range(len(a)), range(len(b))), key=distance)
    return a[i], b[j]


def _producers(v: Vertex) -> list[Near]:
    return [(slot, producer) for slot, (producer, _) in v.operands.items()]


def _readers(v: Vertex) -> list[Near]:
    return [((slot, reader.operands[slot][1]), reader) for slot, reader in v.readers]
