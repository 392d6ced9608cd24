"""Owns the child processes and the reference of one verification, and runs the checks."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from irconv import plugins
from irconv.core import dtypes, precision
from irconv.core.interfaces.source import Source
from irconv.core.interfaces.target import Emitted, Target
from irconv.core.work_limits import check_input_size
from irconv.verification import built, checks, cuda, graph_runtime, pool
from irconv.verification.analysis import analyse
from irconv.verification.built import BuiltFiles
from irconv.verification.checks import matching, narrowing
from irconv.verification.comparator import Comparator, plain
from irconv.verification.context import CheckFailed, Context, TrainingFailed
from irconv.verification.dataflow import Dataflow
from irconv.verification.graph_runtime import RUN_SECONDS, GraphRuntime, is_beyond_onnxruntime
from irconv.verification.inputs.trials import Trial
from irconv.verification.other_model import Other, OtherModel
from irconv.verification.reference import FEW_NODES, Reference, check_size
from irconv.verification.replay import Diverged, Replay
from irconv.verification.result import Comparison, Inconclusive, Settings, Verification
from irconv.verification.rounding import FEWEST_RUNS, Rounding
from irconv.verification.runner import Runner
from irconv.verification.workers import ChildError, ChildTimedOut, Worker


class Verifier:
    """A context manager. Call `set_reference` before the passes, and `check` on their result.

    `target` is None where no built files are checked. `is_edited` says that the user may have
    changed the files, so that the child that ran them must not be reused.
    """

    def __init__(self, target: Target | None, settings: Settings, is_edited: bool = False) -> None:
        self._runs_user_code = is_edited or bool(plugins.current().files)
        self._target, self.settings = target, settings
        self._seconds = settings.timeout or RUN_SECONDS
        self._search: Future[None] | None = None
        self.failure: CheckFailed | None = None  # the first
        self._has_replayed = False  # whether the check that it ended needed a replay

    def __enter__(self) -> Self:
        self._cleanup = contextlib.ExitStack()
        with self._cleanup as stack:
            folder = tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True)
            scratch = Path(stack.enter_context(folder))
            self._background = stack.enter_context(ThreadPoolExecutor(1))
            if self._target is not None:
                _ = self._built_worker  # start it now, to import its framework during the build
            stack.callback(self._release, worker := pool.acquire(graph_runtime.PROFILE))
            self.runtime = GraphRuntime(worker, scratch, self.settings.device, self._seconds)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    @functools.cached_property
    def _built_worker(self) -> Worker:
        worker = pool.acquire(built.profile(self._target))
        self._cleanup.callback(pool.release, worker, self._runs_user_code)
        return worker

    def _release(self, worker: Worker) -> None:
        if self._search and not self._search.done():
            worker.close()  # which ends the search too
        else:
            pool.release(worker)

    def set_reference(
        self,
        model: ir.Model,
        source: Source | None = None,
        changed_by: str | None = None,
        lift: Callable[[], ir.Model] | None = None,
    ) -> None:
        """Save the tidy model, and start the search for inputs in the background.

        A model that is too large to run is refused, unless the user gives `--data`. That takes
        inner shapes. A caller that lifts the model anyway passes that step as `lift`.
        """
        data = self.settings.data
        if data is None:
            (check_input_size if lift else check_size)(model)
        self.reference = Reference(model, source, self.runtime, data, changed_by)
        self.comparator = Comparator(self.reference.analysis, self.settings.tolerance)
        if (element := precision.narrowed_to(model, self.settings.precision)) is not None:
            least = dtypes.MIN_SNR if self.settings.min_snr is None else self.settings.min_snr
            self.comparator = replace(self.comparator, narrowed_to=element, min_snr=least)
        if len(model.graph) > FEW_NODES:  # lifting it takes too long to wait for
            self._search = self._background.submit(self.reference.search)
        lifted = lift() if lift else None
        if lifted is not None and data is None:
            check_input_size(lifted)
        self._search = self._search or self._background.submit(self.reference.search)

    def trials(self, runner: Runner | None = None) -> list[Trial]:
        """Wait for the search. A runner with a graph of its own adds trials for that graph."""
        assert self._search is not None, "set_reference comes first"
        self._search.result()
        if runner is not None and (other := runner.graph()) is not None:
            self.reference.add_trials_for(other)
        return self.reference.trials()

    def files(self, folder: Path, emitted: Emitted, target: Target | None = None) -> BuiltFiles:
        """A runner for built files. Loading it replaces any other model in the child."""
        target = target or self._target
        assert target is not None
        files = BuiltFiles(self._built_worker, target, folder, emitted, self._seconds)
        files.is_narrowed = self.comparator.narrowed_to is not None
        return files

    def other_model(self, other: Other) -> OtherModel:
        """A runner for a second model."""
        is_half = bool(analyse(other.model.graph).half)
        self.comparator = replace(self.comparator, against_half=is_half)
        runtime = GraphRuntime(self._built_worker, self.runtime.scratch, "cpu", self._seconds)
        return OtherModel(other, runtime, self.reference, self.comparator)

    def check_files(self, folder: Path, emitted: Emitted) -> Verification:
        """Run all checks on a built folder."""
        return self.check(self.files(folder, emitted))

    def check(self, runner: Runner) -> Verification:
        """Run all checks. A failure is reported in the result, and not raised."""
        report = Verification("failed", tolerance=self.settings.tolerance, method="direct")
        report.data = "generated" if self.settings.data is None else "given"
        try:
            if isinstance(runner, BuiltFiles):
                runner.preload(self.comparator.analysis.probes)  # while the search goes on
            context = Context(self.reference, runner, self.comparator, report, self.trials(runner))
            failure = checks.run(context)
            if self.failure is None:
                self.failure, self._has_replayed = failure, bool(context.replayed)
        except Inconclusive as error:
            report.status, report.message = "inconclusive", str(error)
        narrowing.conclude(report, self.comparator, self.runtime.name)
        report.reference, report.provider = self.runtime.name, self.runtime.provider
        if self.settings.device != "cpu":
            report.notes += cuda.notes(self.runtime.cuda_failure)
        return report

    @property
    def gave_up(self) -> bool:
        """Whether the check failed on a run that did not end."""
        return self.failure is not None and isinstance(self.failure.__cause__, ChildTimedOut)

    def _failed_trial(self) -> Trial:
        return (self.failure and self.failure.trial) or self.trials()[0]

    def agrees(self, runner: Runner) -> bool | None:
        """After `check`: whether another runner matches the imported graph, or None if unknown."""
        ordinary = (trial for trial in self.trials() if not trial.is_hard)
        trials = list(dict.fromkeys([self._failed_trial(), *ordinary]))
        context = Context(self.reference, runner, self.comparator, Verification("failed"), trials)
        try:
            matching.runner_matches_graph(context)
        except CheckFailed as failure:
            cause = failure.__cause__
            is_unloadable = isinstance(cause, ChildError) and is_beyond_onnxruntime(cause)
            return None if is_unloadable and failure.trial is None else False
        except Inconclusive:
            return None
        return True

    def trace(self, report: Verification, runner: Runner) -> list[Comparison]:
        """Compare every tensor that both sides have, and set the report's `divergence`.

        This uses the trial that failed, or else the first. The result is in the graph's order.
        """
        is_elsewhere = report.at_fault in ("import", "both")
        if not report.tensors or is_elsewhere or isinstance(self.failure, TrainingFailed):
            return []
        flow, trial = Dataflow(self.reference.graph()), self._failed_trial()
        comparator = self.comparator.for_tracing(filter(runner.has_tensor, flow.steps))
        try:
            if not self._has_replayed:
                runner.load(comparator.analysis.probes)
                want = self.reference.tensors(trial.feed, comparator.analysis.probes)
                items = comparator.on(trial).results(runner.run(trial.feed), want)
                if comparator.tolerance is None:
                    rounding = Rounding(self.reference)
                    items = rounding.with_half_noise(trial, items, most_runs=FEWEST_RUNS)
            else:
                items = Replay(self.reference, runner, comparator).compare(trial)
        except (ChildError, Inconclusive, Diverged) as error:
            report.notes.append(f"The inner tensors could not be compared: {error}")
            items = []
        compared = {item.name: plain(item) for item in [*report.tensors, *reversed(items)]}
        for item in (faulty := [item for item in report.tensors if item.problem]):
            if not compared[item.name].problem:  # it fails on other inputs
                compared[item.name] = item
        report.divergence = flow.divergence(compared, {x.name for x in faulty}, comparator.noise)
        mistaken = flow.harmless(compared, comparator.noise) if runner.pairs_are_guessed else ()
        return [compared[x] for x in flow.readers if x in compared and x not in mistaken]
