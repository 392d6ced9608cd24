"""The tolerance of tensors that are computed in 16 bits, from the noise of their own rounding.

Two correct implementations round at different steps, and the difference grows with the depth of
the model. No fixed tolerance fits both one layer and a hundred. So the source runs again with each
16-bit result moved by its rounding error, and the model under test may be off by a small multiple
of what that changes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.verification import metrics
from irconv.verification.comparator import Mismatch
from irconv.verification.result import Comparison

MARGIN = 2  # the allowed error, in multiples of the largest noise seen
BULK = 0.9  # this share of the values has a bound of its own, which no outlier can widen
LOUDEST = 0.5  # if that bound exceeds this part of the values' magnitude, a match shows nothing
_SAMPLE = 2**20  # so many values of a larger tensor give its percentile
METHOD = (
    f"16-bit tensors that miss {dtypes.HALF_TOLERANCE:g} may be off by {MARGIN} times what the "
    f"source's own rounding was seen to cause, at most and at the {BULK * 100:g}th percentile"
)
EMULATION = "onnxruntime computes each bfloat16 operator in float32 and rounds its result"


@dataclass
class Noise:
    """How far rounding has moved one tensor, over several runs."""

    largest: float = 0.0
    bulk: float = 0.0

    def add(self, noisy: Any, plain: Any) -> None:
        """Take in one run with rounding errors, and the run without them."""
        if isinstance(plain, np.ndarray) and not metrics.type_problem(noisy, plain):
            errors = np.abs(np.subtract(*metrics.ordinary_values(noisy, plain)))
            self.largest = max(self.largest, float(errors.max(initial=0)))
            self.bulk = max(self.bulk, _bulk(errors))

    def judge(self, item: Mismatch) -> Comparison:
        """Compare again with this noise allowed.

        If the noise drowns the values, the mismatch stays one, for `Rounding.unexplained`.
        """
        if not self.largest:
            return item
        got, want = metrics.ordinary_values(item.got, item.want)
        errors, typical = np.abs(got - want), float(np.sqrt(np.mean(want**2)))
        peak, base = float(np.abs(want).max()) or 1e-3, item.tolerance or 0.0
        error, tolerance = float(errors.max()) / peak, max(base, MARGIN * self.largest / peak)
        if MARGIN * self.bulk > LOUDEST * typical:
            return replace(item, tolerance=tolerance)
        bound = max(MARGIN * self.bulk, base * typical)
        if error > tolerance:
            problem = f"relative error {error:.2g}, where rounding explains {tolerance:.2g}"
        elif (bulk := _bulk(errors)) > bound:
            problem = (
                f"{1 - BULK:.0%} of the values are off by {bulk:.2g} or more, where rounding "
                f"explains {bound:.2g}"
            )
        else:
            return Comparison(item.name, item.role, error, tolerance)
        problem += f"; {metrics.worst(item.got, item.want, errors)}"
        return Comparison(item.name, item.role, error, tolerance, problem, "values")


def is_measurable(item: Comparison) -> bool:
    """Whether it is a mismatch in the size of finite floats, and not in a shape or a NaN."""
    if not isinstance(item, Mismatch) or item.error is None:
        return False
    return isinstance(item.want, np.ndarray) and dtypes.is_float(item.want.dtype)


def _bulk(errors: np.ndarray) -> float:
    step = errors.size // _SAMPLE | 1  # odd, so that it does not keep to a few channels
    return float(np.quantile(errors.ravel()[::step], BULK)) if errors.size else 0.0
