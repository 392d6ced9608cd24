"""The imported graph and the runner against the source in its own framework."""

from __future__ import annotations

import functools

from irconv.core.constraints import Constraints
from irconv.core.interfaces.source import Source
from irconv.passes.enter.tidy import tidy
from irconv.verification.baseline import Baseline
from irconv.verification.checks import outputs
from irconv.verification.comparator import Judge
from irconv.verification.exam import GRAPH, Broken, Exam, Failed, Tally, named
from irconv.verification.framework import Refused
from irconv.verification.inputs.trials import Trial, breaks_down, is_empty
from irconv.verification.result import Comparison, Undecided, Verification


def graph_matches_framework(exam: Exam) -> None:
    baseline = exam.baseline
    if baseline.uncut is not None:
        try:
            whole = _check_uncut(exam, baseline.uncut, "The import", baseline.has_edit)
        except (Failed, Undecided):
            if not baseline.has_edit or (mended := _check_edited(exam, baseline.uncut)) is None:
                raise
            whole = mended
        exam.report.framework = whole.framework
        exam.report.compared += whole.compared
    if (framework := baseline.framework) is None:
        return
    exam.report.framework = framework.name
    tally = Tally(exam, GRAPH, framework.name)
    for trial in exam.trials:
        own = baseline.in_framework(trial)
        items = outputs.compare(exam, trial, trial.expected, own)
        items += outputs.compare_random(exam, trial, own)
        unexplained = functools.partial(_unexplained, exam, trial, True)
        if fault := tally.add(trial, items, unexplained):
            exam.report.tensors = tally.close()
            blame = "The import is at fault, before any pass. Please report this."
            raise Failed(_message(exam, GRAPH, trial, fault, blame), "import", trial)
    tally.close()
    tally.require_evidence()


def _unexplained(
    exam: Exam, trial: Trial, has_kernel_error: bool, faults: list[Comparison]
) -> list[Comparison]:
    assert exam.baseline.framework is not None
    run = exam.baseline.framework.run
    return exam.rounding.unexplained(trial, faults, None, run, has_kernel_error)


def _message(exam: Exam, subject: str, trial: Trial, fault: Comparison, blame: str) -> str:
    return (
        f"The source in {exam.report.framework} differs from the {subject} in {named(fault)}: "
        f"{fault.problem}.\n{exam.described(trial.feed, trial.aim)}\n{blame}"
    )


def other_graph_matches_framework(exam: Exam) -> None:
    """A second model's graph has stood in for it, if its framework could not run those ports."""
    if (other := exam.runner.graph()) is not None and other.uncut is not None:
        _check_uncut(exam, other.uncut, f"The {exam.runner.noun}'s import")


def _check_uncut(exam: Exam, source: Source, what: str, has_edit: bool = False) -> Verification:
    """The framework cannot run the cut or edited graph, so the import is checked as it was."""
    cut = exam.baseline
    unchecked = f"{what} is not checked: {source.framework} cannot run it between these ports."
    if has_edit:
        unchecked = f"{what} is not checked against {source.framework} before --edit."
    elif source.selects_ports:
        raise Undecided(f"{unchecked}\nChoose others, or build unchecked with --no-verify.")
    tidy(model := source.lower())
    Constraints.of(model).required += cut.constraints.required
    has_same_inputs = [x.name for x in model.graph.inputs] == [x.name for x in cut.inputs]
    whole = Baseline(model, source, cut.runtime, cut.path.with_name("whole.onnx"))
    if has_edit:  # which may have changed what an input of the same name takes
        forms = [[(x.dtype, x.shape) for x in side.inputs] for side in (whole, cut)]
        has_same_inputs &= forms[0] == forms[1]
    whole.given = cut.given if has_same_inputs else None
    try:
        report = _check_other_baseline(exam, whole)
    except Undecided as error:
        raise Undecided(f"{unchecked} {error}") from error
    when = "before --edit" if has_edit else "as a whole, before it was cut"
    exam.note(f"{what} was checked against {source.framework} {when}.")
    return report


def _check_edited(exam: Exam, source: Source) -> Verification | None:
    """An edit may be there to mend the import, as by spelling out an unknown operator."""
    own = exam.baseline
    edited = Baseline(own.graph(), source, own.runtime, own.path.with_name("edited.onnx"))
    edited.given = own.given
    try:
        return _check_other_baseline(exam, edited)
    except (Failed, Undecided):
        return None


def _check_other_baseline(exam: Exam, baseline: Baseline) -> Verification:
    baseline.search()
    trials, report = baseline.trials(), Verification("failed")
    if baseline.uncut is not None:
        raise Undecided("It cannot run the whole model either.")
    judge = Judge(baseline.survey, exam.judge.tolerance)
    graph_matches_framework(Exam(baseline, exam.runner, judge, report, trials))
    return report


def runner_matches_framework(exam: Exam) -> None:
    """Two steps may each be within the tolerance, or lost in rounding, and not both together."""
    baseline, runner = exam.baseline, exam.runner
    if baseline.framework is None:
        return
    tally = Tally(exam, runner.label, baseline.framework.name)
    for trial, got in exam.outputs.items():
        items = outputs.compare(exam, trial, got, baseline.in_framework(trial))
        if trial in exam.replayed:  # each stretch between two roundings has been checked
            items = [item for item in items if item.name not in baseline.survey.quantised]
        if fault := tally.add(trial, items, functools.partial(_unexplained, exam, trial, False)):
            exam.report.tensors = tally.close()
            blame = "Neither the import nor the build is off by so much alone."
            message = _message(exam, runner.label, trial, fault, blame)
            raise Failed(message, "both", trial, f"in {named(fault)}, {fault.problem}")
    tally.close()


def runner_takes_what_the_graph_refuses(exam: Exam) -> None:
    """Where the graph raises an error and the framework does not, the runner has to be right."""
    baseline, runner = exam.baseline, exam.runner
    if baseline.framework is None:
        return
    usual = baseline.in_framework(exam.trials[0])
    for feed, aim in baseline.found.refused:
        try:
            trial = Trial(feed, baseline.framework.run(feed), {}, aim, usual)
        except Refused:
            continue
        if breaks_down(trial.expected, usual, usual) or any(map(is_empty, trial.expected.values())):
            continue
        advice = (
            f"{baseline.framework.name} takes these inputs, and the {GRAPH} does not. If you do "
            "not need them, narrow the sizes with --assume or --input, or give --data."
        )
        try:
            results = exam.run(trial)
        except Broken as error:
            raise Failed(f"{error}\n{advice}", "import") from error
        got = dict(zip(baseline.outputs, results.outputs, strict=True)) if results else None
        for item in outputs.compare(exam, trial, got, trial.expected) if got else ():
            if item.problem:
                raise Failed(_message(exam, runner.label, trial, item, advice), "import")
