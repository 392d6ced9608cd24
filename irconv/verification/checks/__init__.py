"""The checks of verification, in the order in which they run.

To add one, write a function in this folder and list it in `CHECKS`. It gets a `Context`, and may
add notes to the report. It raises `CheckFailed` or `Inconclusive` to end the verification:

    from irconv.verification.context import CheckFailed, Context

    def is_deterministic(context: Context) -> None:
        if context.reference.analysis.drawn:
            return context.note("Not run twice, as the model draws random numbers.")
        trial = context.trials[0]
        context.runner.load(())
        first, second = (context.runner.run(trial.feed).outputs for _ in range(2))
        if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
            raise CheckFailed("Two runs on the same inputs differ.", "build", trial)

`build`, `verify` and `transfer` all run this list, each with its own kind of `Runner`.
"""

from __future__ import annotations

from collections.abc import Callable

from irconv.verification.checks import (
    coverage,
    generation,
    imports,
    matching,
    narrowing,
    run_modes,
    stepwise,
    structure,
    training,
)
from irconv.verification.context import CheckFailed, Context
from irconv.verification.result import Inconclusive

CHECKS: tuple[Callable[[Context], None], ...] = (
    imports.graph_matches_framework,
    matching.runner_matches_graph,
    stepwise.steps_match,
    imports.runner_matches_framework,
    imports.runner_takes_what_the_graph_refuses,
    imports.other_graph_matches_framework,
    structure.graphs_are_alike,
    coverage.outputs_are_informative,
    run_modes.matches_in_every_mode,
    narrowing.overflows_are_noted,
    generation.generates_greedily,
    training.trains_as_the_source,
)


def run(context: Context) -> CheckFailed | None:
    """Run the checks and set the report's status. Returns the failure, if there is one."""
    report, reference = context.report, context.reference
    report.notes += reference.trial_set.notes
    report.input_shapes = [reference.shapes(trial.feed) for trial in context.trials]
    report.aims = [trial.purpose.text for trial in context.trials]
    try:
        for check in CHECKS:
            check(context)
    except CheckFailed as failure:
        report.status, report.message, report.at_fault = "failed", str(failure), failure.at_fault
        return failure
    except Inconclusive as error:
        report.status, report.message = "inconclusive", str(error)
    else:
        report.status, report.message = "passed", f"The {context.runner.noun} matches the source."
    return None
