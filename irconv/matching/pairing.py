"""Pairs the user's layers with the source's, by their place in the dataflow.

The pairs spread from the inputs: two layers are partners if they have one form and their parents
are partners. Siblings of one form, such as a query and a key, are told apart by their settings and
by what follows them. Where that leaves a tie, the pairing is ambiguous.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import linear_sum_assignment

from irconv.core.graph import attribute
from irconv.matching import settings
from irconv.matching.layers import PORT, Layer

Traits = collections.Counter[object]

_NEAR = 8  # how much more a layer's own surroundings count than what lies beyond
_SHARED = 10**7  # the cost of giving one shared weight two of the source's
_PINNED = 10**10  # the cost of contradicting the mapping file


@dataclass
class Pairing:
    """The paired layers, and those that are left over or ambiguous."""

    partners: dict[Layer, Layer] = field(default_factory=dict)  # from the user's to the source's
    wrong_shapes: dict[Layer, Layer] = field(default_factory=dict)  # paired by place alone
    extra: list[Layer] = field(default_factory=list)  # the user's alone
    missing: list[Layer] = field(default_factory=list)  # the source's alone
    ties: list[tuple[list[Layer], list[Layer]]] = field(default_factory=list)


def pair(ours: Sequence[Layer], theirs: Sequence[Layer], mapping: Mapping[str, str]) -> Pairing:
    """Pair the layers. `mapping` has the source's weight names, keyed by the user's."""
    return _Walk(ours, theirs, mapping).run()


class _Walk:
    def __init__(
        self, ours: Sequence[Layer], theirs: Sequence[Layer], mapping: Mapping[str, str]
    ) -> None:
        self._result, self._mapping = Pairing(), mapping
        self._open = [dict.fromkeys(x for x in side if x.kind != PORT) for side in (ours, theirs)]
        self._places: dict[Layer, frozenset[Layer]] = {}  # what a settled layer counts as
        self._given: dict[str, set[str]] = collections.defaultdict(set)
        self._traits = functools.cache(_traits)
        ports = {layer.family: layer for layer in theirs if layer.kind == PORT}
        for layer in ours:
            if layer.family in ports:
                self._join(layer, ports[layer.family], self._result.partners)

    def run(self) -> Pairing:
        while any(self._open):
            ours, theirs = (
                [x for x in side if all(parent in self._places for parent in x.parents)]
                for side in self._open
            )
            if not self._pair_alike(ours, theirs, lambda x: (x.signature, self._place(x))):
                self._resynchronise(ours, theirs)
        return self._result

    def _place(self, layer: Layer) -> frozenset[Layer]:
        return frozenset().union(*(self._places[parent] for parent in layer.parents))

    def _pair_alike(
        self, ours: list[Layer], theirs: list[Layer], key: Callable[[Layer], object]
    ) -> bool:
        groups: dict[object, tuple[list[Layer], list[Layer]]] = {}
        for side, layers in enumerate((ours, theirs)):
            for layer in layers:
                groups.setdefault(key(layer), ([], []))[side].append(layer)
        met = [group for group in groups.values() if all(group)]
        for group in met:
            self._assign(*group)
        return bool(met)

    def _assign(self, ours: list[Layer], theirs: list[Layer]) -> None:
        if len(ours) == len(theirs) == 1:
            return self._join(ours[0], theirs[0], self._result.partners)
        costs = np.array([[self._cost(a, b) for b in theirs] for a in ours], np.float64)
        chosen = list(zip(*linear_sum_assignment(costs), strict=True))
        tied = set()
        for (i, j), (k, m) in itertools.combinations(chosen, 2):
            is_even = costs[i, j] + costs[k, m] == costs[i, m] + costs[k, j]
            if is_even and _differ(ours[i], ours[k]) and _differ(theirs[j], theirs[m]):
                tied |= {(i, j), (k, m)}
        if tied:
            rows, columns = map(sorted, zip(*tied, strict=True))
            self._result.ties.append(([ours[i] for i in rows], [theirs[j] for j in columns]))
        for i, j in chosen:
            self._join(ours[i], theirs[j], self._result.partners)

    def _cost(self, ours: Layer, theirs: Layer) -> int:
        a, b = self._traits(ours), self._traits(theirs)
        cost = (a - b).total() + (b - a).total()
        cost += _NEAR**2 * len(self._place(ours) ^ self._place(theirs))
        earlier = set().union(*(self._given[name] for name in ours.main.names))
        cost += _SHARED if earlier and earlier.isdisjoint(theirs.main.names) else 0
        pinned = {self._mapping[name] for name in ours.weights if name in self._mapping}
        return cost + _PINNED if pinned and pinned.isdisjoint(theirs.weights) else cost

    def _resynchronise(self, ours: list[Layer], theirs: list[Layer]) -> None:
        """Get past a difference, by skipping a layer of a kind that one side has more of."""
        counts = [collections.Counter(layer.signature for layer in side) for side in self._open]
        extra = [x for x in ours if counts[0][x.signature] > counts[1][x.signature]]
        missing = [x for x in theirs if counts[1][x.signature] > counts[0][x.signature]]
        for a, b in itertools.product(extra, missing):
            is_comparable = a.is_stock and b.is_stock and _has_same_role(a, b)
            if is_comparable and self._place(a) == self._place(b):
                return self._join(a, b, self._result.wrong_shapes)
        if extra or missing:
            return self._skip(min([*missing, *extra], key=lambda layer: layer.is_stock))
        near = [
            (a, b)
            for a, b in itertools.product(ours, theirs)
            if a.signature == b.signature and self._place(a) & self._place(b)
        ]
        if near:
            ours, theirs = (list(dict.fromkeys(side)) for side in zip(*near, strict=True))
        if not self._pair_alike(ours, theirs, lambda layer: layer.signature):
            self._skip([*theirs, *ours][0])

    def _join(self, ours: Layer, theirs: Layer, record: dict[Layer, Layer]) -> None:
        record[ours] = theirs
        self._places[ours] = self._places[theirs] = frozenset({theirs})
        self._open[0].pop(ours, None)
        self._open[1].pop(theirs, None)
        for name in ours.main.names if ours.parts else ():
            self._given[name].update(theirs.main.names)

    def _skip(self, layer: Layer) -> None:
        is_ours = layer in self._open[0]
        (self._result.extra if is_ours else self._result.missing).append(layer)
        self._places[layer] = self._place(layer)
        del self._open[0 if is_ours else 1][layer]


def _has_same_role(a: Layer, b: Layer) -> bool:
    """Whether one could have been written for the other: their main tensors have one role."""
    return next(iter(a.parts)) == next(iter(b.parts))


def _differ(a: Layer, b: Layer) -> bool:
    pairs = zip(a.parts.values(), b.parts.values(), strict=False)
    return not all(np.array_equal(one.array, other.array) for one, other in pairs)


def _traits(layer: Layer) -> Traits:
    """A fingerprint of a layer that uses no names: its settings, parents and descendants."""
    traits: Traits = collections.Counter()
    marks = {mark for path in layer.parents.values() for mark in path.marks}
    if layer.backward or (layer.node and attribute(layer.node, "direction") == "reverse"):
        marks.add("backward")
    offsets = sorted(path.offset for path in layer.parents.values())
    for trait in (*marks, *offsets, *_own(layer)):
        traits["own", trait] += _NEAR
    level, seen = [layer], {layer}
    for depth in itertools.count():
        following = []
        for child, path in (edge for item in level for edge in item.children.items()):
            for trait in (path.offset, *path.marks):
                traits[depth, child.signature, trait] += 1 if depth else _NEAR
            if child not in seen:
                seen.add(child)
                following.append(child)
                traits.update((depth, child.signature, trait) for trait in _own(child))
        if not (level := following):
            break
    return traits


def _own(layer: Layer) -> list[object]:
    return list(settings.of_layer(layer).items())
