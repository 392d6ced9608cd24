"""Runs a subject on the trials, and rules out ties and noise as the cause of a mismatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from irconv.verification import replay, values, verdict
from irconv.verification.built import Subject
from irconv.verification.judge import Judge
from irconv.verification.reference import Reference, Tensors
from irconv.verification.result import ALLOW_MORE_TIME, Comparison, Undecided, Verification
from irconv.verification.roles import Input
from irconv.verification.trials import Trial
from irconv.verification.workers import ChildError, ChildTimedOut


class Broken(Exception):
    """The written files do not load or do not run."""


class Comparer:
    def __init__(
        self, reference: Reference, path: Path, inputs: Sequence[Input], judge: Judge
    ) -> None:
        """`path` is the file that the reference runs."""
        self._reference, self._path, self._inputs = reference, path, inputs
        self._judge, self._survey = judge, judge.survey
        self._names = [item.name for item in inputs]

    def shapes(self, trial: Trial) -> dict[str, list[int]]:
        pairs = zip(self._inputs, trial.feed, strict=True)
        return {item.label: list(array.shape) for item, array in pairs}

    def compare(
        self, report: Verification, files: Subject, trials: list[Trial]
    ) -> tuple[list[list[Comparison]], list[Tensors]]:
        """Each trial's comparisons with the reference, and the files' outputs."""
        names = [output.name for output in self._survey.outputs]
        compared, outputs = [], []
        for trial in trials:
            try:
                results = files.run(trial.feed)
            except ChildError as error:
                raise _cannot_run(files, error, verdict.described(self.shapes(trial))) from error
            compared.append(self._judge.results(results, trial.expected))
            outputs.append(dict(zip(names, results.outputs, strict=False)))
        if self._survey.forks and any(item.problem for run in compared for item in run):
            compared = self._replay(report, files, trials) or compared
        return compared, outputs

    def _replay(
        self, report: Verification, files: Subject, trials: list[Trial]
    ) -> list[list[Comparison]] | None:
        forks, replayer = self._survey.forks, self.replayer(files, self._judge)
        try:
            replayed = replayer.compare(trials)
        except (ChildError, replay.Diverged) as error:
            report.notes.append(f"Ties and rounding could not be ruled out as the cause: {error}")
            return None
        report.method = replay.method(forks)
        if lost := sum(not all(map(files.holds, (*f.operands, *f.results))) for f in forks):
            report.notes.append(
                f"At {lost} of {len(forks)} operators that choose, round or draw, the "
                f"{files.noun} lacks a tensor to replay. A flip there would show as a mismatch."
            )
        # A fork's results have no error of their own: they tip with their operands.
        measured = [[x for x in run if not x.role.startswith("result of")] for run in replayed]
        self.excuse_noise(files, trials, measured, replayer.run_again)
        return replayed

    def replayer(self, files: Subject, judge: Judge) -> replay.Replay:
        return replay.Replay(self._reference, files, judge, self._path, self._names)

    def excuse_noise(
        self,
        files: Subject,
        trials: list[Trial],
        compared: list[list[Comparison]],
        replayed: Callable[[int, values.Feed], Tensors] | None = None,
    ) -> None:
        """A mismatch proves nothing where the source differs as much from itself."""
        noisy = []
        for index, (trial, run) in enumerate(zip(trials, compared, strict=True)):
            if not (faulty := [item for item in run if item.problem]):
                continue
            moved = values.jitter(trial.feed)
            try:
                if replayed:
                    before, again = replayed(index, trial.feed), replayed(index, moved)
                else:
                    before = trial.expected
                    again = self._reference.run(dict(zip(self._names, moved, strict=True)))
            except ChildError:
                return
            for item in faulty:
                own = self._judge.tensor(item.name, item.role, again[item.name], before[item.name])
                if not (item.error and own.error and own.error > item.error / 10):
                    return
                noisy.append((item, own))
        if noisy:
            raise Undecided(verdict.too_sensitive(files.noun, *noisy[0]))


def _cannot_run(files: Subject, error: ChildError, inputs: str) -> Broken:
    if isinstance(error, ChildTimedOut):
        return Broken(f"Gave up on the {files.noun}: {error}.\n{inputs}\n{ALLOW_MORE_TIME}")
    cause = f"The {files.noun} fails where the source runs: {error}"
    return Broken(f"{cause}\n{inputs}")
