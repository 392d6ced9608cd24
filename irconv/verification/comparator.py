"""Compares named tensors, and picks the tolerance for each."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.verification import metrics
from irconv.verification.analysis import GraphAnalysis
from irconv.verification.dataflow import HALF_NOISE, NOISE
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.trials import Trial, has_new_nonfinite
from irconv.verification.result import Comparison
from irconv.verification.runner import Results

HALF_SCALE = 30
USUAL_ROUNDING = 1e-6  # slack relative to ordinary values, whose terms may cancel on hard inputs


@dataclass(frozen=True)
class Mismatch(Comparison):
    """A failed comparison with its arrays, so that rounding can be tested as the cause."""

    got: Any = field(default=None, compare=False, repr=False)
    want: Any = field(default=None, compare=False, repr=False)
    slack: float = 0.0


def plain(item: Comparison) -> Comparison:
    """A copy without the arrays, for the report."""
    return Comparison(*(getattr(item, x.name) for x in fields(Comparison)))


def with_problem(name: str, role: str, problem: str | None, got: Any, want: Any) -> Comparison:
    """The result of a test that measures no error."""
    aspect = metrics.aspect(got, want) if problem else None
    return Comparison(name, role, problem=problem, differs_in=aspect)


@dataclass(frozen=True)
class Comparator:
    """Applies `metrics` with the right tolerance. Use `on` to set it up for a trial."""

    analysis: GraphAnalysis
    tolerance: float | None  # the user's, if any
    against_half: bool = False  # whether the runner computes in 16-bit floats
    traces: bool = False
    usual: Tensors = field(default_factory=dict)  # on hard inputs: the tensors of ordinary ones
    scale: float = 1  # of the inputs
    narrowed_to: ir.DataType | None = None  # set if the runner is meant to have a narrower dtype
    min_snr: float | None = None  # dB; set with it, and takes the place of the tolerance

    @property
    def noise(self) -> float:
        """The relative error that rounding alone causes."""
        if (element := self.narrowed_to or self.analysis.half_dtype) is not None:
            return max(dtypes.epsilon(element), NOISE)
        return HALF_NOISE if self.against_half else NOISE

    @property
    def has_loose_tolerance(self) -> bool:
        """Whether the user has said that outputs within the tolerance will do."""
        return self.tolerance is not None and self.tolerance >= dtypes.TOLERANCE

    @property
    def coarseness(self) -> float:
        """How many times more the runner rounds than the source does."""
        return self.noise / NOISE / 4 if dtypes.is_half(self.narrowed_to) else 1

    def for_import(self) -> Comparator:
        """A comparator for the imported graph, which `--precision` has not narrowed."""
        return replace(self, narrowed_to=None, min_snr=None)

    def for_tracing(self, names: Iterable[str]) -> Comparator:
        """A comparator that also checks these inner tensors, to find where an error starts."""
        probes = dict.fromkeys(names, "the next node")
        return replace(self, analysis=replace(self.analysis, probes=probes), traces=True)

    def on(self, trial: Trial) -> Comparator:
        return replace(self, usual=trial.usual, scale=trial.purpose.scale)

    def is_out_of_range(self, name: str, got: Any, want: Any) -> bool:
        """Whether hard inputs make a tensor overflow, so that correct models may differ."""
        if not self.usual or has_new_nonfinite({name: want}, self.usual, [name]):
            return bool(self.usual)
        if dtypes.is_half(self.narrowed_to):  # the ratio holds for inputs of one magnitude
            return self.scale != 1
        if self.scale == 1 or not (self.against_half or name in self.analysis.half):
            return False
        # onnxruntime computes 16-bit floats in 32 bits, and so overflows and underflows later.
        overflows = has_new_nonfinite({name: got}, self.usual, [name])
        return overflows or not 1 < self.scale <= HALF_SCALE

    def tensor(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        if self.min_snr is not None and all(map(_is_real_floats, (got, want))):
            return self._by_snr(name, role, got, want, self.min_snr)
        own = dtypes.tolerance(getattr(want, "dtype", None))
        default = dtypes.HALF_TOLERANCE if self.against_half or name in self.analysis.half else own
        tolerance = default if self.tolerance is None else self.tolerance
        slack = metrics.KERNEL_ERROR if name in self.analysis.approximated else 0.0
        slack += USUAL_ROUNDING * metrics.ordinary_peak(self.usual.get(name))
        error, problem = metrics.difference(got, want, tolerance, slack)
        if problem:
            aspect = metrics.aspect(got, want)
            return Mismatch(name, role, error, tolerance, problem, aspect, got, want, slack)
        return Comparison(name, role, error, tolerance)

    def _by_snr(
        self, name: str, role: str, got: np.ndarray, want: np.ndarray, least: float
    ) -> Comparison:
        """The result is no `Mismatch`, since here rounding is the error and cannot excuse it."""
        got, tolerance = in_dtype_of(got, want), 10 ** (-least / 20)
        error, problem = metrics.difference(got, want, math.inf)  # shapes, NaN and infinity
        if problem is None:
            error = metrics.noise_ratio(got, want, self.usual.get(name))
            if error > tolerance:
                reached = metrics.decibels(error)
                problem = f"the signal-to-noise ratio is {reached:.1f} dB (--min-snr {least:g})"
        aspect = metrics.aspect(got, want) if problem else None
        return Comparison(name, role, error, tolerance, problem, aspect)

    def inner(self, name: str, role: str, got: Any, want: Any) -> Comparison:
        """Like `tensor`, but another dtype is allowed."""
        pair = in_dtype_of(got, want), want
        return self.tensor(name, role, *(metrics.unmasked(*pair) if self.traces else pair))

    def results(self, got: Results, want: Tensors) -> list[Comparison]:
        """Compare the outputs, then the tensors before their saturating operators."""
        names = [output.name for output in self.analysis.outputs]
        if len(got.outputs) != len(names):
            problem = f"got {len(got.outputs)} outputs, expected {len(names)}"
            return [Comparison(names[0], "output", problem=problem, differs_in="shape")]
        outputs = list(zip(names, got.outputs, strict=True))
        inner = {x: y for x, y in got.inner.items() if x in self.analysis.probes}
        idle = {x for x, y in (*outputs, *inner.items()) if self.is_out_of_range(x, y, want[x])}
        return [
            *(self.tensor(x, "output", y, want[x]) for x, y in outputs if x not in idle),
            *(
                self.inner(name, f"input of {reader}", inner[name], want[name])
                for name, reader in self.analysis.probes.items()
                if name in inner and name not in idle
            ),
        ]


def _is_real_floats(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and dtypes.is_float(tensor.dtype)


def in_dtype_of(got: Any, want: Any) -> Any:
    """Cast `got` to the dtype of `want`, unless that would change an integer's value."""
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return got
    if got.dtype == want.dtype:
        return got
    with np.errstate(all="ignore"):
        converted = got.astype(want.dtype)
    return converted if dtypes.is_inexact(want.dtype) or np.array_equal(converted, got) else got
