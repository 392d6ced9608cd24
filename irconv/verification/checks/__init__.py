"""The checks, in order. Each adds to the report, and raises `CheckFailed` or `Inconclusive` to end it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from irconv.verification.checks import coverage, imports, matching, run_modes, structure, training
from irconv.verification.context import CheckFailed, Context
from irconv.verification.result import Inconclusive

Check = Callable[[Context], None]

CHECKS: tuple[Check, ...] = (
    imports.graph_matches_framework,
    matching.runner_matches_graph,
    imports.runner_matches_framework,
    imports.runner_takes_what_the_graph_refuses,
    imports.other_graph_matches_framework,
    structure.graphs_are_alike,
    coverage.outputs_are_informative,
    run_modes.matches_in_predict,
    run_modes.matches_on_gpu,
    training.trains_as_the_source,
)


def run(context: Context, checks: Sequence[Check] = CHECKS) -> CheckFailed | None:
    """Set the report's verdict. Gives the failure, if there is one."""
    report, reference = context.report, context.reference
    report.notes += reference.trial_set.notes
    report.input_shapes = [reference.shapes(trial.feed) for trial in context.trials]
    report.aims = [trial.purpose.text for trial in context.trials]
    try:
        for check in checks:
            check(context)
    except CheckFailed as failure:
        report.status, report.message, report.at_fault = "failed", str(failure), failure.at_fault
        return failure
    except Inconclusive as error:
        report.status, report.message = "inconclusive", str(error)
    else:
        report.status, report.message = "passed", f"The {context.runner.noun} matches the source."
    return None
