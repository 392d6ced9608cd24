"""The runner against the imported graph, in its outputs and the tensors that they hide."""

from __future__ import annotations

import functools

from irconv.verification import reference, replay
from irconv.verification.exam import GRAPH, Broken, Exam, Failed, Sieve, Tally, listed, named
from irconv.verification.inputs.trials import Trial
from irconv.verification.replay import Replay
from irconv.verification.result import Comparison, Undecided
from irconv.verification.workers import ChildError


def load(exam: Exam) -> None:
    try:
        exam.runner.load(exam.judge.survey.probes)
    except ChildError as error:
        cause = f"The {exam.runner.label} cannot be loaded: {error}"
        if exam.baseline.runtime.name != "onnxruntime" and reference.is_beyond_onnxruntime(error):
            raise Undecided(
                f"{cause}\nThis onnxruntime cannot load the source either. "
                "To build for another runtime, use --no-verify."
            ) from error
        raise Broken(cause, "build") from error


def runner_matches_graph(exam: Exam) -> None:
    load(exam)
    runner, report, survey = exam.runner, exam.report, exam.judge.survey
    tally, replayer = Tally(exam, runner.label, GRAPH), None
    for trial in exam.trials:
        if (results := exam.run(trial)) is None:
            continue
        exam.outputs[trial] = dict(zip(exam.baseline.outputs, results.outputs, strict=False))
        items = exam.judge.on(trial).results(results, trial.expected)
        unexplained: Sieve = functools.partial(exam.rounding.unexplained, trial)
        if _may_have_forked(exam) and any(item.problem for item in items):
            replayer = replayer or Replay(exam.baseline, runner, exam.judge)
            if (replayed := _replayed(exam, replayer, trial)) is not None:
                items, unexplained = replayed, replayer.unexplained
        if fault := tally.add(trial, items, unexplained):
            report.tensors = tally.close()
            problem = f"in {named(fault)}, {fault.problem}"
            cleared = f" The import matches {report.framework}." * bool(report.framework)
            message = (
                f"The {runner.noun} differs from the source in {named(fault)}: {fault.problem}.\n"
                f"{exam.described(trial.feed, trial.aim)}{cleared}"
            )
            raise Failed(message, "build", trial, problem)
    report.tensors = tally.close()
    exam.compared |= {item.name for item in report.tensors}
    tally.require_evidence()
    if lost := [name for name in survey.probes if name not in exam.compared]:
        exam.note(f"Not compared, as the {runner.noun} lacks them: {listed(lost)}.")


def _may_have_forked(exam: Exam) -> bool:
    return any(
        "random" in fork.sort or any(map(exam.runner.holds, (*fork.operands, *fork.results)))
        for fork in exam.judge.survey.forks
    )


def _replayed(exam: Exam, replayer: Replay, trial: Trial) -> list[Comparison] | None:
    runner, forks = exam.runner, exam.judge.survey.forks
    try:
        items = replayer.compare(trial)
    except (ChildError, replay.Diverged):  # the first mismatch stands
        return None
    exam.report.method = replay.method(forks)
    exam.replayed.add(trial)
    if lost := sum(not all(map(runner.holds, (*f.operands, *f.results))) for f in forks):
        exam.note(
            f"At {lost} of {len(forks)} operators that choose, round or draw, the "
            f"{runner.noun} lacks a tensor to replay."
        )
    return items
