"""Chooses the grids of tensors and weights, and finds those that a source had."""

from __future__ import annotations

import numpy as np

from irconv.backends.tflite.program import Grid

INT8, UINT8, INT32 = (np.dtype(name) for name in ("int8", "uint8", "int32"))
_LEAST_SCALE = 1e-12  # products of two scales stay normal numbers
_OFF_GRID = 1e-3  # of a step
_PEEKED = 16  # weights of a channel that a step is tried on first


def of_range(low: float, high: float) -> Grid | None:
    """The int8 grid that spans the range and holds 0 exactly. None if the range is not finite."""
    low, high = min(low, 0), max(high, 0)
    if not np.isfinite(high - low) or high - low > np.finfo(np.float32).max:
        return None
    scale = float(np.float32(max((high - low) / 255, _LEAST_SCALE)))
    return Grid(INT8, (scale,), min(round(-128 - low / scale), 127))


def signed(grid: Grid) -> Grid:
    """The int8 grid of the same numbers."""
    return grid if grid.dtype == INT8 else Grid(INT8, grid.scales, grid.zero - 128)


def unsigned(grid: Grid) -> Grid:
    """The uint8 grid of the same numbers."""
    return grid if grid.dtype == UINT8 else Grid(UINT8, grid.scales, grid.zero + 128)


def _channels(weight: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)


def of_weight(weight: np.ndarray, axis: int, least: np.ndarray | float = 0) -> Grid:
    """A symmetric grid for each channel. `least` bounds the scales, so that a bias fits."""
    scales = np.maximum(np.abs(_channels(weight, axis)).max(1) / 127, least)
    return _per_channel(np.maximum(scales, _LEAST_SCALE), axis)


def _per_channel(scales: np.ndarray, axis: int) -> Grid:
    return Grid(INT8, tuple(scales.astype(np.float32).tolist()), 0, axis)


def _is_whole(levels: np.ndarray) -> np.ndarray:
    return np.abs(levels - np.rint(levels)) <= _OFF_GRID + 1e-6 * np.abs(levels)


def recovered(weight: np.ndarray, axis: int, bias: np.ndarray | None = None) -> Grid | None:
    """The grid that a dequantised weight lies on, if there is one.

    It is read off the numbers, so it holds after any pass has moved or scaled the channels. `bias`
    is the layer's, over the scale of its input. It decides where the weights fit several grids.
    """
    rows = _channels(weight, axis).astype(np.float64)
    peaks, tops = np.abs(rows).max(1), rows.max(1)
    scales, is_open = np.zeros(len(rows)), peaks > 0
    for count in range(1, 129):
        tried = np.flatnonzero(is_open & ((count < 128) | (tops < peaks)))
        for part in (rows[:, :_PEEKED], rows):
            tried = tried[_is_whole(part[tried] * (count / peaks[tried, None])).all(1)]
        steps = peaks[tried] / count
        settles = np.ones(len(tried), bool) if bias is None else _is_whole(bias[tried] / steps)
        # Without an exact bias, the finest grid rounds it least.
        scales[tried], is_open[tried[settles]] = steps, False
    if not peaks.any():
        return None
    if (scales[peaks > 0] > 0).all():
        return _per_channel(np.where(peaks > 0, scales, scales[peaks > 0].min()), axis)
    return _with_zero_point(rows.ravel())


def _with_zero_point(numbers: np.ndarray) -> Grid | None:
    """One uint8 grid for the whole weight, as older quantisers made them."""
    low, high = min(numbers.min(), 0), max(numbers.max(), 0)
    for count in range(255, 0, -1):
        scale = (high - low) / count
        if all(_is_whole(part / scale).all() for part in (numbers[:_PEEKED], numbers)):
            return Grid(UINT8, (float(np.float32(scale)),), round(-low / scale))
    return None
