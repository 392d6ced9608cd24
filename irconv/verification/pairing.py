"""Finds each tensor's counterpart in a second model, which may share no name with the first.

In order of preference, it is the one in the same place of a graph of the same make, the one with
nearly the same values, or the one that is computed next from the counterparts of its operands.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from irconv.core import axes, dtypes
from irconv.core.ops import families
from irconv.verification import tensor_similarity
from irconv.verification.dataflow import Dataflow
from irconv.verification.graph_runtime import Tensors
from irconv.verification.tensor_similarity import View

REACH = 32  # tensors; how far a search goes from the last pair
_MOVES = families.RESHAPES | {"Cast", "Identity", "Transpose"}


@dataclass(frozen=True)
class Pair:
    """`other.transpose(perm)` has the elements of the source's tensor in its order."""

    other: str
    perm: axes.Perm
    may_reshape: bool = True


class _Side:
    def __init__(self, flow: Dataflow, tensors: Tensors) -> None:
        self.flow = flow
        arrays = {x: tensors[x] for x in flow.steps if isinstance(tensors[x], np.ndarray)}
        self.arrays = {name: x for name, x in arrays.items() if dtypes.is_real(x.dtype)}
        self.varying = {x: array for x, array in self.arrays.items() if x in flow.varying}
        self.keys: dict[str, str] = {}  # paired tensors have the same key
        self.claimed: set[str] = set()  # paired by value; a search stops at these
        self.roots = {name: name for name in flow.readers}  # what a tensor is merely moved from
        for name, step in flow.steps.items():
            if step.origin.operator in _MOVES and (operands := self.operands(name)):
                self.roots[name] = self.roots[operands[0]]

    def operator(self, name: str) -> str:
        return self.flow.steps[name].origin.operator

    def operands(self, name: str) -> list[str]:
        return [x for x in self.flow.operands(name) if x in self.flow.varying]

    def key(self, name: str) -> str | None:
        return self.keys.get(self.roots[name])

    def frontier(self, name: str) -> tuple[frozenset[str], int]:
        """The keys of the nearest paired ancestors, and the number of tensors in between."""
        keys: set[str] = set()
        between: set[str] = set()
        pending = self.operands(name)
        while pending and len(between) <= REACH:
            root = self.roots[pending.pop()]
            if root in self.keys:
                keys.add(self.keys[root])
            elif root in self.claimed:
                return frozenset(), 0
            elif root not in between:
                between.add(root)
                pending += self.operands(root)
        return frozenset(() if pending else keys), len(between)

    def following(self, keys: frozenset[str]) -> list[str]:
        """The unpaired tensors just after those with the keys."""
        queue = [name for name, key in self.keys.items() if key in keys]
        limit = len(queue) + REACH
        for name in queue:
            for reader in self.flow.readers[name] if len(queue) < limit else ():
                is_free = reader not in self.keys and reader not in self.claimed
                if is_free and reader in self.flow.varying and reader not in queue:
                    queue.append(reader)
        return [x for x in queue if x in self.varying and self.roots[x] == x and not self.key(x)]


def pairs(
    flows: tuple[Dataflow, Dataflow], tensors: tuple[Tensors, Tensors], inputs: Mapping[str, Pair]
) -> dict[str, Pair]:
    """Pair the tensors of two models, given one run of each on the same inputs."""
    own, other = _Side(flows[0], tensors[0]), _Side(flows[1], tensors[1])
    alike = tensor_similarity.matches(own.varying, other.varying)
    own.claimed = {own.roots[name] for name in alike}
    other.claimed = {other.roots[name] for name, _ in alike.values()}
    twins, found = _twins(own, other), dict(inputs)

    def join(name: str, counterpart: str) -> None:
        key = own.key(name) or other.key(counterpart) or name
        own.keys.setdefault(own.roots[name], key)
        other.keys.setdefault(other.roots[counterpart], key)

    for name, pair in inputs.items():
        join(name, pair.other)
    for name, array in own.arrays.items():
        twin, operands = twins.get(name), own.operands(name)
        if twin and {own.key(x) for x in operands} == {other.key(x) for x in other.operands(twin)}:
            if all(x in found and axes.is_identity(found[x].perm) for x in operands):
                found[name] = Pair(twin, axes.identity(other.arrays[twin].ndim), may_reshape=False)
            else:
                _, perm = tensor_similarity.nearest_layout(array, other.arrays[twin])
                found[name] = Pair(twin, perm)
        elif view := alike.get(name) or _next_in_flow(own, other, name):
            found[name] = Pair(*view)
        if name in found and name in own.varying:
            join(name, found[name].other)
    return {name: pair for name, pair in found.items() if name not in inputs}


def _twins(own: _Side, other: _Side) -> dict[str, str]:
    """Pair by name, or by position if one graph is the other with new names."""
    named = {name: name for name in own.arrays if name in other.arrays}
    if len(own.arrays) != len(other.arrays) or len(named) > len(own.arrays) / 2:
        return named
    placed = dict(zip(own.arrays, other.arrays, strict=True))
    same = sum(own.operator(a) == other.operator(b) for a, b in placed.items())
    return placed if same >= max(len(placed) - 2, 0.8 * len(placed)) else named


def _next_in_flow(own: _Side, other: _Side, name: str) -> View | None:
    """Pair by dataflow. A direct reader may pair with another operator that has no match."""
    if name not in own.varying or own.roots[name] != name:
        return None
    (keys, depth), array = own.frontier(name), own.arrays[name]
    rivals = {own.operator(x) for x in own.following(keys)}
    ranked = []
    for candidate in other.following(keys):
        its_keys, its_depth = other.frontier(candidate)
        is_akin = own.operator(name) == other.operator(candidate)
        is_direct = depth == its_depth == 0 and other.arrays[candidate].size == array.size
        fits = is_akin or (is_direct and other.operator(candidate) not in rivals)
        if fits and its_keys == keys:
            distance, perm = tensor_similarity.nearest_layout(array, other.arrays[candidate])
            ranked.append(((its_depth, not is_akin, distance), (candidate, perm)))
    return min(ranked)[1] if ranked else None
