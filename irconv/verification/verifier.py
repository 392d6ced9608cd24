"""One build's verification. The reference runs while the build goes on."""

from __future__ import annotations

import contextlib
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import onnx_ir as ir

from irconv.core.source import Source
from irconv.core.target import Emitted, Target
from irconv.verification import built, data, reference, replay, roles, values, verdict, workers
from irconv.verification.built import Built
from irconv.verification.judge import Judge
from irconv.verification.original import Original
from irconv.verification.reference import Reference, Tensors
from irconv.verification.result import (
    ALLOW_MORE_TIME,
    Comparison,
    Settings,
    Undecided,
    Verification,
)
from irconv.verification.survey import survey
from irconv.verification.trials import Search, Trial, Trials
from irconv.verification.workers import ChildError, ChildTimedOut

RUN_SECONDS = 75
_PLAIN_PASS = "passed", "direct"


class Verifier:
    """Within `with`: `set_reference` before the passes, and `check` after the files are written."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._target, self._settings = target, settings
        self._seconds = settings.timeout or RUN_SECONDS
        self._trials: Future[Trials] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True)
            self._path = Path(stack.enter_context(scratch), "reference.onnx")
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            self._built_worker = workers.acquire(built.profile(self._target))
            stack.callback(workers.release, self._built_worker)
            worker = workers.acquire(reference.PROFILE)
            stack.callback(self._let_go, worker)
            if self._settings.device == "cuda":
                reference.require_cuda(worker, self._path.parent)
            self._reference = Reference(worker, self._settings.device, self._seconds)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    def _let_go(self, worker: workers.Worker) -> None:
        if self._trials and not self._trials.done():
            worker.close()  # which ends the search too
        else:
            workers.release(worker)

    def set_reference(self, model: ir.Model, source: Source | None = None) -> None:
        """Take the tidy model as it stands. Whether it can run is left for `check` to say."""
        self._source = source if source is not None and source.framework else None
        self._inputs = roles.describe(model)
        path = self._settings.data
        given = None if path is None else data.read(Path(path), self._inputs)
        self._survey = survey(model.graph)
        self._judge = Judge(self._survey, self._settings.tolerance)
        self._reference.flaw = reference.evaluator_flaw(model)
        self._reference.prefers_evaluator = reference.has_exotic_ports(model)
        reference.save(model, self._path, self._survey.names)

        def find_trials() -> Trials:
            self._reference.load(self._path, self._survey.names)
            search = Search(self._reference, self._inputs, self._survey)
            return search.with_data(*given) if given else search.without_data()

        self._trials = self._background.submit(find_trials)

    def check(self, folder: Path, emitted: Emitted) -> Verification:
        assert self._trials is not None, "set_reference comes first"
        report = Verification("failed", tolerance=self._settings.tolerance, method="direct")
        report.data = "generated" if self._settings.data is None else "given"
        files = Built(self._built_worker, self._target, folder, emitted, self._seconds)
        failure = None
        try:
            files.load(self._survey.probes)
        except ChildError as error:
            failure = error
        try:
            trials = self._found_trials()  # a source that cannot run excuses the files
            report.notes += trials.notes
            report.input_shapes = [self._shapes(trial) for trial in trials.runs]
            self._check_all(report, files, trials.runs, failure)
        except Undecided as error:
            report.status, report.message, report.at_fault = "inconclusive", str(error), None
        except _Broken as error:
            report.message, report.at_fault = str(error), "build"
        report.reference, report.provider = self._reference.name, self._reference.provider
        return report

    def _found_trials(self) -> Trials:
        assert self._trials is not None
        try:
            return self._trials.result()
        except Undecided as error:
            if self._source is None:
                raise
            raise Undecided(
                f"In the graph imported from {self._source.framework}: {error}"
            ) from error

    def _check_all(
        self, report: Verification, files: Built, trials: list[Trial], failure: ChildError | None
    ) -> None:
        """The import, then the build, then the two together."""
        original = None
        if self._source is not None:
            original = Original(self._source, [item.name for item in self._inputs], self._judge)
            report.framework = self._source.framework if original.run(trials) else None
        try:
            if original and report.framework:
                compared = original.compare([trial.expected for trial in trials])
                if not verdict.against_framework(report, verdict.GRAPH, compared):
                    return original.excuse_noise(trials, compared)
            if failure:
                raise self._cannot_load(failure)
            compared, outputs = self._compare(report, files, trials)
            verdict.conclude(report, self._survey, trials, compared)
            if report.status == "failed" and not self._survey.forks:
                self._excuse_noise(trials, compared)
            # After a replay the files are known to have parted from the source, and rightly.
            if original and report.framework and (report.status, report.method) == _PLAIN_PASS:
                verdict.against_framework(report, verdict.FILES, original.compare(outputs))
        finally:
            report.notes += original.notes if original else []

    def _cannot_load(self, error: ChildError) -> Exception:
        cause = f"The written files cannot be loaded: {error}"
        if self._reference.name != "onnxruntime" and reference.is_beyond_onnxruntime(error):
            return Undecided(
                f"{cause}\nThis onnxruntime cannot load the source either. "
                "To build for another runtime, use --no-verify."
            )
        return _Broken(f"{cause}\n{verdict.FIND_THE_PASS}")

    def _shapes(self, trial: Trial) -> dict[str, list[int]]:
        pairs = zip(self._inputs, trial.feed, strict=True)
        return {item.label: list(array.shape) for item, array in pairs}

    def _compare(
        self, report: Verification, files: Built, trials: list[Trial]
    ) -> tuple[list[list[Comparison]], list[Tensors]]:
        """Each trial's comparisons with the reference, and the files' outputs."""
        names = [output.name for output in self._survey.outputs]
        compared, outputs = [], []
        for trial in trials:
            try:
                results = files.run(trial.feed)
            except ChildError as error:
                raise _cannot_run(error, verdict.described(self._shapes(trial))) from error
            compared.append(self._judge.results(results, trial.expected))
            outputs.append(dict(zip(names, results.outputs, strict=False)))
        if self._survey.forks and any(item.problem for run in compared for item in run):
            compared = self._replay(report, files, trials) or compared
        return compared, outputs

    def _replay(
        self, report: Verification, files: Built, trials: list[Trial]
    ) -> list[list[Comparison]] | None:
        judge, forks = self._judge, self._survey.forks
        names = [item.name for item in self._inputs]
        try:
            replayed = replay.Replay(self._reference, files, judge, self._path, names).compare(
                trials
            )
        except (ChildError, replay.Diverged) as error:
            report.notes.append(f"Ties and rounding could not be ruled out as the cause: {error}")
            return None
        report.method = replay.method(forks)
        if lost := sum(not all(map(files.holds, (*f.operands, *f.results))) for f in forks):
            report.notes.append(
                f"At {lost} of {len(forks)} operators that choose, round or draw, the built model "
                "lacks a tensor to replay. A flip there would show as a mismatch."
            )
        return replayed

    def _excuse_noise(self, trials: list[Trial], compared: list[list[Comparison]]) -> None:
        """A mismatch proves nothing where the source differs as much from itself."""
        judge, names = self._judge, [item.name for item in self._inputs]
        noisy = []
        for trial, run in zip(trials, compared, strict=True):
            try:
                again = self._reference.run(
                    dict(zip(names, values.jitter(trial.feed), strict=True))
                )
            except ChildError:
                return
            for item in (item for item in run if item.problem):
                own = judge.tensor(
                    item.name, item.role, again[item.name], trial.expected[item.name]
                )
                if not (item.error and own.error and own.error > item.error / 10):
                    return
                noisy.append((item, own))
        raise Undecided(verdict.too_sensitive(*noisy[0]))


class _Broken(Exception):
    """The written files do not load or do not run."""


def _cannot_run(error: ChildError, inputs: str) -> _Broken:
    if isinstance(error, ChildTimedOut):
        return _Broken(f"Gave up on the built model: {error}.\n{inputs}\n{ALLOW_MORE_TIME}")
    cause = f"The built model fails where the source runs: {error}"
    return _Broken(f"{cause}\n{inputs}\n{verdict.FIND_THE_PASS}")
