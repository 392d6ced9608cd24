"""Two things measured in turns, so that a busy moment of the machine weighs on both."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median


def cells(pairs: Sequence[tuple[float, float]], digits: int) -> list[str]:
    """The median of each side, and the median of their ratios."""
    sides = (f"{median(side):.{digits}f}" for side in zip(*pairs, strict=True))
    return [*sides, f"{median(first / second for first, second in pairs):.2f}"]
