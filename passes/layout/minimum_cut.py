"""Splits items into two sides, so that the total cost of the groups that are split is least."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import numpy as np

_TOTAL, _UNBREAKABLE = 2**28, 2**30  # SciPy's capacities have 32 bits


def first_side(
    groups: Sequence[tuple[float, Collection[Hashable]]], first: Hashable, second: Hashable
) -> set[Hashable]:
    """The items that go with `first`; on a tie an item goes with `second`.

    A group is its cost and its members. The cost is paid once if they are not all on one side.
    """
    from scipy.sparse import csgraph, csr_array

    groups = [(cost, group) for cost, group in groups if not (first in group and second in group)]
    numbers: dict[Hashable, int] = {first: 0, second: 1}
    edges: dict[tuple[int, int], int] = {}
    scale = _TOTAL / max(sum(cost for cost, _ in groups), 1)
    for index, (cost, group) in enumerate(groups):
        entry, exit_ = (numbers.setdefault((index, end), len(numbers)) for end in ("in", "out"))
        edges[entry, exit_] = 1 + int(cost * scale)
        for item in group:
            number = numbers.setdefault(item, len(numbers))
            edges[number, entry] = edges[exit_, number] = _UNBREAKABLE
    if not edges:
        return {first}
    ends = np.array(list(edges), np.int32).T
    capacity = csr_array((list(edges.values()), tuple(ends)), (len(numbers),) * 2, np.int32)
    spare = capacity - csgraph.maximum_flow(capacity, 0, 1).flow
    reached = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False))
    return {item for item, number in numbers.items() if number in reached}
