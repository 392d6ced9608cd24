"""Tests whether rounding alone, or a tie, explains a mismatch.

The source runs again and again with other last bits. An element is excused only by as much as it
was seen to move in those runs. Every other element still has to meet the tolerance.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.verification import half_noise, metrics
from irconv.verification.comparator import Mismatch
from irconv.verification.graph_runtime import Program, Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.inputs.values import Feed
from irconv.verification.noisy_graph import EXACT_BELOW, NoisyGraph
from irconv.verification.reference import Reference
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.workers import ChildError

STRENGTHS = (1,) * 8 + (4,) * 16  # a near tie flips in about every second run
FEWEST_RUNS, SECONDS = 6, 30  # past both, no further run is made
MARGIN = 2  # the excused error, in multiples of an element's observed range
LAST_BITS = 2  # units in the last place, by which the inputs move


class _Range:
    """The range of each element of one tensor, over several runs."""

    def __init__(self) -> None:
        self.low = self.high = np.zeros(0)
        self.changes_shape, self._is_new = False, True

    def add(self, tensor: Any) -> None:
        if not _is_numbers(tensor):
            return
        with np.errstate(all="ignore"):
            numbers = tensor.astype(np.float64) if dtypes.is_inexact(tensor.dtype) else tensor
            if self._is_new:
                self.low, self.high, self._is_new = numbers, numbers, False
                self._is_nan = self._may_be_nan = numbers != numbers
            elif numbers.shape != self.low.shape:
                self.changes_shape = True
            else:
                self.low, self.high = np.fmin(self.low, numbers), np.fmax(self.high, numbers)
                self._is_nan = self._is_nan & (numbers != numbers)
                self._may_be_nan = self._may_be_nan | (numbers != numbers)

    def excuse(self, got: np.ndarray, want: np.ndarray) -> np.ndarray:
        """Move `got` towards `want` by as much as each element was seen to vary."""
        if self._is_new or self.low.shape != want.shape:
            return got
        if not dtypes.is_inexact(want.dtype):
            return np.where(self.low != self.high, want, got)
        with np.errstate(all="ignore"):
            width = MARGIN * _pooled(np.where(self.high > self.low, self.high - self.low, 0), want)
            error = got.astype(np.float64) - want.astype(np.float64)
            is_within = (np.abs(error) <= width) | np.isinf(width)
            nearer = np.where(width > 0, got - np.sign(error) * width, got)
            is_excused = is_within | (self._may_be_nan & ~self._is_nan)
            return np.where(is_excused, want, nearer.astype(want.dtype))


def _pooled(ranges: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Where a tensor is all noise, a few runs do not show how far each single element can move.

    That is so after norms of a constant map. Each element that moved then gets the widest range.
    """
    is_finite = np.isfinite(ranges) & np.isfinite(want)
    if not is_finite.any() or np.mean(ranges > np.abs(want)) <= 0.5:
        return ranges
    return np.where(ranges > 0, np.maximum(ranges, ranges[is_finite].max()), 0)


