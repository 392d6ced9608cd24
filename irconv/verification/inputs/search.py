"""Finds ordinary inputs that the source accepts and on which its outputs vary."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from irconv.core.constraints import Constraints
from irconv.verification.analysis import GraphAnalysis
from irconv.verification.inputs import sizes as free_sizes
from irconv.verification.inputs import values
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.trials import (
    GIVEN,
    ORDINARY,
    Purpose,
    Trial,
    TrialSet,
    has_numbers,
    is_empty,
    is_floats,
    is_informative,
)
from irconv.verification.inputs.values import Feed
from irconv.verification.result import ASK_FOR_DATA, Inconclusive
from irconv.verification.workers import ALLOW_MORE_TIME, ChildDied, ChildError, ChildTimedOut

SEARCH_SECONDS = 30  # after which no new size is tried
MOST_CRASHES = 3  # each costs a new process
MOST_REFUSED = 3  # how many rejected inputs are kept, to try them in the source's framework

Run = Callable[[Feed], Trial]  # raises ChildError for inputs that the source does not take


class Search:
    """Tries sizes and distributions of values, by running the source on them."""

    def __init__(
        self, run: Run, inputs: Sequence[Input], analysis: GraphAnalysis, constraints: Constraints
    ) -> None:
        self._run, self._inputs = run, inputs
        self._analysis, self._constraints = analysis, constraints
        self._errors: list[ChildError] = []
        self._refused: list[tuple[Feed, Purpose]] = []

    def with_data(self, feed: Feed, sizes: Sizes) -> TrialSet:
        """The user's inputs, and the same values at a second size."""
        if (first := self._try(feed)) is None:
            advice = "Check that the source itself runs on these inputs."
            raise _cannot_run(self._errors[0], "the inputs of --data", advice)
        trials = TrialSet([first], sizes, None, self._refused)
        if sizes and all(sizes.values()):
            self._add_size(trials, lambda new: values.stretch(self._inputs, feed, new))
        trials.runs = [replace(trial, purpose=GIVEN) for trial in trials.runs]
        return trials

    def without_data(self) -> TrialSet:
        """Generated inputs at two sizes, with each flag set both ways."""
        if stuck := [f"{x.label!r} {x.needs_data}" for x in self._inputs if x.needs_data]:
            causes = "; ".join(stuck)
            raise Inconclusive(f"Not every input can be guessed: {causes}.\n{ASK_FOR_DATA}")
        sizes, start, first = self._first_accepted()
        refused = (
            list(self._refused) if sizes and not start else []
        )  # else the values were at fault
        distribution, runs = self._best_distributions(sizes, start, first)
        self._refused = refused
        trials = TrialSet(runs, sizes, distribution, refused)
        if sizes:
            self._add_size(trials, lambda new: self._generate(new, distribution, 1))
        self._refused = []
        flags = sum(map(values.is_flag, self._inputs))
        for turn in range(1, 2 + flags if flags > 1 else 1 + flags):
            if trial := self._try(self._generate(sizes, distribution, turn)):
                trials.runs.append(trial)
            else:
                trials.notes.append("The source does not run with every setting of its flags.")
        return trials

    def _generate(self, sizes: Sizes, distribution: int, turn: int = 0) -> Feed:
        return values.generate(self._inputs, sizes, distribution, turn)

    def _try(self, feed: Feed) -> Trial | None:
        """Run the source. Returns None if it rejects the inputs."""
        if self._is_hopeless():
            return None
        try:
            return self._run(feed)
        except ChildError as error:
            self._errors.append(error)
            if len(self._refused) < MOST_REFUSED and not isinstance(error, ChildTimedOut):
                self._refused.append((feed, ORDINARY))
            return None

    def _is_hopeless(self) -> bool:
        crashes = sum(isinstance(error, ChildDied) for error in self._errors)
        return crashes >= MOST_CRASHES or any(isinstance(e, ChildTimedOut) for e in self._errors)

    def _first_accepted(self) -> tuple[Sizes, int, Trial]:
        """Sizes that leave an output empty are a last resort: they are often too small."""
        deadline, empty = time.monotonic() + SEARCH_SECONDS, []
        for distribution in range(len(values.DISTRIBUTIONS)):
            for sizes in free_sizes.candidates(self._inputs, self._constraints):
                trial = self._try(self._generate(sizes, distribution))
                if trial and not any(map(is_empty, trial.expected.values())):
                    return sizes, distribution, trial
                empty += [(sizes, distribution, trial)] if trial else []
                if len(empty) > 4 or time.monotonic() > deadline or self._is_hopeless():
                    break
            if empty:
                return empty[0]
            if time.monotonic() > deadline or self._is_hopeless():
                break
        if not self._errors:
            cause = "No size that --assume allows is small enough to try."
            raise Inconclusive(f"{cause}\n{ASK_FOR_DATA}")
        error = self._errors[-1 if self._is_hopeless() else 0]
        raise _cannot_run(error, "made-up inputs", ASK_FOR_DATA)

    def _best_distributions(
        self, sizes: Sizes, start: int, first: Trial
    ) -> tuple[int, list[Trial]]:
        """The distribution with the fewest NaNs, plus any that make a constant output vary."""
        found = {start: first}
        for distribution in range(start + 1, len(values.DISTRIBUTIONS)):
            clean = [trial for trial in found.values() if not _nan_share(trial)]
            if clean and not self._constants(clean):
                break
            if trial := self._try(self._generate(sizes, distribution)):
                found[distribution] = trial
        ranked = sorted(found, key=lambda s: (_nan_share(found[s]), self._constants([found[s]])))
        runs = [found[ranked[0]]]
        for distribution in ranked[1:]:
            if self._constants([*runs, found[distribution]]) < self._constants(runs):
                runs.append(found[distribution])
        return ranked[0], runs

    def _constants(self, runs: Sequence[Trial]) -> int:
        outputs = self._analysis.outputs
        return sum(output.varies and not is_informative(runs, output.name) for output in outputs)

    def _add_size(self, trials: TrialSet, feed_at: Callable[[Sizes], Feed]) -> None:
        deadline, first, accepted = time.monotonic() + SEARCH_SECONDS, trials.sizes, []

        def accepts(sizes: Sizes) -> bool:
            trial = self._try(feed_at(sizes)) if time.monotonic() < deadline else None
            if trial is None or (_nan_share(trial) and not _nan_share(trials.runs[0])):
                return False
            accepted.append(trial)
            return True

        second = free_sizes.grow(self._inputs, first, self._constraints, accepts)
        trials.runs += accepted[-1:]
        if same := [f"{name}={size}" for name, size in first.items() if second[name] == size]:
            trials.notes.append(f"Run only at {', '.join(same)}: the source took no other tried.")


def _cannot_run(error: ChildError, inputs: str, advice: str) -> Inconclusive:
    if isinstance(error, ChildTimedOut):
        return Inconclusive(f"Gave up on the source, run on {inputs}: {error}.\n{ALLOW_MORE_TIME}")
    return Inconclusive(f"The source does not run on {inputs}: {error}\n{advice}")


def _nan_share(trial: Trial) -> float:
    """Frameworks differ in how NaN passes through operators such as Max, so avoid it."""
    floats = filter(is_floats, trial.expected.values())
    return sum(float(np.isnan(x).mean()) if has_numbers(x) else 1.0 for x in floats)
