"""Finds sizes at which conditions hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from irconv.core.constraints.conditions import Condition

_DENSE = 4096  # every size up to this is tried, and so is every size this near to a stated number
_LARGEST = 2**40
_MOST_STEPS = 5000
_SCANNED = 2**16  # sizes that `as_remainder` tries


def nearest(conditions: Sequence[Condition], wanted: Mapping[str, int]) -> dict[str, int] | None:
    """Sizes near `wanted` at which all conditions hold, or None if none were found.

    `wanted` has an entry for each name in the conditions. A size that they allow stays as it is.
    """
    found = dict(wanted)
    for group in _independent(conditions):
        if not all(item.holds(found) for item in group):
            if (solution := _Search(group, wanted).solve({})) is None:
                return None
            found |= solution
    return found


def as_remainder(conditions: Sequence[Condition]) -> Condition | None:
    """One condition such as `H % 16 == 0` that is equivalent to all of these, if there is one."""
    names = {name for item in conditions for name in item.names}
    numbers = [number for item in conditions for number in item.numbers]
    if len(names) != 1 or max(numbers, default=0) > _SCANNED // 16:
        return None
    (name,) = names
    sizes = np.arange(1, _SCANNED + 1)
    with np.errstate(all="ignore"):
        for item in conditions:
            sizes = sizes[item.where({name: sizes})]
    if len(sizes) < 2 or (step := int(sizes[1] - sizes[0])) == 1:
        return None
    first = int(sizes[0])
    if not np.array_equal(sizes, np.arange(first, _SCANNED + 1, step)):
        return None
    bound = f" and {name} >= {first}" if first > step else ""
    return Condition.parse(f"{name} % {step} == {first % step}{bound}")


def _independent(conditions: Sequence[Condition]) -> list[list[Condition]]:
    """The conditions in groups that share no name."""
    groups: list[list[Condition]] = []
    for item in conditions:
        linked = [group for group in groups if any(item.names & other.names for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), item])
    return groups


class _Search:
    """Backtracking over the names. Each step tests all candidates for one name at once."""

    def __init__(self, conditions: Sequence[Condition], wanted: Mapping[str, int]) -> None:
        self._conditions, self._steps = conditions, 0
        names = sorted({name for item in conditions for name in item.names})
        candidates = _candidates({number for item in conditions for number in item.numbers})
        self._domains = {}
        for name in names:
            domain = self._allowed(name, np.union1d(candidates, [max(wanted[name], 1)]), {})
            distance = np.abs(np.log(domain / max(wanted[name], 1)))
            self._domains[name] = domain[np.argsort(distance, kind="stable")]

    def solve(self, chosen: dict[str, int]) -> dict[str, int] | None:
        domains = {
            name: self._allowed(name, domain, chosen)
            for name, domain in self._domains.items()
            if name not in chosen
        }
        if not domains:
            return chosen if all(item.holds(chosen) for item in self._conditions) else None
        name = min(domains, key=lambda name: len(domains[name]))
        for size in _in_turn(domains[name], is_exhaustive=len(domains) <= 2 and not chosen):
            self._steps += 1
            if self._steps > _MOST_STEPS:
                return None
            if (found := self.solve(chosen | {name: size})) is not None:
                return found
        return None

    def _allowed(self, name: str, sizes: np.ndarray, chosen: Mapping[str, int]) -> np.ndarray:
        for item in self._conditions:
            if name in item.names and item.names <= {name, *chosen}:
                try:
                    with np.errstate(all="ignore"):
                        sizes = sizes[item.where({**chosen, name: sizes})]
                except (ZeroDivisionError, OverflowError):
                    return sizes[:0]
        return sizes


def _in_turn(sizes: np.ndarray, is_exhaustive: bool) -> Iterator[int]:
    """The nearest sizes, then a sample of the others, so that no name uses up all steps."""
    yield from sizes[:16].tolist()
    rest = sizes[16:]
    if len(rest):
        yield from rest[np.unique(np.geomspace(1, len(rest), 48).astype(int)) - 1].tolist()
        yield from np.sort(rest)[:2].tolist()  # which leave room in a bounded sum
    if is_exhaustive:
        yield from rest.tolist()


def _candidates(numbers: set[int]) -> np.ndarray:
    stated = sorted(number for number in numbers if 1 < number <= _LARGEST)[-16:]
    centres = {*stated, math.lcm(*stated), *(a * b for a in stated for b in stated[-2:])}
    parts = [np.arange(1, _DENSE + 1)]
    parts += [np.arange(c - 64, c + _DENSE) for c in stated if c > _DENSE // 2]
    parts += [np.arange(1, 65) * c for c in centres if c <= _LARGEST]
    return np.unique(np.concatenate(parts))
