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
from irconv.verification import built, checks, cuda, graph_runtime, pool, tracing, workers
from irconv.verification.analysis import analyse
from irconv.verification.built import BuiltFiles
from irconv.verification.checks import matching
from irconv.verification.comparator import Comparator
from irconv.verification.context import CheckFailed, Context, TrainingFailed
from irconv.verification.graph_runtime import RUN_SECONDS, GraphRuntime, Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.inputs.values import Feed
from irconv.verification.other_model import Other, OtherModel
from irconv.verification.reference import Reference
from irconv.verification.result import Comparison, Inconclusive, Settings, Verification
from irconv.verification.runner import Runner
from irconv.verification.workers import ChildError, ChildTimedOut


class Verifier:
    """Within `with`: `set_reference` before the passes, and `check` after the files are written."""

    def __init__(self, target: Target | None, settings: Settings, is_edited: bool = False) -> None:
        """The target is None where a second model is checked. `is_edited`: the files may be."""
        self._runs_user_code = is_edited or bool(plugins.current().files)
        self._target, self._settings = target, settings
        self._seconds = settings.timeout or RUN_SECONDS
        self._search: Future[None] | None = None
        self._failure: CheckFailed | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True)
            self._path = Path(stack.enter_context(scratch), "reference.onnx")
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            self._built_worker = pool.acquire(built.profile(self._target))
            stack.callback(pool.release, self._built_worker, self._runs_user_code)
            worker = pool.acquire(graph_runtime.PROFILE)
            stack.callback(self._let_go, worker)
            if self._settings.device == "cuda":
                graph_runtime.require_cuda(worker, self._path.parent)
            self._runtime = GraphRuntime(worker, self._settings.device, self._seconds)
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
        self._reference = Reference(model, source, self._runtime, self._path, data, has_edit)
        self._comparator = Comparator(self._reference.analysis, self._settings.tolerance)
        self._search = self._background.submit(self._reference.search)

    def check_files(self, folder: Path, emitted: Emitted) -> Verification:
        return self.check(self.files(folder, emitted))

    def files(self, folder: Path, emitted: Emitted, target: Target | None = None) -> BuiltFiles:
        """They take the place of any others in the child."""
        target = target or self._target
        assert target is not None
        return BuiltFiles(self._built_worker, target, folder, emitted, self._seconds)

    def other_model(self, other: Other) -> OtherModel:
        self._comparator = replace(
            self._comparator, against_half=bool(analyse(other.model.graph).half)
        )
        runtime = GraphRuntime(self._built_worker, "cpu", self._seconds)
        return OtherModel(other, runtime, self._reference, self._comparator)

    def check(self, runner: Runner) -> Verification:
        report = Verification("failed", tolerance=self._settings.tolerance, method="direct")
        report.data = "generated" if self._settings.data is None else "given"
        try:
            if isinstance(runner, BuiltFiles):
                runner.preload(self._comparator.analysis.probes)  # while the search goes on
            context = Context(
                self._reference, runner, self._comparator, report, self._trials(runner)
            )
            failure = checks.run(context)
            self._failure = self._failure or failure
        except Inconclusive as error:
            report.status, report.message = "inconclusive", str(error)
        report.reference, report.provider = self._runtime.name, self._runtime.provider
        if self._settings.device != "cpu":
            report.notes += cuda.notes(self._runtime.cuda_failure)
        return report

    def _trials(self, runner: Runner | None = None) -> list[Trial]:
        assert self._search is not None, "set_reference comes first"
        self._search.result()
        if runner is not None and (other := runner.graph()) is not None:
            self._reference.add_trials_for(other)
        return self._reference.trials()

    @property
    def gave_up(self) -> bool:
        """Whether the check failed on a run that did not end."""
        return self._failure is not None and isinstance(self._failure.__cause__, ChildTimedOut)

    @property
    def _failed_trial(self) -> Trial:
        """The trial that failed first, or else the first of all."""
        return (self._failure and self._failure.trial) or self._trials()[0]

    def agrees(self, runner: Runner) -> bool | None:
        """After a verdict: whether this too matches the imported graph. None if it cannot tell."""
        trials = list(
            dict.fromkeys([self._failed_trial, *(x for x in self._trials() if not x.is_hard)])
        )
        try:
            context = Context(
                self._reference, runner, self._comparator, Verification("failed"), trials
            )
            matching.runner_matches_graph(context)
        except CheckFailed as failure:
            cause = failure.__cause__
            is_unloadable = isinstance(cause, ChildError) and graph_runtime.is_beyond_onnxruntime(
                cause
            )
            return None if is_unloadable and failure.trial is None else False
        except Inconclusive:
            return None
        return True

    def graph(self) -> ir.Model:
        """The reference anew, with weights that last as long as this verifier."""
        return self._reference.graph()

    def feeds(self) -> list[Tensors]:
        """The ordinary ones."""
        return [self._reference.named(x.feed) for x in self._trials() if not x.is_hard]

    def tensors(self, feed: Feed, names: Iterable[str]) -> Tensors:
        """The reference's outputs and these inner tensors."""
        return self._reference.tensors(feed, names)

    def problem(self, name: str, got: np.ndarray, want: np.ndarray) -> str | None:
        return self._comparator.inner(name, "", got, want).problem

    def trace(self, report: Verification, runner: Runner) -> list[Comparison]:
        """Every tensor that both have, in order, on the first inputs that failed, if any did.

        It sets the report's `divergence`.
        """
        if not report.tensors or report.at_fault in ("import", "both"):
            return []
        if isinstance(self._failure, TrainingFailed):
            return []
        return tracing.trace(self._reference, runner, self._comparator, report, self._failed_trial)
