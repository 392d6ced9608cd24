"""One build's verification. The reference runs while the build goes on."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from irconv import plugins
from irconv.core.interfaces.source import Source
from irconv.core.interfaces.target import Emitted, Target
from irconv.verification import built, checks, cuda, pool, reference, tracing, workers
from irconv.verification.baseline import Baseline
from irconv.verification.built import Built
from irconv.verification.checks import matching
from irconv.verification.comparator import Judge
from irconv.verification.exam import Exam, Failed, FailedInTraining
from irconv.verification.inputs.trials import Trial
from irconv.verification.inputs.values import Feed
from irconv.verification.other_model import Other, Second
from irconv.verification.reference import RUN_SECONDS, Reference, Tensors
from irconv.verification.result import Comparison, Settings, Undecided, Verification
from irconv.verification.runner import Runner
from irconv.verification.survey import survey
from irconv.verification.workers import ChildError, ChildTimedOut


class Verifier:
    """Within `with`: `set_reference` before the passes, and `check` after the files are written."""

    def __init__(self, target: Target | None, settings: Settings, is_edited: bool = False) -> None:
        """The target is None where a second model is checked. `is_edited`: the files may be."""
        self._runs_user_code = is_edited or bool(plugins.current().files)
        self._target, self._settings = target, settings
        self._seconds = settings.timeout or RUN_SECONDS
        self._search: Future[None] | None = None
        self._failure: Failed | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True)
            self._path = Path(stack.enter_context(scratch), "reference.onnx")
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            self._built_worker = pool.acquire(built.profile(self._target))
            stack.callback(pool.release, self._built_worker, self._runs_user_code)
            worker = pool.acquire(reference.PROFILE)
            stack.callback(self._let_go, worker)
            if self._settings.device == "cuda":
                reference.require_cuda(worker, self._path.parent)
            self._runtime = Reference(worker, self._settings.device, self._seconds)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    def _let_go(self, worker: workers.Worker) -> None:
        if self._search and not self._search.done():
            worker.close()  # which ends the search too
        else:
            pool.release(worker)

    def set_reference(
        self, model: ir.Model, source: Source | None = None, has_edit: bool = False
    ) -> None:
        """Take the tidy model as it stands. Whether it can run is left for `check` to say."""
        data = None if self._settings.data is None else Path(self._settings.data)
        self._baseline = Baseline(model, source, self._runtime, self._path, data, has_edit)
        self._judge = Judge(self._baseline.survey, self._settings.tolerance)
        self._search = self._background.submit(self._baseline.search)

    def check(self, folder: Path, emitted: Emitted) -> Verification:
        return self.judge(self.files(folder, emitted))

    def files(self, folder: Path, emitted: Emitted, target: Target | None = None) -> Built:
        """They take the place of any others in the child."""
        target = target or self._target
        assert target is not None
        return Built(self._built_worker, target, folder, emitted, self._seconds)

    def second(self, other: Other) -> Second:
        self._judge = replace(self._judge, against_half=bool(survey(other.model.graph).half))
        runtime = Reference(self._built_worker, "cpu", self._seconds)
        return Second(other, runtime, self._baseline, self._judge)

    def judge(self, runner: Runner) -> Verification:
        report = Verification("failed", tolerance=self._settings.tolerance, method="direct")
        report.data = "generated" if self._settings.data is None else "given"
        try:
            if isinstance(runner, Built):
                runner.preload(self._judge.survey.probes)  # while the search goes on
            exam = Exam(self._baseline, runner, self._judge, report, self._trials(runner))
            failure = checks.run(exam)
            self._failure = self._failure or failure
        except Undecided as error:
            report.status, report.message = "inconclusive", str(error)
        report.reference, report.provider = self._runtime.name, self._runtime.provider
        if self._settings.device != "cpu":
            report.notes += cuda.notes(self._runtime.cuda_failure)
        return report

    def _trials(self, runner: Runner | None = None) -> list[Trial]:
        assert self._search is not None, "set_reference comes first"
        self._search.result()
        if runner is not None and (other := runner.graph()) is not None:
            self._baseline.aim_at(other)
        return self._baseline.trials()

    @property
    def gave_up(self) -> bool:
        """Whether the check failed on a run that did not end."""
        return self._failure is not None and isinstance(self._failure.__cause__, ChildTimedOut)

    @property
    def _faulty(self) -> Trial:
        """The trial that failed first, or else the first of all."""
        return (self._failure and self._failure.trial) or self._trials()[0]

    def agrees(self, runner: Runner) -> bool | None:
        """After a verdict: whether this too matches the imported graph. None if it cannot tell."""
        trials = list(dict.fromkeys([self._faulty, *(x for x in self._trials() if not x.is_hard)]))
        try:
            exam = Exam(self._baseline, runner, self._judge, Verification("failed"), trials)
            matching.runner_matches_graph(exam)
        except Failed as failure:
            cause = failure.__cause__
            is_unloadable = isinstance(cause, ChildError) and reference.is_beyond_onnxruntime(cause)
            return None if is_unloadable and failure.trial is None else False
        except Undecided:
            return None
        return True

    def graph(self) -> ir.Model:
        """The reference anew, with weights that last as long as this verifier."""
        return self._baseline.graph()

    def feeds(self) -> list[Tensors]:
        """The ordinary ones."""
        return [self._baseline.named(x.feed) for x in self._trials() if not x.is_hard]

    def tensors(self, feed: Feed, names: Iterable[str]) -> Tensors:
        """The reference's outputs and these inner tensors."""
        return self._baseline.tensors(feed, names)

    def problem(self, name: str, got: np.ndarray, want: np.ndarray) -> str | None:
        return self._judge.inner(name, "", got, want).problem

    def trace(self, report: Verification, runner: Runner) -> list[Comparison]:
        """Every tensor that both have, in order, on the first inputs that failed, if any did.

        It sets the report's `divergence`.
        """
        if not report.tensors or report.at_fault in ("import", "both"):
            return []
        if isinstance(self._failure, FailedInTraining):
            return []
        return tracing.trace(self._baseline, runner, self._judge, report, self._faulty)
