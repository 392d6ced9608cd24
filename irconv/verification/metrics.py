"""Tests of whether two tensors match. Each returns the problem in words, or None."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.verification.result import Aspect

QUANTISED_TOLERANCE = 5e-2  # without a replay, flips of rounding add up
MASK = 1e4  # an attention mask adds at least so much
KERNEL_ERROR = 5e-7  # absolute, of onnxruntime's Sigmoid and its kin
MOST_FLIPS = 0.005  # the share of a quantiser's results that may round the other way
SIGMAS = 7  # chance alone goes this far in fewer than one sample in a billion
FEWEST_DRAWS = 100  # below that, the moments of a sample are too far from normal to test
DRAW_ROUNDS = (8, 32, 128)  # runs of the graph; more are made only while a sample is an outlier
DRAW_MARGIN = 4  # times the range of the graph's own runs


def aspect(got: Any, want: Any) -> Aspect:
    """What differs in two tensors that do not match."""
    if not isinstance(want, np.ndarray):
        return "values"
    if not isinstance(got, np.ndarray) or got.shape != want.shape:
        return "shape"
    is_text = dtypes.is_text(got.dtype) and dtypes.is_text(want.dtype)
    return "values" if got.dtype == want.dtype or is_text else "dtype"


def type_problem(got: Any, want: np.ndarray) -> str | None:
    """Compare only the shape and the dtype."""
    if not isinstance(got, np.ndarray):
        return f"got a {type(got).__name__}, expected a tensor"
    if (name := aspect(got, want)) == "values":
        return None
    return f"got {name} {getattr(got, name)}, expected {getattr(want, name)}"


def difference(
    got: Any, want: Any, tolerance: float, slack: float = 0.0
) -> tuple[float | None, str | None]:
    """The error relative to the largest expected magnitude, and the problem.

    `slack` is the absolute error of the reference itself.
    """
    if isinstance(want, list | dict):
        return _of_collection(got, want, tolerance, slack)
    if want is None:
        return None, None if got is None else "got a value, expected none"
    if isinstance(want, int | float | str):
        got, want = np.asarray(got), np.asarray(want)
    if problem := type_problem(got, want):
        return None, problem
    if not dtypes.is_inexact(want.dtype):
        return (None, problem) if (problem := _unequal(got, want, got != want)) else (0.0, None)
    wide = dtypes.widest(want.dtype)
    got, want = got.astype(wide), want.astype(wide)
    finite = np.isfinite(got) & np.isfinite(want)
    if not finite.all():
        differs = ~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))
        if problem := _unequal(got, want, differs):
            return None, f"NaN or infinity is in other places: {problem}"
        got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    with np.errstate(over="ignore"):
        return _of_floats(got, want, tolerance, slack) if want.size else (0.0, None)


def _of_collection(
    got: Any, want: list[Any] | dict[Any, Any], tolerance: float, slack: float
) -> tuple[float | None, str | None]:
    keys = list(want if isinstance(want, dict) else range(len(want)))
    is_alike = isinstance(got, type(want)) and len(got) == len(want)
    if not is_alike or (isinstance(got, dict) and set(got) != set(keys)):
        return None, f"got other items, expected a {type(want).__name__} of {len(want)}"
    worst = 0.0
    for key in keys:
        error, problem = difference(got[key], want[key], tolerance, slack)
        if problem:
            return error, f"in item {key!r}, {problem}"
        worst = max(worst, error or 0.0)
    return worst, None


def _unequal(got: np.ndarray, want: np.ndarray, differs: np.ndarray) -> str | None:
    if not (count := np.count_nonzero(differs)):
        return None
    return f"{count} of {want.size} values differ; {worst(got, want, differs)}"


def worst(got: np.ndarray, want: np.ndarray, badness: np.ndarray) -> str:
    """The phrase for the element with the greatest `badness`."""
    index = np.unravel_index(np.argmax(badness), want.shape)
    a, b = got[index], want[index]
    if dtypes.is_inexact(want.dtype):  # with as many digits as it takes to show the difference
        digits = next((n for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
        a, b = f"{a:.{digits}g}", f"{b:.{digits}g}"
    place = f"at {list(map(int, index))} " if index else ""
    return f"{place}got {a}, expected {b}"


def relative(error: float, tolerance: float) -> str:
    """The phrase with which every message states an error."""
    digits = 2 if error > 1.1 * tolerance else 4
    return f"relative error {error:.{digits}g} (tolerance {tolerance:g})"


def _of_floats(
    got: np.ndarray, want: np.ndarray, tolerance: float, slack: float
) -> tuple[float | None, str | None]:
    magnitudes = np.abs(want)
    errors = np.maximum(np.abs(got - want) - slack, 0)
    peak = float(magnitudes.max()) or 1e-3  # zeros have no scale of their own
    error = min(float(errors.max()) / peak, 1e300)
    if error > tolerance:
        return error, f"{relative(error, tolerance)}; {worst(got, want, errors)}"

    bound = 20 * max(tolerance, dtypes.TOLERANCE)
    rest = _small_values(magnitudes, peak)
    if rest.any():
        floor = min(1e-3 * peak, 1.0)  # what is smaller may be the noise of values that cancel
        if errors[rest].max() > bound * max(float(magnitudes[rest].max()), floor):
            return (
                error,
                f"large values hide an error in the rest; {worst(got, want, errors * rest)}",
            )
    in_norm = float(np.linalg.norm(errors / peak)) / (float(np.linalg.norm(want / peak)) or np.inf)
    if in_norm > bound:
        return error, f"{relative(in_norm, bound)} in the norm; {worst(got, want, errors)}"
    return error, None


def _small_values(magnitudes: np.ndarray, peak: float) -> np.ndarray:
    """Mark the ordinary values of a tensor that a few outliers or a mask dominate."""
    rest = magnitudes < peak / 100
    is_masked = peak >= 1e3 and bool((rest | (magnitudes > peak / 4)).all())
    return rest & (is_masked or rest.mean() >= 0.9)


def unmasked(got: Any, want: Any) -> tuple[Any, Any]:
    """Zero the huge values that both tensors share, which would dwarf an error in the rest."""
    is_floats = isinstance(want, np.ndarray) and dtypes.is_float(want.dtype)
    if not is_floats or type_problem(got, want):
        return got, want
    if not (huge := np.abs(want) >= MASK * 0.99).any():
        return got, want
    shared = huge & np.isclose(got, want, dtypes.TOLERANCE, 0)
    return np.where(shared, 0, got), np.where(shared, 0, want)


def ordinary_values(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both in float64, with zeros for what is not finite and for a mask's fill that they share."""
    with np.errstate(all="ignore"):
        got, want = got.astype(np.float64), want.astype(np.float64)
        kept = np.isfinite(got) & np.isfinite(want)
        if want.max(initial=0, where=kept) < MASK / 10:  # else large values are ordinary here
            kept &= (want > -0.99 * MASK) | ~np.isclose(got, want, 2 * dtypes.HALF_TOLERANCE)
    return np.where(kept, got, 0), np.where(kept, want, 0)


