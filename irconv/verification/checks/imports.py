"""Compares the imported graph, and the runner, with the source in its own framework."""

from __future__ import annotations

import functools
from dataclasses import replace

from irconv.core.constraints import Constraints
from irconv.core.interfaces.source import Source
from irconv.passes.enter.tidy import tidy
from irconv.verification.checks import outputs
from irconv.verification.comparator import Comparator
from irconv.verification.context import GRAPH, CheckFailed, Context, ErrorTracker, RunFailed
from irconv.verification.inputs.trials import Trial, has_new_nonfinite, is_empty
from irconv.verification.reference import InputsRejected, Reference, check_size
from irconv.verification.result import Inconclusive, Verification


def graph_matches_framework(context: Context) -> None:
    """Check the import. A graph that was cut or edited is checked as it was before."""
    reference = context.reference
    if (source := reference.uncut) is not None:
        try:
            whole = _check_uncut(context, source, "The import", reference.changed_by)
        except (CheckFailed, Inconclusive):
            is_edited = reference.changed_by == "--edit"
            if not is_edited or (mended := _check_edited(context, source)) is None:
                raise
            whole = mended
        context.report.framework = whole.framework
        context.report.compared += whole.compared
        if reference.changed_by == "--precision":  # that comparison was one of 16-bit floats
            context.report.tolerance = whole.tolerance
    if (framework := reference.framework) is None:
        return
    context = replace(context, comparator=context.comparator.for_import())
    context.report.framework = framework.name
    tracker = ErrorTracker(context, GRAPH, framework.name)
    for trial in context.trials:
        own = reference.in_framework(trial)
        items = outputs.compare(context, trial, trial.expected, own)
        items += outputs.compare_random(context, trial, own)
        unexplained = functools.partial(context.rounding.unexplained, trial, peer=framework.run)
        if fault := tracker.add(trial, items, unexplained):
            context.report.tensors = tracker.close()
            hint = "\nThe import is at fault, before any pass. Please report this."
            source_there = f"the source in {framework.name}"
            raise context.mismatch(GRAPH, source_there, trial, fault, "import", hint)
    tracker.close()
    tracker.require_evidence()


def other_graph_matches_framework(context: Context) -> None:
    """Check a second model's import, if its graph had to run in place of its framework."""
    if (other := context.runner.graph()) is not None and other.uncut is not None:
        _check_uncut(context, other.uncut, f"The {context.runner.noun}'s import")


def _check_uncut(
    context: Context, source: Source, what: str, changed_by: str | None = None
) -> Verification:
    """The framework cannot run the cut or edited graph, so the import is checked as it was."""
    cut = context.reference
    unchecked = f"{what} is not checked: {source.framework} cannot run it between these ports."
    if changed_by:
        unchecked = f"{what} is not checked against {source.framework} before {changed_by}."
    elif source.selects_ports:
        raise Inconclusive(f"{unchecked}\nChoose other ports.")
    if (model := source.uncut_graph) is None:
        tidy(model := source.lower())
    check_size(model)
    Constraints.of(model).required += cut.constraints.required
    has_same_inputs = [x.name for x in model.graph.inputs] == [x.name for x in cut.inputs]
    whole = Reference(model, source, cut.runtime, file="whole.onnx")
    if changed_by == "--edit":  # which may have changed what an input of the same name takes
        forms = [[(x.dtype, x.shape) for x in side.inputs] for side in (whole, cut)]
        has_same_inputs &= forms[0] == forms[1]
    if cut.data and has_same_inputs:
        arrays = zip(cut.data[0], whole.inputs, strict=True)
        whole.data = [x.astype(item.dtype, copy=False) for x, item in arrays], cut.data[1]
    try:
        report = _check_import(context, whole)
    except Inconclusive as error:
        raise Inconclusive(f"{unchecked} {error}") from error
    when = f"before {changed_by}" if changed_by else "as a whole, before it was cut"
    context.note(f"{what} was checked against {source.framework} {when}.")
    return report


def _check_edited(context: Context, source: Source) -> Verification | None:
    """Check the edited graph instead, since an edit may be meant to repair the import."""
    own = context.reference
    edited = Reference(own.graph(), source, own.runtime, file="edited.onnx")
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
    """The import and the build can each be within the tolerance while their sum is not."""
    reference, runner = context.reference, context.runner
    if (framework := reference.framework) is None:
        return
    tracker = ErrorTracker(context, runner.label, framework.name)
    unexplained = functools.partial(
        context.rounding.unexplained, peer=framework.run, has_kernel_error=False
    )
    for trial, got in context.outputs.items():
        items = outputs.compare(context, trial, got, reference.in_framework(trial))
        if trial in context.replayed:  # each stretch between two roundings has been checked
            items = [item for item in items if item.name not in reference.analysis.quantised]
        if fault := tracker.add(trial, items, functools.partial(unexplained, trial)):
            context.report.tensors = tracker.close()
            hint = "\nThe import and the build are each within the tolerance, but not together."
            source = f"the source in {framework.name}"
            raise context.mismatch(runner.noun, source, trial, fault, "both", hint)
    tracker.close()


def runner_takes_what_the_graph_refuses(context: Context) -> None:
    """On inputs that the framework takes and the imported graph does not, the runner must match."""
    reference, runner = context.reference, context.runner
    if (framework := reference.framework) is None or runner.takes_fewer_sizes:
        return  # such a runner was not made from the graph, so it does not share the graph's gaps
    usual, source = reference.in_framework(context.trials[0]), f"the source in {framework.name}"
    hint = (
        f"\n{framework.name} takes these inputs, and the {GRAPH} does not. If you do not need "
        "them, narrow the sizes with --assume or --input, or give --data."
    )
    for feed, purpose in reference.trial_set.refused:
        try:
            want = framework.run(feed)
        except InputsRejected:
            continue
        if has_new_nonfinite(want, usual, usual) or any(map(is_empty, want.values())):
            continue
        try:
            results = context.run(trial := Trial(feed, want, {}, purpose, usual))
        except RunFailed as error:
            raise CheckFailed(f"{error}{hint}", "import") from error
        got = dict(zip(reference.outputs, results.outputs, strict=True)) if results else None
        for item in outputs.compare(context, trial, got, want) if got else ():
            if item.problem:
                raise context.mismatch(runner.noun, source, trial, item, "import", hint)
