"""Chooses sizes that violate a guard."""

from __future__ import annotations

import math
from collections.abc import Iterable

from irconv.core.constraints import Constraints
from irconv.frontends.pytorch.calls import Sizes
from irconv.frontends.pytorch.sizes.guards import Guard

_VALUES = {*range(1, 34), 224, 384, *(k * 2**p for p in range(3, 19) for k in (4, 5, 6))}


def values_around(numbers: Iterable[int]) -> list[int]:
    """The sizes to try: small ones, round ones, and the neighbours of a condition's numbers."""
    return sorted(_VALUES | {n + step for n in numbers for step in (-1, 0, 1) if n + step > 0})


def violating_sizes(guard: Guard, base: Sizes, constraints: Constraints) -> list[list[Sizes]]:
    """Allowed sizes that violate the guard: one list for each set of axes moved, nearest first."""
    values = values_around(guard.numbers)
    ways = [[name] for name in guard.names]
    # A model may take only square images, so sizes that were equal also move together.
    alike = [name for name in base if base[name] in {base[own] for own in guard.names}]
    ways += [names for names in (guard.names, alike) if len(names) > 1]
    found: list[list[Sizes]] = []
    for names in dict.fromkeys(tuple(sorted(names)) for names in ways):
        moved = ({**base, **dict.fromkeys(names, value)} for value in values)
        allowed = (constraints.nearest(sizes) for sizes in moved if not guard.holds(sizes))
        outside = {tuple(s.items()): s for s in allowed if s and not guard.holds(s)}
        if outside:
            found.append(sorted(outside.values(), key=lambda sizes: distance(sizes, base)))
    if not found and guard.place and (condition := guard.condition()):
        sizes = constraints.nearest(base, also=[condition.negated()])
        found += [[sizes]] if sizes else []
    return found


def candidates(sides: list[Sizes], base: Sizes) -> list[Sizes]:
    """Pick the nearest sizes and then ever rounder ones, as many models need a multiple."""
    found: list[Sizes] = []
    for step in (1, 2, 8, 32, 64, 224):
        fitting = (s for s in sides if all(s[n] % step == 0 for n in s if s[n] != base[n]))
        if (sizes := next(fitting, None)) and sizes not in found:
            found.append(sizes)
    return found


def farther(sides: list[Sizes], near: Sizes) -> list[Sizes]:
    """The sizes after `near` that are within about a factor of 2 of it, farthest first."""
    beyond = sides[sides.index(near) + 1 :]
    return [sizes for sizes in beyond if distance(sizes, near) <= math.log(2.1)][::-1]


def distance(sizes: Sizes, base: Sizes) -> float:
    """The logarithm of the largest ratio between a size and its value in `base`."""
    return max(abs(math.log(sizes[name] / base[name])) for name in base)
