"""Measures signal over noise across samples, for each output and for each part of one.

One ratio for a whole tensor would hide its small parts: a detector's scores can all become 0 beside
boxes in pixels, and so can the logits beside a mask's fill.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Tensors = Mapping[str, np.ndarray]

MOST_DB = 200.0  # stands for no noise at all, and its negative for no signal
GAP = 4  # between the magnitudes of two parts, with no index in between
WIDEST = 64  # the range of magnitudes within one part
FEW_VALUES, CHANCE_GAP = 8, 32  # with fewer values at an index, only this gap is no chance
FILL_GAP = 5  # powers of two without a value, below a mask's fill


@dataclass(frozen=True)
class Signal:
    """A source tensor, or a part of one."""

    tensor: str
    axis: int | None = None
    indices: tuple[int, ...] = ()  # along `axis`
    below: float | None = None  # only the values of a smaller magnitude count
    is_inner: bool = False  # it stands for an output that picks among its values

    @staticmethod
    def read(stored: dict[str, Any]) -> Signal:
        """From its JSON form."""
        return replace(Signal(**stored), indices=tuple(stored["indices"]))

    def __str__(self) -> str:
        text, places = self.tensor, self.indices
        if self.axis is not None:
            listed = f"[{', '.join(map(str, places[:3]))}{', ...' * bool(places[3:])}]"
            is_range = places[-1] - places[0] == len(places) - 1
            text += (
                f"[{':, ' * self.axis}{f'{places[0]}:{places[-1] + 1}' if is_range else listed}]"
            )
        return text if self.below is None else f"{text} below {self.below:g}"

    def of(self, tensors: Tensors) -> np.ndarray:
        whole = tensors[self.tensor]
        return whole if self.axis is None else whole.take(self.indices, self.axis)


@dataclass(frozen=True)
class Whole:
    """A tensor that the budget holds for, and where it may join different scales."""

    signal: Signal
    axes: Sequence[int] | None  # None if all its values are of one kind, as after a softmax

    def parts(self, samples: Sequence[Tensors]) -> Iterator[Signal]:
        """The tensor itself, and the parts that these float results show."""
        yield (signal := self.signal)
        if self.axes is None or not samples:
            return
        sizes = [np.nan_to_num(np.abs(signal.of(x), dtype=np.float64), posinf=0) for x in samples]
        if (below := _below_fill(sizes)) is not None:
            yield (signal := replace(signal, below=below))
        for axis in self.axes:
            rows = np.concatenate([_by_index(x, axis) for x in sizes], 1)
            groups = _by_magnitude(np.where(rows < (below or math.inf), rows, np.nan))
            if groups[1:]:
                yield from (replace(signal, axis=axis, indices=group) for group in groups)


def _by_index(x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(x, axis, 0).reshape(x.shape[axis], x.size // x.shape[axis])


def _below_fill(sizes: Sequence[np.ndarray]) -> float | None:
    """A bound between the largest values and the rest, if a wide gap lies between them."""
    powers = np.concatenate([np.frexp(x[x > 0])[1] for x in sizes])
    seen, counts = np.unique(powers, return_counts=True)
    is_gap = (np.diff(seen) > FILL_GAP) & (np.cumsum(counts)[:-1] > max(0.02 * len(powers), 4))
    return 2.0 ** float(seen[:-1][is_gap][-1] + 2) if is_gap.any() else None


def _by_magnitude(rows: np.ndarray) -> list[tuple[int, ...]]:
    """The indices of the rows, grouped. NaN marks a value that does not count."""
    counts = np.count_nonzero(rows > 0, axis=1)
    sizes = np.sqrt(np.nansum(np.square(rows), axis=1) / np.maximum(counts, 1))
    groups: list[list[int]] = []
    for index in (int(i) for i in np.argsort(-sizes) if counts[i] > 1):
        gap = GAP if counts[index] >= FEW_VALUES else CHANCE_GAP
        top, last = (sizes[groups[-1][0]], sizes[groups[-1][-1]]) if groups else (math.inf,) * 2
        if last > gap * sizes[index] or (gap == GAP and top > WIDEST * sizes[index]):
            groups.append([])
        groups[-1].append(index)
    return sorted(tuple(sorted(group)) for group in groups)


@dataclass(frozen=True)
class Reading:
    """A signal's ratio in dB."""

    signal: Signal
    snr: float | None  # None if there was no sample to measure on


class Meter:
    """Adds up each signal's power and that of its error."""

    def __init__(self, signals: Sequence[Signal]) -> None:
        self._powers = {signal: np.zeros(2) for signal in signals}
        self._has_samples = False

    def add(self, got: Tensors, want: Tensors) -> None:
        """Other shapes, and NaN or infinity in other places, count as endless noise."""
        self._has_samples = True
        for signal, powers in self._powers.items():
            if got[signal.tensor].shape != want[signal.tensor].shape:
                powers[1] = math.inf
                continue
            a, b = (signal.of(side).astype(np.float64) for side in (got, want))
            if not np.array_equal(a[~np.isfinite(b)], b[~np.isfinite(b)], equal_nan=True):
                powers[1] = math.inf
            counts = np.abs(b) < (signal.below or math.inf)
            powers += np.square(b[counts]).sum(), np.square(a[counts] - b[counts]).sum()

    def readings(self) -> list[Reading]:
        return [
            Reading(signal, _decibels(*powers) if self._has_samples else None)
            for signal, powers in self._powers.items()
        ]


def worst(readings: Sequence[Reading]) -> tuple[Signal, float] | None:
    """The measured signal with the lowest ratio, and that ratio."""
    measured = ((item.signal, item.snr) for item in readings if item.snr is not None)
    return min(measured, key=lambda pair: pair[1], default=None)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MOST_DB
    if not signal or not math.isfinite(noise):
        return -MOST_DB
    return round(min(max(10 * math.log10(signal / noise), -MOST_DB), MOST_DB), 2)
