"""Compares a random output with the graph's, where the draws cannot be handed over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from irconv.verification import metrics

ROUNDS = (8, 32, 128)  # runs of the graph; more are made only while the output looks foreign
MARGIN = 4  # times the span of the graph's own runs


def problem(sample: Any, draw: Callable[[], Any], tolerance: float) -> str | None:
    """Why `sample` is no result of `draw`. It and half of the draws are measured by the rest."""
    draws: list[np.ndarray] = []
    found = None
    for count in ROUNDS:
        draws += [draw() for _ in range(count - len(draws))]
        if not isinstance(draws[0], np.ndarray):
            return None
        found = metrics.type_problem(sample, draws[0])
        if any(item.shape != draws[0].shape for item in draws):  # even its shape is random
            return None if np.ndim(sample) == draws[0].ndim else found
        if not (found := found or _outlier(sample, draws, tolerance)):
            break
    return found


def _outlier(sample: np.ndarray, draws: list[np.ndarray], tolerance: float) -> str | None:
    runs = np.array([item.astype(np.float64).ravel() for item in (sample, *draws)])
    runs = runs[:, np.isfinite(runs[1:]).all(axis=0)]
    if not np.isfinite(runs[0]).all():
        return "got NaN or infinity, expected finite numbers"
    if not runs.size:
        return None
    half = 1 + len(draws) // 2
    offsets = runs[:half] - runs[half:].mean(axis=0)
    floor = tolerance * np.abs(runs[1:]).max()
    for what, found in (("mean", offsets.mean(1)), ("spread", np.sqrt((offsets**2).mean(1)))):
        own, others = found[0], found[1:]
        reach = MARGIN * np.ptp(others) + floor
        if not others.min() - reach <= own <= others.max() + reach:
            return f"got a deviation with a {what} of {own:.3g}, expected about {others.mean():.3g}"
    return None
