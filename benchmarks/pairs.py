"""Two things measured in turns, so that a busy moment of the machine weighs on both."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np


def cells(pairs: Sequence[tuple[float, float]], digits: int) -> list[str]:
    """The median of each side, and the median of their ratios."""
    sides = (f"{median(side):.{digits}f}" for side in zip(*pairs, strict=True))
    return [*sides, f"{median(first / second for first, second in pairs):.2f}"]


def milliseconds(call: Callable[[], Any]) -> float:
    """The time until the call's result is an array."""
    start = time.perf_counter()
    np.asarray(call())
    return (time.perf_counter() - start) * 1000
