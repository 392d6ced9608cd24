"""Compares tensors from inside the two models, by their numbers alone and in any layout."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

_QUANTILES = 1025


class InnerTensors:
    """Compares tensors by their sorted values, so that their layouts do not matter."""

    def __init__(self, tensors: Mapping[ir.Value, np.ndarray]) -> None:
        self._tensors = tensors
        self._profiles: dict[ir.Value, np.ndarray] = {}

    def __contains__(self, value: object) -> bool:
        return value in self._tensors

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._tensors[value].shape

    def error(self, ours: ir.Value | None, theirs: ir.Value | None) -> float:
        """The error relative to the largest magnitude, or 0 if a tensor is missing."""
        if ours is None or theirs is None or ours not in self or theirs not in self:
            return 0.0
        got, want = self._profile(ours), self._profile(theirs)
        if self._tensors[ours].size != self._tensors[theirs].size or got.shape != want.shape:
            return math.inf
        return float(np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1))

    def _profile(self, value: ir.Value) -> np.ndarray:
        if value not in self._profiles:
            numbers = self._tensors[value].astype(np.float32).ravel()
            numbers = np.sort(numbers[np.isfinite(numbers)])
            picks = np.linspace(0, numbers.size - 1, min(numbers.size, _QUANTILES)).astype(np.int64)
            self._profiles[value] = numbers[picks].astype(np.float64)
        return self._profiles[value]
