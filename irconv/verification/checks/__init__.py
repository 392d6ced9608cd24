"""The checks, in order. Each adds to the report, and raises `Failed` or `Undecided` to end it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from irconv.verification.checks import coverage, imports, matching, reruns, structure, training
from irconv.verification.exam import Exam, Failed
from irconv.verification.result import Undecided

Check = Callable[[Exam], None]

CHECKS: tuple[Check, ...] = (
    imports.graph_matches_framework,
    matching.runner_matches_graph,
    imports.runner_matches_framework,
    imports.runner_takes_what_the_graph_refuses,
    imports.other_graph_matches_framework,
    structure.graphs_are_alike,
    coverage.outputs_tell_something,
    reruns.matches_in_predict,
    reruns.matches_on_gpu,
    training.trains_as_the_source,
)


def run(exam: Exam, checks: Sequence[Check] = CHECKS) -> Failed | None:
    """Set the report's verdict. Gives the failure, if there is one."""
    report, baseline = exam.report, exam.baseline
    report.notes += baseline.found.notes
    report.input_shapes = [baseline.shapes(trial.feed) for trial in exam.trials]
    report.aims = [trial.aim.text for trial in exam.trials]
    try:
        for check in checks:
            check(exam)
    except Failed as failure:
        report.status, report.message, report.at_fault = "failed", str(failure), failure.at_fault
        return failure
    except Undecided as error:
        report.status, report.message = "inconclusive", str(error)
    else:
        report.status, report.message = "passed", f"The {exam.runner.noun} matches the source."
    return None
