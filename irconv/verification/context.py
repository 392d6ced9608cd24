"""What the checks of one runner share, and the exceptions with which they fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from irconv.verification import metrics
from irconv.verification.comparator import Comparator, Mismatch, plain
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.trials import Purpose, Trial, is_informative
from irconv.verification.inputs.values import Feed
from irconv.verification.reference import Reference
from irconv.verification.result import ComparedPair, Comparison, Inconclusive, Verification
from irconv.verification.rounding import Rounding
from irconv.verification.runner import Results, Runner
from irconv.verification.workers import ALLOW_MORE_TIME, ChildError, ChildTimedOut, first_line

GRAPH = "imported graph"
# The share of a tensor that rounding may decide while the rest still counts as compared.
MOST_TIES, MOST_CHOSEN_TIES = 0.05, 0.5

Fault = Literal["import", "build", "both"]
FaultFilter = Callable[[list[Comparison]], list[Comparison]]  # drops what rounding explains


class CheckFailed(Exception):
    """A check has failed. `problem` is the bare finding, for callers with their own message."""

    def __init__(
        self, message: str, at_fault: Fault, trial: Trial | None = None, problem: str = ""
    ) -> None:
        super().__init__(message)
        self.at_fault, self.trial, self.problem = at_fault, trial, problem or message


class RunFailed(CheckFailed):
    """The runner does not load or does not run."""


class TrainingFailed(CheckFailed):
    """The model is right in inference, so no tensor of the graph shows the fault."""


@dataclass
class Context:
    """What a check gets: the two sides, the trials, and the findings of earlier checks."""

    reference: Reference
    runner: Runner
    comparator: Comparator
    report: Verification
    trials: list[Trial]
    outputs: dict[Trial, Tensors] = field(default_factory=dict)  # the runner's
    compared: set[str] = field(default_factory=set)  # the tensors that have matched
    replayed: set[Trial] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.rounding = Rounding(self.reference, coarseness=self.comparator.coarseness)

    def with_half_noise(self, trial: Trial, items: Sequence[Comparison]) -> list[Comparison]:
        """Allow 16-bit tensors the noise of their rounding, unless the user gave a tolerance."""
        if self.comparator.tolerance is not None:
            return list(items)
        return self.rounding.with_half_noise(trial, items)

    def note(self, text: str) -> None:
        """Tell the user, once, of something that could not be checked."""
        if text not in self.report.notes:
            self.report.notes.append(text)

    def describe_inputs(self, feed: Feed, purpose: Purpose) -> str:
        """A sentence with the inputs' shapes, and why they were chosen."""
        why = "" if purpose.category == "ordinary" else f", chosen for {purpose.text}"
        return f"Inputs: {self.reference.describe_shapes(feed) or 'none'}{why}."

    def mismatch(
        self, got: str, want: str, trial: Trial, item: Comparison, at_fault: Fault, hint: str = ""
    ) -> CheckFailed:
        """The failure for a tensor in which the model called `got` differs from `want`."""
        name = repr(item.name)
        where = f"the output {name}" if item.role == "output" else f"{name}, the {item.role}"
        inputs = self.describe_inputs(trial.feed, trial.purpose)
        message = f"The {got} differs from {want} in {where}: {item.problem}.\n{inputs}{hint}"
        return CheckFailed(message, at_fault, trial, f"in {where}, {item.problem}")

    def run(self, trial: Trial) -> Results | None:
        """Run a trial. Returns None, with a note, if the runner raises an allowed error."""
        runner, inputs = self.runner, self.describe_inputs(trial.feed, trial.purpose)
        try:
            return runner.run(trial.feed)
        except ChildTimedOut as error:
            message = f"Gave up on the {runner.noun}: {error}.\n{inputs}\n{ALLOW_MORE_TIME}"
            raise RunFailed(message, "build", trial) from error
        except ChildError as error:
            if not self.may_raise(trial):
                message = f"The {runner.noun} fails where the source runs: {error}\n{inputs}"
                raise RunFailed(message, "build", trial, f"it fails: {error}") from error
            cause = first_line(error)
            self.note(f"Not compared where the {runner.noun} raises an error: {cause} {inputs}")
            return None

    def may_raise(self, trial: Trial) -> bool:
        """Whether the runner may reject these inputs, because they may be invalid."""
        reference, first = self.reference, self.trials[0]
        if self.runner.takes_fewer_sizes and _apart_from_batch(trial) != _apart_from_batch(first):
            return True
        if trial.purpose.category == "values" and reference.framework is None:
            ordinary = reference.trial_set.runs[0].feed
            return any(trial.feed[i] is not ordinary[i] for i in reference.boundaries.indices)
        return trial.purpose.category == "edge"


