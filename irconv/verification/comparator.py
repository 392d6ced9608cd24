"""Applies the measures to named tensors, each with the tolerance that is its due."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from irconv.verification import measures
from irconv.verification.flow import HALF_NOISE, NOISE
from irconv.verification.inputs.trials import Trial, breaks_down
from irconv.verification.reference import Tensors
from irconv.verification.result import Comparison
from irconv.verification.runner import Results
from irconv.verification.survey import Survey

HALF_SCALE = 30
USUAL_ROUNDING = 1e-6  # of a tensor's usual size: terms of that size may cancel on hard inputs


@dataclass(frozen=True)
class Mismatch(Comparison):
    """With the numbers, so that rounding can be tested as the cause."""

    got: Any = field(default=None, compare=False, repr=False)
    want: Any = field(default=None, compare=False, repr=False)
    slack: float = 0.0


def plain(item: Comparison) -> Comparison:
    """As the report holds it."""
    return Comparison(item.name, item.role, item.error, item.tolerance, item.problem)


@dataclass(frozen=True)
class Judge:
    survey: Survey
    tolerance: float | None  # the user's, if any
    against_half: bool = False  # what the source is compared with computes in 16-bit floats
    traces: bool = False
    usual: Tensors = field(default_factory=dict)  # on hard inputs: the tensors of ordinary ones
    scale: float = 1  # of the inputs

    @property
    def noise(self) -> float:
        return HALF_NOISE if self.against_half or self.survey.half else NOISE

    @property
    def is_lenient(self) -> bool:
        """Whether the user has said that outputs within the tolerance will do."""
        return self.tolerance is not None and self.tolerance >= measures.TOLERANCE

    def of_all(self, names: Iterable[str]) -> Judge:
        """One that looks at these inner tensors, to find where an error starts."""
        probes = dict.fromkeys(names, "the next node")
        return replace(self, survey=replace(self.survey, probes=probes), traces=True)

    def on(self, trial: Trial) -> Judge:
        return replace(self, usual=trial.usual, scale=trial.aim.scale)

    def is_out_of_range(self, name: str, got: Any, want: Any) -> bool:
        """Whether hard inputs have taken a tensor to where two right models need not agree."""
        if not self.usual or breaks_down({name: want}, self.usual, [name]):
            return bool(self.usual)
        if self.scale == 1 or not (self.against_half or name in self.survey.half):
            return False
        # onnxruntime computes 16-bit floats in 32 bits, and so overflows and underflows later.
        return not 1 < self.scale <= HALF_SCALE or breaks_down({name: got}, self.usual, [name])

    def tensor(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        is_half = name in self.survey.half or getattr(want, "dtype", None) == np.float16
        default = measures.HALF_TOLERANCE if is_half or self.against_half else measures.TOLERANCE
        tolerance = default if self.tolerance is None else self.tolerance
        slack = measures.KERNEL_ERROR if name in self.survey.approximated else 0.0
        slack += USUAL_ROUNDING * measures.ordinary_peak(self.usual.get(name))
        error, problem = measures.difference(got, want, tolerance, slack)
        if problem:
            return Mismatch(name, role, error, tolerance, problem, got, want, slack)
        return Comparison(name, role, error, tolerance)

    def inner(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        pair = retyped(got, want), want
        return self.tensor(name, role, *(measures.unmasked(*pair) if self.traces else pair))

    def results(self, got: Results, want: Tensors) -> list[Comparison]:
        """The outputs, then the tensors before their saturating operators."""
        names = [output.name for output in self.survey.outputs]
        if len(got.outputs) != len(names):
            problem = f"there are {len(got.outputs)} outputs, expected {len(names)}"
            return [Comparison(names[0], "output", problem=problem)]
        outputs = list(zip(names, got.outputs, strict=True))
        inner = {x: y for x, y in got.inner.items() if x in self.survey.probes}
        idle = {x for x, y in (*outputs, *inner.items()) if self.is_out_of_range(x, y, want[x])}
        return [
            *(self.tensor(x, "output", y, want[x]) for x, y in outputs if x not in idle),
            *(
                self.inner(name, f"input of {reader}", inner[name], want[name])
                for name, reader in self.survey.probes.items()
                if name in inner and name not in idle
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
