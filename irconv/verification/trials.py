"""Finds inputs that the source accepts and that make its outputs tell something."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from irconv.verification import sizes as free_sizes
from irconv.verification import values
from irconv.verification.measures import is_float
from irconv.verification.reference import Reference, Tensors, cannot_run
from irconv.verification.result import ASK_FOR_DATA, Undecided
from irconv.verification.roles import Input
from irconv.verification.sizes import Sizes
from irconv.verification.survey import Survey
from irconv.verification.values import Feed
from irconv.verification.workers import ChildDied, ChildError, ChildTimedOut

SEARCH_SECONDS = 30  # after which no new size is tried
MOST_DEATHS = 3  # each costs a new process


@dataclass(frozen=True)
class Trial:
    feed: Feed
    expected: Tensors


@dataclass
class Trials:
    runs: list[Trial]
    notes: list[str] = field(default_factory=list)


def has_numbers(tensor: Any) -> bool:
    """False for a tensor that holds nothing but NaN and infinities."""
    is_floats = isinstance(tensor, np.ndarray) and is_float(tensor) and tensor.size > 0
    return not is_floats or bool(np.isfinite(tensor).any())


def is_telling(runs: Sequence[Trial], name: str) -> bool:
    """Whether a wrong model would be unlikely to give the same: the tensor is not one value."""
    tensors = [run.expected[name] for run in runs]
    if not all(isinstance(tensor, np.ndarray) and tensor.dtype.kind != "O" for tensor in tensors):
        return True
    seen = set()
    for tensor in tensors:
        finite = tensor[np.isfinite(tensor)]
        if finite.size:
            seen |= {finite.min().item(), finite.max().item()}
    return len(seen) > 1 or (any(seen) and all(tensor.size == 1 for tensor in tensors))


class Search:
    def __init__(self, reference: Reference, inputs: Sequence[Input], survey: Survey) -> None:
        self._reference, self._inputs, self._survey = reference, inputs, survey
        self._errors: list[ChildError] = []

    def with_data(self, feed: Feed, sizes: Sizes) -> Trials:
        if (first := self._try(feed)) is None:
            advice = "Check that the source itself runs on these inputs."
            raise cannot_run(self._errors[0], "the inputs of --data", advice)
        trials = Trials([first])
        if sizes and all(sizes.values()):
            self._add_size(trials, sizes, lambda new: values.stretch(self._inputs, feed, new))
        return trials

    def without_data(self) -> Trials:
        if stuck := [f"{item.label!r} {item.obstacle}" for item in self._inputs if item.obstacle]:
            causes = "; ".join(stuck)
            raise Undecided(f"Not every input can be guessed: {causes}.\n{ASK_FOR_DATA}")
        sizes, spread, first = self._first_accepted()
        spread, runs = self._best_spreads(sizes, spread, first)
        trials = Trials(runs)
        if sizes:
            self._add_size(trials, sizes, lambda new: self._generate(new, spread, 1))
        flags = sum(map(values.is_flag, self._inputs))
        for turn in range(1, 2 + flags if flags > 1 else 1 + flags):
            if trial := self._try(self._generate(sizes, spread, turn)):
                trials.runs.append(trial)
            else:
                trials.notes.append("The source does not run with every setting of its flags.")
        return trials

    def _generate(self, sizes: Sizes, spread: int, turn: int = 0) -> Feed:
        return values.generate(self._inputs, sizes, spread, turn)

    def _try(self, feed: Feed) -> Trial | None:
        """None if the source does not take the inputs."""
        if self._is_hopeless():
            return None
        names = (item.name for item in self._inputs)
        try:
            return Trial(feed, self._reference.run(dict(zip(names, feed, strict=True))))
        except ChildError as error:
            self._errors.append(error)
            return None

    def _is_hopeless(self) -> bool:
        deaths = sum(isinstance(error, ChildDied) for error in self._errors)
        return deaths >= MOST_DEATHS or any(isinstance(e, ChildTimedOut) for e in self._errors)

    def _first_accepted(self) -> tuple[Sizes, int, Trial]:
        """Sizes that leave an output empty are a last resort: they are often too small."""
        deadline, empty = time.monotonic() + SEARCH_SECONDS, []
        for spread in range(len(values.SPREADS)):
            for sizes in free_sizes.candidates(self._inputs):
                trial = self._try(self._generate(sizes, spread))
                if trial and not any(map(_is_empty, trial.expected.values())):
                    return sizes, spread, trial
                empty += [(sizes, spread, trial)] if trial else []
                if len(empty) > 4 or time.monotonic() > deadline or self._is_hopeless():
                    break
            if empty:
                return empty[0]
            if time.monotonic() > deadline or self._is_hopeless():
                break
        error = self._errors[-1 if self._is_hopeless() else 0]
        raise cannot_run(error, "made-up inputs", ASK_FOR_DATA)

    def _best_spreads(self, sizes: Sizes, start: int, first: Trial) -> tuple[int, list[Trial]]:
        """The spread with the least NaN, and others as long as they wake a constant output."""
        found = {start: first}
        for spread in range(start + 1, len(values.SPREADS)):
            clean = [trial for trial in found.values() if not self._nan_share(trial)]
            if clean and not self._silent(clean):
                break
            if trial := self._try(self._generate(sizes, spread)):
                found[spread] = trial
        ranked = sorted(found, key=lambda s: (self._nan_share(found[s]), self._silent([found[s]])))
        runs = [found[ranked[0]]]
        for spread in ranked[1:]:
            if self._silent([*runs, found[spread]]) < self._silent(runs):
                runs.append(found[spread])
        return ranked[0], runs

    def _nan_share(self, trial: Trial) -> float:
        """Frameworks differ in how NaN passes through operators such as Max, so avoid it."""
        return sum(
            float(np.isnan(tensor).mean()) if has_numbers(tensor) else 1.0
            for tensor in trial.expected.values()
            if isinstance(tensor, np.ndarray) and is_float(tensor) and tensor.size
        )

    def _silent(self, runs: Sequence[Trial]) -> int:
        outputs = self._survey.outputs
        return sum(output.varies and not is_telling(runs, output.name) for output in outputs)

    def _add_size(self, trials: Trials, first: Sizes, feed_at: Callable[[Sizes], Feed]) -> None:
        deadline, accepted = time.monotonic() + SEARCH_SECONDS, []

        def accepts(sizes: Sizes) -> bool:
            trial = self._try(feed_at(sizes)) if time.monotonic() < deadline else None
            if trial is None or (self._nan_share(trial) and not self._nan_share(trials.runs[0])):
                return False
            accepted.append(trial)
            return True

        second = free_sizes.grow(self._inputs, first, accepts)
        trials.runs += accepted[-1:]
        if same := [f"{name}={size}" for name, size in first.items() if second[name] == size]:
            trials.notes.append(f"Run only at {', '.join(same)}: the source took no other tried.")


def _is_empty(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.size == 0
