"""The search of a sorted table, for lookups and buckets. It works with any front end's builder."""

from __future__ import annotations

from typing import Any

import numpy as np

MOST_COMPARED = 64  # a longer table is bisected, so that no tensor grows with it


def count_at_most(b: Any, table: np.ndarray, x: Any) -> Any:
    """How many entries are at most `x`, as int64. NaN comes after all, as in TensorFlow."""
    if not len(table):
        return b.Mul(b.cast(b.Equal(x, x), np.int64), 0)
    if len(table) <= MOST_COMPARED:
        above = b.cast(b.Less(b.Unsqueeze(x, [-1]), table), np.int64)
        return b.Sub(len(table), b.ReduceSum(above, [-1], keepdims=0))
    entries, count = b.constant(table), b.constant(0)
    size = len(table) + 1  # the answer is one of so many, from `count` on
    while size > 1:
        probe = b.Add(count, size // 2 - 1)
        count = b.Where(b.Less(x, b.Gather(entries, probe)), count, b.Add(probe, 1))
        size -= size // 2
    return count
