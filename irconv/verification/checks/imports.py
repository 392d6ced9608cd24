"""The imported graph and the runner against the source in its own framework."""

from __future__ import annotations

import functools

from irconv.core.constraints import Constraints
from irconv.core.interfaces.source import Source
from irconv.passes.enter.tidy import tidy
from irconv.verification.checks import outputs
from irconv.verification.comparator import Comparator
from irconv.verification.context import GRAPH, CheckFailed, Context, ErrorTracker, RunFailed, named
from irconv.verification.framework import InputsRejected
from irconv.verification.inputs.trials import Trial, has_new_nonfinite, is_empty
from irconv.verification.reference import Reference
from irconv.verification.result import Comparison, Inconclusive, Verification


def graph_matches_framework(context: Context) -> None:
    reference = context.reference
    if reference.uncut is not None:
        try:
            whole = _check_uncut(context, reference.uncut, "The import", reference.has_edit)
        except (CheckFailed, Inconclusive):
            if (
                not reference.has_edit
                or (mended := _check_edited(context, reference.uncut)) is None
            ):
                raise
            whole = mended
        context.report.framework = whole.framework
        context.report.compared += whole.compared
    if (framework := reference.framework) is None:
        return
    context.report.framework = framework.name
    tracker = ErrorTracker(context, GRAPH, framework.name)
    for trial in context.trials:
        own = reference.in_framework(trial)
        items = outputs.compare(context, trial, trial.expected, own)
        items += outputs.compare_random(context, trial, own)
        unexplained = functools.partial(_unexplained, context, trial, True)
        if fault := tracker.add(trial, items, unexplained):
            context.report.tensors = tracker.close()
            blame = "The import is at fault, before any pass. Please report this."
            raise CheckFailed(_message(context, GRAPH, trial, fault, blame), "import", trial)
    tracker.close()
    tracker.require_evidence()


def _unexplained(
    context: Context, trial: Trial, has_kernel_error: bool, faults: list[Comparison]
) -> list[Comparison]:
    assert context.reference.framework is not None
    run = context.reference.framework.run
    return context.rounding.unexplained(trial, faults, None, run, has_kernel_error)


def _message(context: Context, subject: str, trial: Trial, fault: Comparison, blame: str) -> str:
    return (
        f"The source in {context.report.framework} differs from the {subject} in {named(fault)}: "
        f"{fault.problem}.\n{context.describe_inputs(trial.feed, trial.purpose)}\n{blame}"
    )


def other_graph_matches_framework(context: Context) -> None:
    """A second model's graph has stood in for it, if its framework could not run those ports."""
    if (other := context.runner.graph()) is not None and other.uncut is not None:
        _check_uncut(context, other.uncut, f"The {context.runner.noun}'s import")


def _check_uncut(
    context: Context, source: Source, what: str, has_edit: bool = False
) -> Verification:
    """The framework cannot run the cut or edited graph, so the import is checked as it was."""
    cut = context.reference
    unchecked = f"{what} is not checked: {source.framework} cannot run it between these ports."
    if has_edit:
        unchecked = f"{what} is not checked against {source.framework} before --edit."
    elif source.selects_ports:
        raise Inconclusive(f"{unchecked}\nChoose others, or build unchecked with --no-verify.")
    tidy(model := source.lower())
    Constraints.of(model).required += cut.constraints.required
    has_same_inputs = [x.name for x in model.graph.inputs] == [x.name for x in cut.inputs]
    whole = Reference(model, source, cut.runtime, cut.path.with_name("whole.onnx"))
    if has_edit:  # which may have changed what an input of the same name takes
        forms = [[(x.dtype, x.shape) for x in side.inputs] for side in (whole, cut)]
        has_same_inputs &= forms[0] == forms[1]
    whole.data = cut.data if has_same_inputs else None
    try:
        report = _check_import(context, whole)
    except Inconclusive as error:
        raise Inconclusive(f"{unchecked} {error}") from error
    when = "before --edit" if has_edit else "as a whole, before it was cut"
    context.note(f"{what} was checked against {source.framework} {when}.")
    return report


def _check_edited(context: Context, source: Source) -> Verification | None:
    """An edit may be there to mend the import, as by spelling out an unknown operator."""
    own = context.reference
    edited = Reference(own.graph(), source, own.runtime, own.path.with_name("edited.onnx"))
    edited.data = own.data
    try:
        return _check_import(context, edited)
    except (CheckFailed, Inconclusive):
        return None


def _check_import(context: Context, reference: Reference) -> Verification:
    reference.search()
    trials, report = reference.trials(), Verification("failed")
    if reference.uncut is not None:
        raise Inconclusive("It cannot run the whole model either.")
    comparator = Comparator(reference.analysis, context.comparator.tolerance)
    graph_matches_framework(Context(reference, context.runner, comparator, report, trials))
    return report


def runner_matches_framework(context: Context) -> None:
    """Two steps may each be within the tolerance, or lost in rounding, and not both together."""
    reference, runner = context.reference, context.runner
    if reference.framework is None:
        return
    tracker = ErrorTracker(context, runner.label, reference.framework.name)
    for trial, got in context.outputs.items():
        items = outputs.compare(context, trial, got, reference.in_framework(trial))
        if trial in context.replayed:  # each stretch between two roundings has been checked
            items = [item for item in items if item.name not in reference.analysis.quantised]
        if fault := tracker.add(
            trial, items, functools.partial(_unexplained, context, trial, False)
        ):
            context.report.tensors = tracker.close()
            blame = "Neither the import nor the build is off by so much alone."
            message = _message(context, runner.label, trial, fault, blame)
            raise CheckFailed(message, "both", trial, f"in {named(fault)}, {fault.problem}")
    tracker.close()


def runner_takes_what_the_graph_refuses(context: Context) -> None:
    """Where the graph raises an error and the framework does not, the runner has to be right."""
    reference, runner = context.reference, context.runner
    if reference.framework is None:
        return
    usual = reference.in_framework(context.trials[0])
    for feed, purpose in reference.trial_set.refused:
        try:
            trial = Trial(feed, reference.framework.run(feed), {}, purpose, usual)
        except InputsRejected:
            continue
        if has_new_nonfinite(trial.expected, usual, usual) or any(
            map(is_empty, trial.expected.values())
        ):
            continue
        advice = (
            f"{reference.framework.name} takes these inputs, and the {GRAPH} does not. If you do "
            "not need them, narrow the sizes with --assume or --input, or give --data."
        )
        try:
            results = context.run(trial)
        except RunFailed as error:
            raise CheckFailed(f"{error}\n{advice}", "import") from error
        got = dict(zip(reference.outputs, results.outputs, strict=True)) if results else None
        for item in outputs.compare(context, trial, got, trial.expected) if got else ():
            if item.problem:
                raise CheckFailed(_message(context, runner.label, trial, item, advice), "import")
