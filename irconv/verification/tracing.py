"""Compares every tensor that a runner holds, to find where a mismatch starts."""

from __future__ import annotations

from irconv.verification.baseline import Baseline
from irconv.verification.comparator import Judge, plain
from irconv.verification.flow import Flow
from irconv.verification.inputs.trials import Trial
from irconv.verification.replay import Diverged, Replay
from irconv.verification.result import Comparison, Undecided, Verification
from irconv.verification.runner import Runner
from irconv.verification.workers import ChildError


def trace(
    baseline: Baseline, runner: Runner, judge: Judge, report: Verification, trial: Trial
) -> list[Comparison]:
    """In the graph's order. It sets the report's `divergence`."""
    flow = Flow(baseline.graph())
    judge = judge.of_all(filter(runner.holds, flow.steps))
    try:
        if report.method == "direct":
            runner.load(judge.survey.probes)
            want = baseline.tensors(trial.feed, judge.survey.probes)
            items = judge.on(trial).results(runner.run(trial.feed), want)
        else:
            items = Replay(baseline, runner, judge).compare(trial)
    except (ChildError, Undecided, Diverged) as error:
        report.notes.append(f"The inner tensors could not be compared: {error}")
        items = []
    faulty = [item for item in report.tensors if item.problem]
    compared = {item.name: plain(item) for item in [*report.tensors, *reversed(items)]}
    for item in faulty:
        if not compared[item.name].problem:  # it fails on other inputs
            compared[item.name] = item
    report.divergence = flow.divergence(compared, {x.name for x in faulty}, judge.noise)
    mistaken = flow.healed(compared, judge.noise) if runner.is_guessed else ()
    return [compared[x] for x in flow.readers if x in compared and x not in mistaken]