def noise_ratio(got: np.ndarray, want: np.ndarray, usual: Any = None) -> float:
    """The root mean square of the error, over that of `want`, or of `usual` if that is larger."""

    def root_mean_square(x: np.ndarray) -> float:
        peak = float(np.abs(x).max(initial=0))
        return peak and peak * float(np.sqrt(np.mean((x / peak) ** 2)))

    got, want = ordinary_values(got, want)
    signals = [want, *(ordinary_values(usual, usual)[:1] if isinstance(usual, np.ndarray) else ())]
    return root_mean_square(got - want) / (max(map(root_mean_square, signals)) or 1e-3)


def decibels(noise_ratio: float) -> float:
    """The signal-to-noise ratio for a ratio of amplitudes."""
    return -20 * math.log10(noise_ratio) if noise_ratio else math.inf


def count_off(got: np.ndarray, want: np.ndarray, tolerance: float) -> int:
    """How many values miss the tolerance."""
    if not dtypes.is_inexact(want.dtype):
        return int(np.count_nonzero(got != want))
    got, want = got.astype(np.float64), want.astype(np.float64)
    peak = np.abs(want[np.isfinite(want)]).max(initial=0)
    return int(np.count_nonzero(~np.isclose(got, want, 0, tolerance * peak, equal_nan=True)))


def ordinary_peak(tensor: Any) -> float:
    """The largest magnitude, leaving out what masks add."""
    if not isinstance(tensor, np.ndarray) or not dtypes.is_inexact(tensor.dtype):
        return 0.0
    magnitudes = np.abs(tensor).astype(np.float64)
    return float(magnitudes[magnitudes < MASK * 0.99].max(initial=0))


def rounding(got: np.ndarray, want: np.ndarray, most: float = MOST_FLIPS) -> str | None:
    """Compare a quantiser's results on equal operands. A few values may be one step off."""
    if problem := type_problem(got, want):
        return problem
    steps = np.abs(got.astype(np.float64) - want.astype(np.float64))
    if steps.max(initial=0) > 1 or np.count_nonzero(steps) > most * steps.size:
        return f"rounding does not explain it: {_unequal(got, want, steps)}"
    return None


def distribution(got: np.ndarray, want: np.ndarray) -> str | None:
    """Compare two independent random samples by mean and variance."""
    if problem := type_problem(got, want):
        return problem
    samples = [array.astype(np.float64).ravel() for array in (got, want)]
    if not np.isfinite(samples[1]).all():
        return None
    if not np.isfinite(samples[0]).all():
        return "got NaN or infinity, expected finite numbers"
    if want.size < FEWEST_DRAWS:
        return None
    squares = [(sample - sample.mean()) ** 2 for sample in samples]
    for moment, (a, b) in (("mean", samples), ("variance", squares)):
        # The pooled spread is not zero where one sample happens to hold a single value.
        spread = np.concatenate([a, b]).std() * math.sqrt(2 / want.size)
        if abs(a.mean() - b.mean()) > SIGMAS * spread + dtypes.TOLERANCE * abs(b.mean()):
            return f"got a {moment} of {a.mean():.4g}, expected about {b.mean():.4g}"
    return None


def sample_problem(sample: Any, draw: Callable[[], Any], tolerance: float) -> str | None:
    """Test whether `draw` could have given `sample`, against the spread of many draws."""
    draws: list[np.ndarray] = []
    found = None
    for count in DRAW_ROUNDS:
        draws += [draw() for _ in range(count - len(draws))]
        if not isinstance(draws[0], np.ndarray):
            return None
        found = type_problem(sample, draws[0])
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
        reach = DRAW_MARGIN * np.ptp(others) + floor
        if not others.min() - reach <= own <= others.max() + reach:
            return f"got a deviation with a {what} of {own:.3g}, expected about {others.mean():.3g}"
    return None
