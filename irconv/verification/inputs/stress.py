"""Adds to the ordinary trials those that are meant to break the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from irconv.core.constraints import Constraints
from irconv.verification.analysis import GraphAnalysis
from irconv.verification.inputs import hard_sizes, values
from irconv.verification.inputs.boundaries import Boundaries
from irconv.verification.inputs.cost import Cost
from irconv.verification.inputs.hard_values import HardValues
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.search import MOST_CRASHES, Run
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.trials import (
    Purpose,
    Trial,
    TrialSet,
    has_new_nonfinite,
    is_empty,
    is_floats,
)
from irconv.verification.inputs.values import Feed
from irconv.verification.workers import ChildDied, ChildError, ChildTimedOut

SMALL = 1e-3  # at this scale, an epsilon matters
LARGE = (30, 1000, 30000)  # the first takes normal values to ±100, where Exp overflows
MODERATE = 8  # for a model that does not survive that
MANY_VALUES = 2**17  # past this, a batch of 1 has enough for the hard values, at less cost
SHOWS = 0.5  # the share of an output that should come from the input, not from the biases


class StressTester:
    def __init__(
        self, run: Run, inputs: Sequence[Input], analysis: GraphAnalysis, trials: TrialSet
    ) -> None:
        self._run, self._inputs, self._analysis, self._trials = run, inputs, analysis, trials
        self._first = trials.runs[0]
        self._tried = list(trials.runs)
        self._crashes = 0

    def add_values(self, boundaries: Boundaries, least_scale: float = 0) -> None:
        """Add trials with hard values. Call it after `add_sizes`; both may be repeated.

        `least_scale` is always reached, since another model may have a clip that the graph lacks.
        """
        if self._trials.distribution is None:  # the user's own values are left alone
            return
        before = self._first
        if sum(array.size for array in before.feed) > MANY_VALUES:
            before = next((x for x in self._trials.runs if x.purpose == hard_sizes.SINGLE), before)
        hard = HardValues(self._inputs, before.feed, self._trials.distribution == 0, boundaries)
        for text, feed in hard.unscaled():
            self._add(feed, Purpose("values", text))
        zero = self._add(hard.zero(), Purpose("values", "all zeros", 0))
        self._add(hard.pixels(), Purpose("values", "pixels from 0 to 255", 255))
        self._add_scaled(hard, SMALL)
        for scale in LARGE:
            trial = self._add_scaled(hard, scale)
            if scale == LARGE[0] and not self._is_finite(trial):
                self._add_scaled(hard, MODERATE)
            if trial is None:
                break
            is_hidden = zero is not None and self._is_emerging(before, trial, zero)
            is_near = _nears_threshold(before, trial, boundaries)
            if not (scale < least_scale or is_hidden or is_near):
                break
            before = trial
        self._cover_branches(boundaries.conditions)

    def _add_scaled(self, hard: HardValues, scale: float) -> Trial | None:
        return self._add(hard.scaled(scale), Purpose("values", f"values of about {scale:,}", scale))

    def _is_finite(self, trial: Trial | None) -> bool:
        names, usual = (output.name for output in self._analysis.outputs), self._first.expected
        return trial is not None and not has_new_nonfinite(trial.expected, usual, names)

    def _cover_branches(self, conditions: Sequence[str]) -> None:
        """Try other distributions until both branches of each If have run."""

        def stuck() -> list[str]:
            stats = [trial.stats for trial in self._trials.runs]
            return [x for x in conditions if len({run[x].least for run in stats if x in run}) < 2]

        for distribution in range(len(values.DISTRIBUTIONS)):
            if stuck():
                feed = values.generate(self._inputs, self._trials.sizes, distribution, 0)
                self._add(feed, Purpose("values", "another branch of an If", LARGE[0]))
        for name in stuck():
            self._note(f"Only one branch was run of the If that {name!r} decides.")

    def _note(self, text: str) -> None:
        if text not in self._trials.notes:
            self._trials.notes.append(text)

    def _is_emerging(self, before: Trial, now: Trial, zero: Trial) -> bool:
        """Whether biases still hide the input in some output, though less than they did."""
        for name in self._analysis.names:
            old, new = (_input_share(x.expected[name], zero.expected[name]) for x in (before, now))
            if 2 * old < new < SHOWS:
                return True
        return False

    def add_sizes(
        self, boundaries: Boundaries, constraints: Constraints, cost: Cost, try_huge: bool
    ) -> None:
        """Add trials at small and large sizes, and on both sides of each condition."""
        first = self._trials.sizes
        if not (first and all(first.values())):
            return
        goals = hard_sizes.goals(self._inputs, first, constraints, boundaries.lengths, try_huge)
        for goal in goals:
            affordable = [sizes for sizes in goal.choices if cost.is_affordable(sizes, goal.budget)]
            if not (cost.is_measured or goal.is_needed):
                affordable = [x for x in affordable if all(x[n] <= first[n] for n in first)]
            is_met = any(self._is_finite(self._add_at(sizes, goal.purpose)) for sizes in affordable)
            if goal.is_needed and goal.choices and not is_met:
                self._note(f"Not run at {goal.purpose.text}: none that are small enough work.")

    def _add_at(self, sizes: Sizes, purpose: Purpose) -> Trial | None:
        trials = self._trials
        if trials.distribution is None:
            feed = values.stretch(self._inputs, self._first.feed, sizes)
        else:
            feed = values.generate(self._inputs, sizes, trials.distribution, 0)
        shapes = [array.shape for array in feed]
        known = next((trial for trial in trials.runs if trial.shapes == shapes), None)
        return known or self._add(feed, purpose)

    def _add(self, feed: Feed, purpose: Purpose) -> Trial | None:
        """Add a trial. Returns None if the graph rejects it, or if tiny sizes empty an output."""
        if twin := next((trial for trial in self._tried if _are_equal(trial.feed, feed)), None):
            return twin if twin in self._trials.runs else None
        if self._crashes >= MOST_CRASHES:
            self._note("Some hard inputs were left out, as others hung or aborted onnxruntime.")
            return None
        try:
            trial = replace(self._run(feed), purpose=purpose, usual=self._first.expected)
        except ChildError as error:
            self._tried.append(Trial(feed, {}))
            self._crashes += isinstance(error, ChildDied | ChildTimedOut)
            is_new = all(purpose != other for _, other in self._trials.refused)
            if is_new and not isinstance(error, ChildTimedOut):
                self._trials.refused.append((feed, purpose))
            return None
        self._tried.append(trial)
        emptied = (is_empty(x) and not is_empty(trial.usual[n]) for n, x in trial.expected.items())
        if purpose.category == "edge" and any(emptied):
            return None
        self._trials.runs.append(trial)
        return trial


def _are_equal(a: Feed, b: Feed) -> bool:
    pairs = zip(a, b, strict=True)
    return all(x is y or (x.shape == y.shape and x.tobytes() == y.tobytes()) for x, y in pairs)


def _input_share(tensor: np.ndarray, at_zero: np.ndarray) -> float:
    if not (is_floats(tensor) and is_floats(at_zero)) or tensor.shape != at_zero.shape:
        return 1.0
    with np.errstate(all="ignore"):
        return float(np.abs(tensor - at_zero).max() / np.abs(tensor).max())


def _nears_threshold(before: Trial, now: Trial, boundaries: Boundaries) -> bool:
    """Whether a tensor is still short of a threshold, and grows with the inputs."""
    for name in boundaries.thresholds.keys() & now.stats.keys():
        old, new = before.stats[name], now.stats[name]
        bounds = boundaries.thresholds[name]
        is_short = any(x > max(new.greatest, 0) or x < min(new.least, 0) for x in bounds)
        if is_short and new.greatest - new.least > 2 * (old.greatest - old.least):
            return True
    return False