def _apart_from_batch(trial: Trial) -> list[tuple[int, ...]]:
    return [shape[1:] for shape in trial.shapes]


class ErrorTracker:
    """Collects the worst error of each tensor, over the trials, for one `ComparedPair`."""

    def __init__(self, context: Context, subject: str, against: str) -> None:
        self._context, self._subject, self._against = context, subject, against
        self._worst: dict[tuple[str, str], Comparison] = {}
        self._shown: dict[str, list[Trial]] = {}  # the trials that compared each tensor
        self._lost: dict[str, dict[Trial, Comparison]] = {}  # those that rounding decided

    def add(
        self, trial: Trial, items: Sequence[Comparison], unexplained: FaultFilter
    ) -> Comparison | None:
        """Record a trial. Returns the first mismatch that rounding does not explain."""
        undefined = self._context.reference.undefined_outputs(trial)
        items = [item for item in items if item.name not in undefined]
        items = self._context.with_half_noise(trial, items)
        faults = [item for item in items if item.problem]
        standing = unexplained(faults) if faults else []
        for item in items:
            if item.problem and not any(item is other for other in standing):
                if not self._is_tie(item):
                    self._lost.setdefault(item.name, {})[trial] = plain(item)
                    where = f"on {trial.purpose.text}, where rounding decides"
                    self._context.note(f"Not compared {where}: {item.name!r}.")
                    continue
                self._context.note(
                    f"Some values of {item.name!r} differ, each by no more than the source's own "
                    "does when only last bits change: they are ties, or hang on rounding."
                )
                item = replace(item, error=None, problem=None, differs_in=None)
            self._shown.setdefault(item.name, []).append(trial)
            key, item = (item.name, item.role), plain(item)
            self._worst[key] = max(self._worst.get(key, item), item, key=_badness)
        return standing[0] if standing else None

    def _is_tie(self, item: Comparison) -> bool:
        """Whether so few values differ that the rest still count as evidence."""
        if not isinstance(item, Mismatch) or metrics.type_problem(item.got, item.want):
            return False
        count = metrics.count_off(item.got, item.want, item.tolerance or 0.0)
        if item.name in self._context.comparator.analysis.chosen:
            return 0 < count <= max(MOST_CHOSEN_TIES * np.size(item.want), 2)
        return 0 < count <= MOST_TIES * np.size(item.want)

    def close(self) -> list[Comparison]:
        """Add the pair to the report. Returns the worst comparison of each tensor."""
        report, items = self._context.report, list(self._worst.values())
        error = max((item.error for item in items if item.error is not None), default=None)
        agrees = not any(item.problem for item in items)
        report.compared.append(ComparedPair(self._subject, self._against, error, agrees))
        errors = [pair.max_error for pair in report.compared if pair.max_error is not None]
        report.max_error = max(errors, default=0.0 if agrees else None)
        report.tolerance = max([report.tolerance or 0.0, *(x.tolerance or 0.0 for x in items)])
        return items

    def require_evidence(self) -> None:
        """Raise `Inconclusive` if rounding decides a tensor on all its informative trials."""
        trials = self._context.trials
        for name, lost in self._lost.items():
            item, shown = next(iter(lost.values())), self._shown.get(name, [])
            if name in trials[0].expected:
                is_shown = bool(shown) and is_informative(shown, name)
            else:  # only a replay looks at it, and a trial that needs none shows enough
                is_shown = any(trial not in lost and not trial.is_hard for trial in trials)
            if not is_shown:
                raise Inconclusive(
                    f"{name!r} of the {self._subject} differs from that of the source: "
                    f"{item.problem}. But the source's own moves as much when only the last bit "
                    "of its numbers changes, so this shows nothing.\nGive other inputs with "
                    "--data FILE.npz, or state what is close enough with --tolerance. If the "
                    "source draws random numbers, turn them off with --fix."
                )


def _badness(item: Comparison) -> tuple[bool, float]:
    return item.problem is not None, item.error or 0.0
