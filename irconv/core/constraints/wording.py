"""Says several conditions on one size as a person would, such as `H % 16 == 0`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from irconv.core.constraints.conditions import Condition

_SCANNED = 2**16


def as_remainder(conditions: Sequence[Condition]) -> Condition | None:
    """One condition that holds where these all do, if that is at every nth value of one size."""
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
