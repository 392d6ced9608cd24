"""Compares the runner with the imported graph: outputs, and tensors before saturating operators."""

from __future__ import annotations

import functools

from irconv.core.wording import listed
from irconv.verification import replay
from irconv.verification.comparator import Mismatch
from irconv.verification.context import GRAPH, Context, ErrorTracker, FaultFilter, RunFailed
from irconv.verification.graph_runtime import is_beyond_onnxruntime
from irconv.verification.inputs.trials import Trial
from irconv.verification.replay import Replay
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.workers import ChildError


def _load(context: Context) -> None:
    try:
        context.runner.load(context.comparator.analysis.probes)
    except ChildError as error:
        cause = f"The {context.runner.label} cannot be loaded: {error}"
        if context.reference.runtime.name != "onnxruntime" and is_beyond_onnxruntime(error):
            advice = "This onnxruntime cannot load the source either."
            raise Inconclusive(f"{cause}\n{advice}") from error
        raise RunFailed(cause, "build") from error


def runner_matches_graph(context: Context) -> None:
    """Compare on every trial. After a mismatch, test whether a tie or a random draw caused it."""
    _load(context)
    runner, report, analysis = context.runner, context.report, context.comparator.analysis
    tracker, replayer = ErrorTracker(context, runner.label, GRAPH), None
    for trial in context.trials:
        if (results := context.run(trial)) is None:
            continue
        context.outputs[trial] = dict(zip(context.reference.outputs, results.outputs, strict=False))
        items = context.comparator.on(trial).results(results, trial.expected)
        unexplained: FaultFilter = functools.partial(context.rounding.unexplained, trial)
        if _can_replay(context) and any(item.problem for item in items):
            replayer = replayer or Replay(context.reference, runner, context.comparator)
            if (replayed := _replayed(context, replayer, trial)) is not None:
                items, unexplained = [*_lossy(context, items), *replayed], replayer.unexplained
        if fault := tracker.add(trial, items, unexplained):
            report.tensors = tracker.close()
            hint = f" The import matches {report.framework}." if report.framework else ""
            raise context.mismatch(runner.noun, "the source", trial, fault, "build", hint)
    report.tensors = tracker.close()
    context.compared |= {item.name for item in report.tensors}
    tracker.require_evidence()
    if lost := [name for name in analysis.probes if name not in context.compared]:
        context.note(f"Not compared, as the {runner.noun} lacks them: {listed(lost)}.")


def _lossy(context: Context, items: list[Comparison]) -> list[Comparison]:
    """The outputs that `--min-snr` bounds. A flipped choice is part of their noise."""
    if context.comparator.min_snr is None:
        return []
    outputs = (x for x in items if x.role == "output" and not isinstance(x, Mismatch))
    return [item for item in outputs if item.name not in context.comparator.analysis.drawn]


def _can_replay(context: Context) -> bool:
    return any(
        "random" in op.category or any(map(context.runner.has_tensor, op.tensors))
        for op in context.comparator.analysis.unstable_ops
    )


def _replayed(context: Context, replayer: Replay, trial: Trial) -> list[Comparison] | None:
    runner, ops = context.runner, context.comparator.analysis.unstable_ops
    try:
        items = replayer.compare(trial)
    except (ChildError, replay.Diverged):  # the first mismatch stands
        return None
    context.report.method = replay.method(ops)
    context.replayed.add(trial)
    if lost := sum(not all(map(runner.has_tensor, op.tensors)) for op in ops):
        context.note(
            f"At {lost} of {len(ops)} operators that choose, round or draw, the "
            f"{runner.noun} lacks a tensor to replay."
        )
    return items