def _is_numbers(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and dtypes.is_real(tensor.dtype)


def _is_explained(item: Mismatch, spans: Sequence[_Range]) -> bool:
    if any(span.changes_shape for span in spans):  # as NonZero's does at a tie
        return True
    if metrics.type_problem(item.got, item.want):
        return False
    got = item.got
    for span in spans:
        got = span.excuse(got, item.want)
    return not metrics.difference(got, item.want, item.tolerance or 0.0, item.slack)[1]


class Rounding:
    """Perturbs the reference, or the variant of it at `path`, which has further inputs."""

    def __init__(
        self, reference: Reference, path: Path | None = None, coarseness: float = 1
    ) -> None:
        """`coarseness` multiplies the noise, for a runner that has a narrower dtype."""
        self._coarseness = coarseness
        self._noise: dict[tuple[Trial, str], half_noise.Noise] = {}
        self._reference, self._path = reference, path or reference.path
        self._noisy: NoisyGraph | None = None
        self._programs: dict[tuple[str, ...], Program] = {}

    def with_half_noise(
        self,
        trial: Trial,
        items: Sequence[Comparison],
        forced: Tensors | None = None,
        most_runs: int | None = None,
    ) -> list[Comparison]:
        """Compare the 16-bit tensors that differ again, with the noise of rounding allowed."""
        half, judged = self._reference.analysis.half, list(items)
        due = {i: x for i, x in enumerate(items) if isinstance(x, Mismatch) and x.name in half}
        due = {i: x for i, x in due.items() if half_noise.is_measurable(x)}
        names = list(dict.fromkeys(item.name for item in due.values()))
        noise = {name: self._noise.setdefault((trial, name), half_noise.Noise()) for name in names}
        runs = itertools.islice(self._noisy_runs(trial, names, forced or {}), most_runs)
        while True:
            for index, item in due.items():
                judged[index] = noise[item.name].judge(item)
            due = {index: item for index, item in due.items() if judged[index].problem}
            if not due or (run := next(runs, None)) is None:
                return judged
            for name in {item.name for item in due.values()}:
                noise[name].add(run[0].get(name), run[1].get(name))

    def _noisy_runs(
        self, trial: Trial, names: list[str], forced: Tensors
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Runs with rounding errors of the usual size, each beside the run without them."""
        reference = self._reference
        program = self._program(list(dict.fromkeys([*reference.analysis.names, *names])))
        if self._noisy is None or program.path != self._noisy.path:
            return
        deadline, plain = time.monotonic() + SECONDS, None
        for count in range(1 + len(STRENGTHS)):
            if count > FEWEST_RUNS and time.monotonic() > deadline:
                return
            settings = self._noisy.settings(min(count, 1), True, False)
            try:
                run = reference.runtime.run(
                    program, reference.named(trial.feed) | forced | settings
                )
            except ChildError:  # the noise may have reached a size or an index
                run = {}
            if plain is None:
                plain = run
            else:
                yield run, plain

    def unexplained(
        self,
        trial: Trial,
        faults: Sequence[Comparison],
        forced: Tensors | None = None,
        peer: Callable[[Feed], Tensors] | None = None,
        has_kernel_error: bool = True,
    ) -> list[Comparison]:
        """The mismatches that rounding does not explain.

        `forced` are the variant's further inputs, and `peer` runs the source in its framework.
        `has_kernel_error` says that onnxruntime computed one side of the comparison.
        """
        known = [x for x in faults if isinstance(x, Mismatch) and _is_numbers(x.want)]
        known = [x for x in known if isinstance(x.got, np.ndarray) and x.got.dtype == x.want.dtype]
        spans = {item.name: (_Range(), _Range()) for item in known}
        if known:
            for run in self._runs(trial, list(spans), forced or {}, peer, has_kernel_error):
                for name, pair in spans.items():
                    for span, tensors in zip(pair, run, strict=True):
                        span.add(tensors.get(name))
                if all(_is_explained(item, spans[item.name]) for item in known):
                    break
        excused = [item for item in known if _is_explained(item, spans[item.name])]
        return [item for item in faults if not any(item is other for other in excused)]

    def _runs(
        self,
        trial: Trial,
        names: list[str],
        forced: Tensors,
        peer: Callable[[Feed], Tensors] | None,
        has_kernel_error: bool,
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """The graph's tensors and the peer's. The first run is undisturbed."""
        reference, rng = self._reference, np.random.default_rng(0)
        program, deadline = self._program(names), time.monotonic() + SECONDS
        for count, strength in enumerate((0, *STRENGTHS)):
            if count > FEWEST_RUNS and time.monotonic() > deadline:
                return
            feed = self._jittered(trial.feed, strength, rng)
            given = reference.named(feed) | forced
            if self._noisy is not None and program.path == self._noisy.path:
                noise = strength * self._coarseness
                given |= self._noisy.settings(noise, has_kernel_error, trial.is_hard)
            own, other = {}, {}
            with contextlib.suppress(ChildError):  # the noise may have reached a size or an index
                own = reference.runtime.run(program, given)
            with contextlib.suppress(ChildError):
                other = peer(feed) if peer else {}
            yield own, other

    def _program(self, names: list[str]) -> Program:
        if (key := tuple(names)) not in self._programs:
            self._noisy = self._noisy or NoisyGraph(self._path, bool(self._reference.framework))
            runtime = self._reference.runtime
            used = runtime.name, runtime.provider
            try:
                runtime.load(program := Program(self._noisy.path, names))
            except Inconclusive:  # then only the inputs move
                program = Program(self._path, names)
            self._programs[key], (runtime.name, runtime.provider) = program, used
        return self._programs[key]

    def _jittered(self, feed: Feed, strength: int, rng: np.random.Generator) -> Feed:
        """Perturb the inputs' last bits. Whole numbers and boundary values stay exact."""
        moved = []
        for position, array in enumerate(feed):
            if dtypes.is_float(array.dtype) and array.itemsize > 1:  # float8 has no bit to spare
                with np.errstate(all="ignore"):
                    stated = np.array(self._reference.boundaries.compared[position], array.dtype)
                    is_whole = (array == np.floor(array)) & (np.abs(array) < EXACT_BELOW)
                    steps = LAST_BITS * strength * rng.uniform(-1, 1, array.shape)
                    other = array * (1 + dtypes.finfo(array.dtype).eps * steps)
                    kept = is_whole | np.isin(array, stated)
                    array = np.asarray(np.where(kept, array, other), array.dtype)
            moved.append(array)
        return moved
