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
from irconv.core.runtime import CUDA
from irconv.core.source import Source
from irconv.core.target import Emitted, Target
from irconv.verification import (
    built,
    cuda,
    data,
    pool,
    predicting,
    reference,
    replay,
    roles,
    verdict,
    workers,
)
from irconv.verification.built import Built, Subject
from irconv.verification.comparer import Broken, Comparer
from irconv.verification.flow import Flow
from irconv.verification.judge import Judge
from irconv.verification.original import Original
from irconv.verification.reference import Reference, Tensors
from irconv.verification.result import Blame, Comparison, Settings, Undecided, Verification
from irconv.verification.second import Other, Second
from irconv.verification.survey import survey
from irconv.verification.trials import Search, Trial, Trials
from irconv.verification.values import Feed
from irconv.verification.workers import ChildError, ChildTimedOut

RUN_SECONDS = 75
GPU = "cuda"  # as PyTorch calls it
_PLAIN_PASS = "passed", "direct"
_ON_THE_CPU = "It matches on the CPU, which --device cpu settles for."


class Verifier:
    """Within `with`: `set_reference` before the passes, and `check` after the files are written."""

    def __init__(self, target: Target | None, settings: Settings, is_edited: bool = False) -> None:
        """The target is None where a second model is checked. `is_edited`: the files may be."""
        self._runs_user_code = is_edited or bool(plugins.current().files)
        self._target, self._settings = target, settings
        self._seconds = settings.timeout or RUN_SECONDS
        self._trials: Future[Trials] | None = None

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
            self._reference = Reference(worker, self._settings.device, self._seconds)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    def _let_go(self, worker: workers.Worker) -> None:
        if self._trials and not self._trials.done():
            worker.close()  # which ends the search too
        else:
            pool.release(worker)

    def set_reference(self, model: ir.Model, source: Source | None = None) -> None:
        """Take the tidy model as it stands. Whether it can run is left for `check` to say."""
        self._source = source if source is not None and source.framework else None
        self._inputs = roles.describe(model)
        path = self._settings.data
        given = None if path is None else data.read(Path(path), self._inputs)
        self._survey = survey(model.graph)
        self._judge = Judge(self._survey, self._settings.tolerance)
        self._reference.prepare(model)
        reference.save(model, self._path, self._survey.names)

        def find_trials() -> Trials:
            self._reference.load(self._path, self._survey.names)
            search = Search(self._reference, self._inputs, self._survey)
            return search.with_data(*given) if given else search.without_data()

        self._trials = self._background.submit(find_trials)

    def check(self, folder: Path, emitted: Emitted) -> Verification:
        return self.judge(self.files(folder, emitted))

    def files(self, folder: Path, emitted: Emitted, target: Target | None = None) -> Built:
        """They take the place of any others in the child."""
        target = target or self._target
        assert target is not None
        return Built(self._built_worker, target, folder, emitted, self._seconds)

    def second(self, other: Other) -> Second:
        def sample() -> tuple[Flow, Feed, Tensors]:
            flow = Flow(self.graph())
            feed = self._found_trials().runs[0].feed
            return flow, feed, self.tensors(feed, flow.steps)

        self._judge = replace(self._judge, against_half=bool(survey(other.model.graph).half))
        runner = Reference(self._built_worker, "cpu", self._seconds)
        return Second(other, runner, self._path.with_name("other.onnx"), self._judge, sample)

    def judge(self, files: Subject) -> Verification:
        assert self._trials is not None, "set_reference comes first"
        report = Verification("failed", tolerance=self._settings.tolerance, method="direct")
        report.data = "generated" if self._settings.data is None else "given"
        self.gave_up, self._faulty, failure = False, 0, None
        try:
            try:
                files.load(self._survey.probes)
            except ChildError as error:
                failure = error
            trials = self._found_trials()  # a source that cannot run excuses the files
            report.notes += trials.notes
            report.input_shapes = [self._comparer.shapes(trial) for trial in trials.runs]
            self._check_all(report, files, trials.runs, failure)
            if report.status == "passed" and isinstance(files, Built) and files.predicts:
                predicting.check(report, files, trials.runs, self._judge, self._comparer)
            if report.status == "passed" and self._reference.provider == CUDA:
                self._check_on_gpu(report, files, trials.runs)
        except Undecided as error:
            report.status, report.message, report.at_fault = "inconclusive", str(error), None
        except Broken as error:
            report.message, report.at_fault = str(error), "build"
            self.gave_up = isinstance(error.__cause__, ChildTimedOut)
        report.reference, report.provider = self._reference.name, self._reference.provider
        if self._settings.device != "cpu":
            report.notes += cuda.notes(self._reference.cuda_failure)
        return report

    def agrees(self, files: Subject) -> bool | None:
        """After a verdict: whether these too match the imported graph. None if it cannot tell."""
        try:
            files.load(self._survey.probes)
            trials = self._found_trials().runs
            compared, _ = self._comparer.compare(Verification("failed"), files, trials)
        except ChildError as error:
            return None if reference.is_beyond_onnxruntime(error) else False
        except Broken:
            return False
        except Undecided:
            return None
        return not any(item.problem for run in compared for item in run)

    def graph(self) -> ir.Model:
        """The reference anew, with weights that last as long as this verifier."""
        model = ir.load(self._path)
        while len(model.graph.outputs) > len(self._survey.outputs):
            model.graph.outputs.pop()
        return model

    def feeds(self) -> list[Tensors]:
        names = [item.name for item in self._inputs]
        return [dict(zip(names, run.feed, strict=True)) for run in self._found_trials().runs]

    def tensors(self, feed: Feed, names: Iterable[str]) -> Tensors:
        """The reference's outputs and these inner tensors."""
        self._reference.load(self._path, [*self._survey.names, *names], inner=True)
        try:
            return self._reference.run({x.name: y for x, y in zip(self._inputs, feed, strict=True)})
        except ChildError as error:
            raise Undecided(f"The source cannot give its inner tensors: {error}") from error
        finally:
            self._reference.load(self._path, self._survey.names)

    def problem(self, name: str, got: np.ndarray, want: np.ndarray) -> str | None:
        return self._judge.inner(name, "", got, want).problem

    def trace(self, report: Verification, files: Subject) -> list[Comparison]:
        """Every tensor that both have, in order, on the first inputs that failed, if any did.

        It sets the report's `divergence`.
        """
        if not report.tensors or report.at_fault in ("import", "both"):
            return []
        flow, trial = Flow(self.graph()), self._found_trials().runs[self._faulty]
        judge = self._judge.of_all(filter(files.holds, flow.steps))
        try:
            if report.method == "direct":
                files.load(judge.survey.probes)
                want = self.tensors(trial.feed, judge.survey.probes)
                items = judge.results(files.run(trial.feed), want)
            else:
                (items,) = self._comparer.replayer(files, judge).compare([trial])
        except (ChildError, Undecided, replay.Diverged) as error:
            report.notes.append(f"The inner tensors could not be compared: {error}")
            items = []
        faulty = [item for item in report.tensors if item.problem]
        compared = {item.name: item for item in [*report.tensors, *reversed(items)]}
        for item in faulty:
            if not compared[item.name].problem:  # it fails on other inputs
                compared[item.name] = item
        report.divergence = flow.divergence(compared, {x.name for x in faulty}, judge.noise)
        mistaken = flow.healed(compared, judge.noise) if files.is_guessed else ()
        return [compared[x] for x in flow.readers if x in compared and x not in mistaken]

    @property
    def _comparer(self) -> Comparer:
        return Comparer(self._reference, self._path, self._inputs, self._judge)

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
        self, report: Verification, files: Subject, trials: list[Trial], failure: ChildError | None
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
                raise self._cannot_load(files, failure) from failure
            compared, outputs = self._comparer.compare(report, files, trials)
            verdict.conclude(report, self._survey, trials, compared, files)
            faulty = (i for i, run in enumerate(compared) if any(item.problem for item in run))
            self._faulty = next(faulty, 0)
            if report.status == "failed" and not self._survey.forks:
                self._comparer.excuse_noise(files, trials, compared)
            # After a replay the files are known to have parted from the source, and rightly.
            if original and report.framework and (report.status, report.method) == _PLAIN_PASS:
                verdict.against_framework(report, files.label, original.compare(outputs))
        finally:
            report.notes += original.notes if original else []

    def _check_on_gpu(self, report: Verification, files: Subject, trials: list[Trial]) -> None:
        """Files that have passed on the CPU, once more, if their target can."""
        if not (isinstance(files, Built) and self._target and self._target.runs_on_gpu):
            return
        worker = pool.acquire(built.profile(self._target, sees_gpu=True))
        moved = files.on(GPU, worker)
        again = Verification("failed", data=report.data, input_shapes=report.input_shapes)
        try:
            moved.load(self._survey.probes)
            compared, _ = self._comparer.compare(again, moved, trials)
        except (ChildError, Broken) as error:
            if isinstance(error, Broken) and self._settings.device == "cuda":
                report.status, report.blame = "failed", Blame("unknown")
                raise
            cause = str(error).partition("\n")[0]
            report.notes.append(f"The {files.label} were checked on the CPU alone: {cause}")
        else:
            verdict.conclude(again, self._survey, trials, compared, moved)
            verdict.add_rerun(report, again, _ON_THE_CPU)
        finally:
            pool.release(worker)

    def _cannot_load(self, files: Subject, error: ChildError) -> Exception:
        cause = f"The {files.label} cannot be loaded: {error}"
        if self._reference.name != "onnxruntime" and reference.is_beyond_onnxruntime(error):
            return Undecided(
                f"{cause}\nThis onnxruntime cannot load the source either. "
                "To build for another runtime, use --no-verify."
            )
        return Broken(cause)
