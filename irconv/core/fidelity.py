"""Measures signal over noise across samples, for each output and for each part of one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Tensors = Mapping[str, np.ndarray]

MOST_DB = 200.0  # stands for no noise at all, and its negative for no signal


@dataclass(frozen=True)
class Signal:
    """A source tensor, or a range along one of its axes."""

    tensor: str
    axis: int | None = None
    start: int = 0
    stop: int | None = None
    is_inner: bool = False  # it stands for an output that picks among its values

    def __str__(self) -> str:
        if self.axis is None:
            return self.tensor
        return f"{self.tensor}[{':, ' * self.axis}{self.start}:{self.stop}]"

    def of(self, tensors: Tensors) -> np.ndarray:
        whole = tensors[self.tensor]
        if self.axis is None:
            return whole
        return whole[(*[slice(None)] * self.axis, slice(self.start, self.stop))]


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
            a, b = (signal.of(side).astype(np.float64) for side in (got, want))
            is_finite = np.isfinite(b)
            if a.shape != b.shape or not np.array_equal(a[~is_finite], b[~is_finite], True):
                powers[1] = math.inf
            else:
                a, b = (a, b) if is_finite.all() else (a[is_finite], b[is_finite])
                powers += np.square(b).sum(), np.square(a - b).sum()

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
