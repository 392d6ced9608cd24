"""Applies the measures to named tensors, each with the tolerance that is its due."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from irconv.verification import measures
from irconv.verification.built import Results
from irconv.verification.flow import HALF_NOISE, NOISE
from irconv.verification.reference import Tensors
from irconv.verification.result import Comparison
from irconv.verification.survey import Survey


@dataclass(frozen=True)
class Judge:
    survey: Survey
    tolerance: float | None  # the user's, if any
    against_half: bool = False  # what the source is compared with computes in 16-bit floats
    traces: bool = False

    @property
    def noise(self) -> float:
        return HALF_NOISE if self.against_half or self.survey.half else NOISE

    def of_all(self, names: Iterable[str]) -> Judge:
        """One that looks at these inner tensors, to find where an error starts."""
        probes = dict.fromkeys(names, "the next node")
        return replace(self, survey=replace(self.survey, probes=probes), traces=True)

    def tensor(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        is_half = name in self.survey.half or getattr(want, "dtype", None) == np.float16
        default = measures.HALF_TOLERANCE if is_half or self.against_half else measures.TOLERANCE
        tolerance = default if self.tolerance is None else self.tolerance
        slack = measures.KERNEL_ERROR if name in self.survey.approximated else 0.0
        error, problem = measures.difference(got, want, tolerance, slack)
        return Comparison(name, role, error, tolerance, problem)

    def inner(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        pair = retyped(got, want), want
        return self.tensor(name, role, *(measures.unmasked(*pair) if self.traces else pair))

    def results(self, got: Results, want: Tensors) -> list[Comparison]:
        """The outputs, then the tensors before their saturating operators."""
        names = [output.name for output in self.survey.outputs]
        if len(got.outputs) != len(names):
            problem = f"there are {len(got.outputs)} outputs, expected {len(names)}"
            return [Comparison(names[0], "output", problem=problem)]
        pairs = zip(names, got.outputs, strict=True)
        return [
            *(self.tensor(name, "output", array, want[name]) for name, array in pairs),
            *(
                self.inner(name, f"input of {reader}", got.inner[name], want[name])
                for name, reader in self.survey.probes.items()
                if name in got.inner
            ),
        ]


def retyped(got: Any, want: Any) -> Any:
    """Only ports promise a dtype: inside, a target may hold the same numbers in another."""
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return got
    if got.dtype == want.dtype:
        return got
    with np.errstate(all="ignore"):
        converted = got.astype(want.dtype)
    return converted if measures.is_float(want) or np.array_equal(converted, got) else got
