"""The source in its own framework: what the imported graph and the written files answer to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from irconv.core.source import Source
from irconv.verification import measures, values
from irconv.verification.judge import Judge
from irconv.verification.reference import Tensors
from irconv.verification.result import Comparison, Undecided
from irconv.verification.trials import Trial
from irconv.verification.values import Feed

QUANTISED_TOLERANCE = 5e-2  # a framework cannot replay, so flips of rounding add up


class Original:
    """It runs in this process, where the front end has loaded it already."""

    def __init__(self, source: Source, inputs: Sequence[str], judge: Judge) -> None:
        self.notes: list[str] = []
        self._source, self._inputs, self._judge = source, inputs, judge
        self._outputs = [output.name for output in judge.survey.outputs]
        self._results: list[Tensors | None] = []

    def run(self, trials: Sequence[Trial]) -> bool:
        """Whether there is anything to compare with. The notes say what is left out."""
        framework, survey = self._source.framework, self._judge.survey
        names = [name for name in self._outputs if name not in survey.drawn]
        if drawn := [repr(name) for name in self._outputs if name not in names]:
            self.notes.append(f"Not compared with {framework}, being random: {', '.join(drawn)}.")
        for trial in trials if names else ():
            try:
                self._results.append(self._run(trial.feed, names))
            except Exception as error:  # its own code may refuse sizes that the graph takes
                cause = next(iter(str(error).strip().splitlines()), "")[:200]
                shapes = ", ".join(str(array.shape) for array in trial.feed)
                self.notes.append(
                    f"Not compared with {framework} at {shapes}, where it raises "
                    f"{type(error).__name__}: {cause}"
                )
                self._results.append(None)
                continue
            if self._results[-1] is None:
                self.notes.append(
                    f"The import is unchecked: {framework} cannot run the source between these "
                    "inputs and outputs."
                )
                return False
        if any(self._results) and any(map(self._is_loosened, names)):
            self.notes.append(
                f"Quantised outputs are held to {QUANTISED_TOLERANCE:g} against {framework}, which "
                "rounds in its own way."
            )
        return any(self._results)

    def _run(self, feed: Feed, names: list[str]) -> Tensors | None:
        copies = {name: array.copy() for name, array in zip(self._inputs, feed, strict=True)}
        results = self._source.run(copies, names)
        return None if results is None else dict(zip(names, map(np.asarray, results), strict=True))

    def compare(self, runs: Sequence[Tensors]) -> list[list[Comparison]]:
        """The outputs of each trial against the framework's."""
        return [
            [self._tensor(name, got[name], want) for name, want in (own or {}).items()]
            for got, own in zip(runs, self._results, strict=True)
        ]

    def _is_loosened(self, name: str) -> bool:
        return name in self._judge.survey.quantised and self._judge.tolerance is None

    def _tensor(self, name: str, got: Any, want: np.ndarray) -> Comparison:
        judge = self._judge
        if self._is_loosened(name) and not measures.form(got, want):
            judge = replace(judge, tolerance=QUANTISED_TOLERANCE)
            got, want = got.astype(np.float64), want.astype(np.float64)
        item = judge.tensor(name, "output", got, want)
        if not item.problem or name not in judge.survey.chosen or measures.form(got, want):
            return item
        tipped = measures.share_off(got, want, item.tolerance or 0.0)
        if tipped > measures.MOST_FLIPS:
            return item
        note = (
            f"{tipped:.1e} of the values of {name!r} differ in {self._source.framework}, "
            "which is put down to near ties."
        )
        self.notes += [note] * (note not in self.notes)
        return replace(item, error=None, problem=None)

    def excuse_noise(self, trials: Sequence[Trial], compared: list[list[Comparison]]) -> None:
        """A mismatch proves nothing where the source differs as much from itself."""
        for trial, own, run in zip(trials, self._results, compared, strict=True):
            if not own or not (faulty := [item for item in run if item.problem]):
                continue
            try:
                again = self._run(values.jitter(trial.feed), list(own))
            except Exception:
                return
            for item in faulty:
                moved = self._tensor(item.name, (again or own)[item.name], own[item.name]).error
                if not (item.error and moved and moved > item.error / 10):
                    return
            raise Undecided(
                f"{item.name!r} is off by {item.error:.1e} from that of {self._source.framework}, "
                f"but there it moves by {moved:.1e} when only the last bit of the inputs changes, "
                "so this shows nothing.\nIf the source draws random numbers, fix what turns them "
                "off with --fix. Else give other inputs with --data FILE.npz, or a --tolerance."
            )
