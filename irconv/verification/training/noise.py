"""Tells a fault in training from rounding, by how the source reacts to perturbed last bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from irconv.core.interfaces.trainee import Step
from irconv.verification import metrics
from irconv.verification.training.quantities import Quantity, Session, wide

# Each is run with both signs, so that a unit at the very kink of a ReLU flips in one of the two.
JITTERS = (2**-20, 2**-20, 2**-18, 2**-18, 2**-17)
HALF_JITTERS = (2**-10, 2**-10, 2**-8, 2**-8)
BFLOAT16_JITTERS = (2**-7,) * 4  # anything smaller would be rounded away
SPANS = 3  # the allowed error, in multiples of the source's own variation
CANCELLED = 1e-5  # below this share of its layer's largest, a value is cancellation noise
FLOOR = 1e-6  # below this share of the model's largest, saturation leaves no digits
MOST_EXCUSED = 0.1  # a tensor with a larger share excused does not count as compared


@dataclass
class Deviation:
    """How far the built quantity is from the source's."""

    quantity: Quantity
    peak: float  # the largest magnitude in the source
    norm: float
    own_peak: float  # the largest magnitude in the built model
    error: float  # the largest
    error_norm: float
    is_defined: bool  # whether at most half of the source's values are NaN
    moved: float = 0.0  # the largest change when the source is perturbed
    moved_norm: float = 0.0

    @property
    def relative(self) -> float:
        return self.error / self.peak if self.peak else float(self.error > 0)

    def is_within(self, tolerance: float) -> bool:
        """Test the largest error and the norm. Rounding flips move only a few elements."""
        if self.error <= tolerance * self.peak:
            return True
        fits_in_norm = self.error_norm <= tolerance * self.norm + SPANS * self.moved_norm
        return fits_in_norm and self.error <= tolerance * self.peak + SPANS * self.moved


@dataclass
class Classification:
    faults: list[Deviation] = field(default_factory=list)
    agreed: list[Deviation] = field(default_factory=list)  # within the tolerance
    cancelled: list[Deviation] = field(default_factory=list)  # zero but for rounding
    excused: list[Deviation] = field(default_factory=list)  # within the reach of rounding
    unseen: list[Deviation] = field(default_factory=list)  # NaN, or rounding decides them


def classify(session: Session, quantities: Sequence[Quantity]) -> Classification:
    """Sort the quantities into faults, matches, and differences that rounding explains."""
    want, got, tolerance = session.source.step, session.built.step, session.tolerance
    deviations, classified = [deviation(item, want, got) for item in quantities], Classification()
    coarseness = 1000 if session.is_half else 1
    largest: dict[tuple[str, str | None], float] = {}
    for item in deviations:
        for key in ((item.quantity.category, item.quantity.layer), (item.quantity.category, None)):
            largest[key] = max(largest.get(key, 0.0), item.peak)
    doubted = []
    for item in deviations:
        neighbours = largest[item.quantity.category, item.quantity.layer]
        if item.is_within(tolerance):
            (classified.agreed if item.is_defined else classified.unseen).append(item)
        elif max(item.peak, item.own_peak) <= CANCELLED * coarseness * neighbours:
            classified.cancelled.append(item)
        else:
            doubted.append(item)

    def is_cancelled(item: Deviation) -> bool:
        """The source's is noise, of which another framework may have more."""
        scale = largest[item.quantity.category, None] * coarseness
        return item.moved >= MOST_EXCUSED * item.peak > 0 and item.error <= 10 * CANCELLED * scale

    jitters = HALF_JITTERS if session.is_half else JITTERS
    for seed, jitter in enumerate(BFLOAT16_JITTERS if session.is_bfloat16 else jitters):
        if all(item.is_within(tolerance) or is_cancelled(item) for item in doubted):
            break
        for sign in (1, -1):
            _note_moves(doubted, want, session.source.run(jitter=sign * jitter, seed=seed))
    size = max(map(metrics.ordinary_peak, want.outputs), default=0.0)
    for item in doubted:
        is_gradient = item.quantity.category in ("gradient", "input gradient")
        floor = FLOOR * max(largest.get(("gradient", None), 0.0), size) if is_gradient else 0.0
        if is_cancelled(item) and item.peak < largest[item.quantity.category, None]:
            classified.cancelled.append(item)
        elif item.is_within(tolerance) or item.error <= floor:
            if not item.peak:
                classified.cancelled.append(item)
            else:
                is_lost = item.error_norm > MOST_EXCUSED * item.norm
                (classified.unseen if is_lost else classified.excused).append(item)
        else:
            classified.faults.append(item)
    return classified


def deviation(quantity: Quantity, want: Step, got: Step) -> Deviation:
    expected, actual = quantity.pair(want, got)
    errors = errors_of(quantity, expected, actual)
    if quantity.category == "output":
        expected = metrics.unmasked(actual, expected)[1]
    is_defined = 2 * int(np.isnan(expected).sum()) <= expected.size
    expected = np.where(np.isfinite(expected), expected, 0)
    own_peak = _sizes(np.where(np.isnan(actual), np.inf, actual))[0]
    return Deviation(quantity, *_sizes(expected), own_peak, *_sizes(errors), is_defined)


def errors_of(quantity: Quantity, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Absolute errors. They are 0 where the source's value is not finite."""
    if quantity.category == "output":
        actual, expected = metrics.unmasked(actual, expected)
    with np.errstate(all="ignore"):
        errors = np.maximum(np.abs(actual - expected) - quantity.slack, 0)
    return np.where(np.isfinite(expected), np.where(np.isnan(errors), np.inf, errors), 0)


def _note_moves(deviations: Sequence[Deviation], usual: Step, other: Step) -> None:
    for item in deviations:
        before, after = (wide(item.quantity.of_source(step)) for step in (usual, other))
        if before.shape == after.shape:
            moves = errors_of(item.quantity, before, after)
            peak, norm = _sizes(np.where(np.isfinite(moves), moves, 0))
            item.moved, item.moved_norm = max(item.moved, peak), max(item.moved_norm, norm)


def _sizes(array: np.ndarray) -> tuple[float, float]:
    """The largest magnitude and the norm. Scaling keeps the squares within float32."""
    peak = float(np.abs(array).max(initial=0))
    is_scalable = 0 < peak < np.inf
    return peak, peak * float(np.linalg.norm((array / peak).ravel())) if is_scalable else peak
