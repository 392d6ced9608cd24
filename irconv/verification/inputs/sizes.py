"""Candidates for the free sizes. Only a run of the reference tells which a model accepts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from irconv.core.constraints import Constraints
from irconv.core.work_limits import MOST_INPUT_ELEMENTS
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.values import shape_at

Sizes = dict[str, int]

MOST_ELEMENTS = 2**23  # of made-up inputs, unless their fixed sizes alone ask for more
MOST_SUMS = 20

# Odd and unequal first, then what strides divide, then short ones for tables of positions.
_UNEQUAL = ((33, 47, 19), (64, 96, 32), (48, 80, 16), (13, 9, 7), (5, 7, 3), (128, 192, 64))
# For a model that takes one size only, such as one that flattens into a dense layer.
_USUAL = (8, 16, 28, 32, 48, 64, 96, 112, 128, 160, 192, 224, 227, 256, 299, 384, 512, 640, 1024)
_SIGNALS = (400, 2048, 3000, 4096, 16000)


def symbols(inputs: Sequence[Input]) -> dict[str, int]:
    """Map each free size to -1 if it is a batch, else to its index among its input's others."""
    places: dict[str, int] = {}
    for item in inputs:
        if item.shape and isinstance(item.shape[0], str):
            places[item.shape[0]] = -1
    for item in inputs:
        free = [dim for dim in item.shape or () if isinstance(dim, str) and places.get(dim) != -1]
        for place, dim in enumerate(free):
            places.setdefault(dim, place)
    return places


def candidates(inputs: Sequence[Input], constraints: Constraints) -> Iterator[Sizes]:
    """Sizes to try, the most revealing first."""
    places = symbols(inputs)
    order = {name: i for i, name in enumerate(name for name in places if places[name] >= 0)}
    rules: list[tuple[int, Sizes]] = []
    for row in _UNEQUAL:
        # Sizes of different names may be independent, or equal though nothing says so.
        for position in (order, places):
            sizes = {name: row[position[name] % len(row)] for name in order}
            rules += [(2, sizes), (1, sizes)]
    rules += [(2, sizes) for sizes in _adding_up(list(order))]
    for size in (2, 1, *_USUAL, *_SIGNALS, *range(3, 65)):
        rules += [(batch, dict.fromkeys(order, size)) for batch in (2, 1)]
    rules += [(size, dict.fromkeys(order, size)) for size in (*range(3, 9), *_USUAL)]
    tried: list[Sizes] = []
    for batch, sizes in rules:
        full = constraints.nearest(dict.fromkeys(places, batch) | sizes)
        if full is None or full in tried:
            continue
        is_least = max(full.values(), default=0) <= 2
        if _elements(inputs, full) <= (MOST_INPUT_ELEMENTS if is_least else MOST_ELEMENTS):
            tried.append(full)
            yield full


def _adding_up(names: list[str]) -> Iterator[Sizes]:
    """Sizes where one is the sum of two, as a mask covers a cache and the new tokens."""
    if len(names) > 2:
        for new, total in itertools.islice(itertools.permutations(names, 2), MOST_SUMS):
            yield dict.fromkeys(names, 8) | {new: 5, total: 13}
    for total in names[:MOST_SUMS] if len(names) > 1 else ():
        yield from (dict.fromkeys(names, 7) | {total: size} for size in (8, 14))


def _elements(inputs: Sequence[Input], sizes: Sizes) -> int:
    return sum(math.prod(shape_at(item, sizes)) for item in inputs)


def grow(
    inputs: Sequence[Input],
    first: Sizes,
    constraints: Constraints,
    accepts: Callable[[Sizes], bool],
) -> Sizes:
    """Sizes that differ from `first` wherever the model allows. Returns the last accepted."""
    places = symbols(inputs)
    batches = {first[name] for name in places if places[name] < 0}
    names = list(places)
    start = _elements(inputs, first)
    most = max(MOST_ELEMENTS, min(16 * start, 4 * MOST_ELEMENTS), 2 * start)

    def options(name: str) -> list[int]:
        size, place = first[name], max(places[name], 0)
        if places[name] < 0 or size in batches:
            return [size + 1] * 4
        unlike = size + (31, 49, 13)[place % 3], size + 32 * (place + 1), size + 1 + place
        return [*unlike, 2 * size]

    def tries(wanted: Sizes) -> Sizes | None:
        if (sizes := constraints.nearest(wanted)) is None or sizes in tried:
            return None
        tried.append(sizes)
        return sizes if _elements(inputs, sizes) <= most and accepts(sizes) else None

    tried, best = [first], first
    for step in range(4):
        if sizes := tries({name: options(name)[step] for name in names}):
            return sizes
    # Some size is really fixed. Equal sizes may have to stay equal, so they move together first.
    groups = [[name for name in names if first[name] == size] for size in set(first.values())]
    for group in (*groups, *([name] for name in names)):
        if all(best[name] == first[name] for name in group):
            for step in range(4):
                if sizes := tries(best | {name: options(name)[step] for name in group}):
                    best = sizes
                    break
    return best
