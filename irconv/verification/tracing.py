"""Compares every tensor that a runner holds, to find where a mismatch starts."""

from __future__ import annotations

from irconv.verification.comparator import Comparator, plain
from irconv.verification.dataflow import Dataflow
from irconv.verification.inputs.trials import Trial
from irconv.verification.reference import Reference
from irconv.verification.replay import Diverged, Replay
from irconv.verification.result import Comparison, Inconclusive, Verification
from irconv.verification.runner import Runner
from irconv.verification.workers import ChildError


def trace(
    reference: Reference, runner: Runner, comparator: Comparator, report: Verification, trial: Trial
) -> list[Comparison]:
    """In the graph's order. It sets the report's `divergence`."""
    flow = Dataflow(reference.graph())
    comparator = comparator.for_tracing(filter(runner.has_tensor, flow.steps))
    try:
        if report.method == "direct":
            runner.load(comparator.analysis.probes)
            want = reference.tensors(trial.feed, comparator.analysis.probes)
            items = comparator.on(trial).results(runner.run(trial.feed), want)
        else:
            items = Replay(reference, runner, comparator).compare(trial)
    except (ChildError, Inconclusive, Diverged) as error:
        report.notes.append(f"The inner tensors could not be compared: {error}")
        items = []
    faulty = [item for item in report.tensors if item.problem]
    compared = {item.name: plain(item) for item in [*report.tensors, *reversed(items)]}
    for item in faulty:
        if not compared[item.name].problem:  # it fails on other inputs
            compared[item.name] = item
    report.divergence = flow.divergence(compared, {x.name for x in faulty}, comparator.noise)
    mistaken = flow.harmless(compared, comparator.noise) if runner.pairs_are_guessed else ()
    return [compared[x] for x in flow.readers if x in compared and x not in mistaken]
