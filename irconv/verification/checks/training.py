"""Compares a trainable build in training mode with the source in its own framework."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.interfaces.trainee import LOW, NoTraining, Plan, Trainee
from irconv.core.wording import listed
from irconv.verification import metrics
from irconv.verification.built import BuiltFiles, BuiltTrainee
from irconv.verification.context import CheckFailed, Context, TrainingFailed
from irconv.verification.inputs.trials import ORDINARY, Purpose
from irconv.verification.inputs.values import Feed
from irconv.verification.result import Blame, TrainingCheck
from irconv.verification.training import feeds, noise, quantities, randomness
from irconv.verification.training.quantities import Session, Side
from irconv.verification.training.weights import WeightMap
from irconv.verification.workers import ALLOW_MORE_TIME, ChildError, ChildTimedOut, first_line

MOST_HARD_RUNS = 4
HARD_BUDGET = 2**25  # the limit for the number of weights times the runs on hard values
LEVELS = (LOW + 2**-10, *(0.047 + 0.1 * index for index in range(10)))  # at no usual threshold


class _Differs(TrainingFailed):
    """Both sides ran, and their results differ."""


def trains_as_the_source(context: Context) -> None:
    """Compare outputs, statistics and gradients, or record why that cannot be done."""
    if not (isinstance(files := context.runner, BuiltFiles) and files.emitted.is_trainable):
        return
    try:
        built = _load(files)
        try:
            _check_against_source(context, _start_session(context, files, built), built)
        except NoTraining:
            _check_without_source(context, built)
            raise
    except NoTraining as reason:
        context.report.training = TrainingCheck(reason=str(reason))
    except TrainingFailed:
        # A search for the guilty pass would run each graph for inference, where nothing is wrong.
        context.report.blame = Blame("unknown")
        context.report.training = TrainingCheck(reason="the check of training failed")
        raise


def _check_against_source(context: Context, session: Session, built: BuiltTrainee) -> None:
    try:
        _compare(context, session)
        _check_hard_values(context, session, built)
    except ChildError as error:
        raise _does_not_run(context, error, session.built.plan.feeds[0]) from error
    except _Differs as error:
        if not (owners := list(dict.fromkeys(session.source.trainee.unswitched()))):
            raise
        cause = "that may come from what was dropped"
        context.note(f"A difference in training {cause}. {error.problem}")
        reason = f"the source cannot run without what was dropped from {listed(owners)}"
        raise NoTraining(reason) from error


def _load(files: BuiltFiles) -> BuiltTrainee:
    try:
        trainee = files.trainee()
    except ChildError as error:
        message = f"The built files do not load for training: {error}"
        raise TrainingFailed(message, "build") from error
    if trainee is None:
        raise NoTraining(f"irconv does not run the {files.target.name} target in training mode")
    return trainee


def _source(context: Context, files: BuiltFiles) -> Trainee:
    reference = context.reference
    if reference.framework is None:
        if reference.uncut is None:
            raise NoTraining("an ONNX source has no training mode")
        raise NoTraining(f"{reference.uncut.framework} cannot train a graph that is cut or edited")
    inputs = [item.name for item in reference.inputs]
    return reference.framework.source.trainee(inputs, reference.outputs, files.emitted.dropped)


def _start_session(context: Context, files: BuiltFiles, built: BuiltTrainee) -> Session:
    """Run both sides on the first inputs that the source accepts."""
    reference, source = context.reference, _source(context, files)
    is_mixed, causes = source.framework != built.framework, []
    for pair in feeds.candidates(reference, context.trials, source.padding_ids()):
        for watched in dict.fromkeys([tuple(feeds.watched(reference)), ()]):
            plan = Plan(feeds=pair, watched=watched, biased_variance=is_mixed)
            try:
                with np.errstate(all="ignore"):
                    own = Side(source, plan, source.step(plan))
            except MemoryError:
                raise
            except Exception as error:  # the source's own code, which may raise anything
                causes.append(f"{type(error).__name__}: {first_line(error)[:200]}")
                continue
            is_half = bool(reference.analysis.half) or any(map(_is_half, own.step.outputs))
            usual = dtypes.HALF_TOLERANCE if is_half else dtypes.TOLERANCE
            theirs = _built_side(context, built, plan)
            own.plan = theirs.plan
            return Session(
                own,
                theirs,
                WeightMap(source.weights(), built.weights(), files.emitted.weights),
                [item.label for item in reference.inputs],
                [port.source_name for port in files.emitted.outputs],
                max(context.comparator.tolerance or 0.0, usual),
                is_half,
                reference.analysis.half_dtype == ir.DataType.BFLOAT16,
            )
    raise NoTraining(f"the source does not run in training mode ({causes[0]})")


def _is_half(array: np.ndarray) -> bool:
    return dtypes.is_inexact(array.dtype) and array.itemsize == 2


def _built_side(context: Context, built: BuiltTrainee, plan: Plan) -> Side:
    try:
        return Side(built, plan, built.step(plan))
    except ChildError as error:
        if not plan.watched or isinstance(error, ChildTimedOut):
            raise _does_not_run(context, error, plan.feeds[0]) from error
        side = _built_side(context, built, replace(plan, watched=()))
        context.note(f"The built model gives no gradients for its inputs: {error}")
        return side


def _compare(context: Context, session: Session) -> None:
    want, got, feed = session.source.step, session.built.step, session.source.plan.feeds[0]
    if len(got.outputs) != len(want.outputs):
        problem = f"got {len(got.outputs)}, expected {len(want.outputs)}"
        raise _differs(context, feed, f"The number of outputs: {problem}.")
    for name, own, expected in zip(session.outputs, got.outputs, want.outputs, strict=True):
        if form := metrics.type_problem(own, expected):
            raise _differs(context, feed, f"The output {name!r}: {form}.")
    pairing = randomness.DrawPairing(session)
    pairing.settle()
    problems = list(session.weights.problems(session.source.step, session.built.step))
    if problems := problems or list(pairing.problems()):
        more = [f"There are {len(problems) - 3} more."] if len(problems) > 3 else []
        raise _differs(context, feed, "\n".join([*problems[:3], *more]))
    if others := [draw.name for draw in want.draws if draw.kind == "other"]:
        raise NoTraining(f"the random numbers of {others[0]} cannot be repeated")
    classified = _check_quantities(context, session, _comparable(context, session))
    indices = list(zip(*pairing.uniforms, strict=True))
    for level in LEVELS if indices else ():
        sides = zip((session.source, session.built), indices, strict=True)
        changes = {"feeds": [feed], "backward": False, "watched": ()}
        source, built = (side.at(dict.fromkeys(own, level), **changes) for side, own in sides)
        other = replace(session, source=source, built=built)
        items = list(quantities.outputs(other))
        _check_quantities(context, other, items, f"uniform draws of {level:.3f}")
    agreed, excused, cancelled = (
        [deviation for deviation in deviations if deviation.quantity.category == "gradient"]
        for deviations in (classified.agreed, classified.excused, classified.cancelled)
    )
    if classified.unseen and not agreed + excused:
        raise NoTraining("those of the source are NaN, or lost in rounding")
    error = max((deviation.relative for deviation in agreed + excused), default=None)
    count = len(agreed + excused + cancelled)
    context.report.training = TrainingCheck(True, None, count, error, len(excused))


def _comparable(context: Context, session: Session) -> list[quantities.Quantity]:
    """The quantities, without the statistics of layers whose behaviour the build dropped."""
    items, owners = quantities.of(session), session.source.trainee.unswitched()
    left = [item for item in items if item.category == "statistic" and item.layer in owners]
    if left:
        names = listed([item.name for item in left])
        context.note(f"Not compared in training, as their layers' behaviour was dropped: {names}.")
    return [item for item in items if not any(item is other for other in left)]


def _check_quantities(
    context: Context, session: Session, items: Sequence[quantities.Quantity], draws: str = ""
) -> noise.Classification:
    classified = noise.classify(session, items)
    if classified.faults:
        first, *others = classified.faults
        lines = [_described(session, first)]
        category = first.quantity.category
        if names := [x.quantity.name for x in others if x.quantity.category == category]:
            lines.append(f"The same goes for {listed(names)}.")
        lines += filter(None, [first.quantity.hint, draws and f"This is with {draws}."])
        raise _differs(context, session.source.plan.feeds[0], "\n".join(lines))
    if names := [item.quantity.name for item in classified.unseen]:
        context.note(f"Not compared in training, as NaN or rounding decides: {listed(names)}.")
    return classified


def _described(session: Session, deviation: noise.Deviation) -> str:
    item = deviation.quantity
    want, got = item.pair(session.source.step, session.built.step)
    index = np.unravel_index(np.argmax(noise.errors_of(item, want, got)), want.shape)
    at = f" at {list(map(int, index))}" if want.size > 1 else ""
    text = f"{item.subject[0].upper()}{item.subject[1:]}: got {got[index]:.6g}, "
    text += f"expected {want[index]:.6g}{at}."
    if not deviation.peak or not deviation.own_peak:
        return f"{text} In the {'built model' if deviation.peak else 'source'} it is all zeros."
    if math.isfinite(deviation.relative):
        return f"{text} That is a {metrics.relative(deviation.relative, session.tolerance)}."
    return text


def _check_hard_values(context: Context, session: Session, built: BuiltTrainee) -> None:
    """Only finiteness is compared there, as frameworks differ at ties and kinks."""
    size = sum(gradient.size for gradient in session.built.step.gradients.values())
    runs = min(max(HARD_BUDGET // max(size, 1), 1), MOST_HARD_RUNS) if size else 0
    hard = feeds.hard(context.reference, context.trials, session.source.plan.feeds[0])
    for _, (feed, purpose) in zip(range(runs), hard, strict=False):
        failure = None
        try:
            _, keys = built.not_finite(replace(session.built.plan, feeds=[feed], watched=()))
        except ChildTimedOut:
            raise
        except ChildError as error:
            keys, failure = [], error
        if not (keys or failure):
            continue
        try:
            with np.errstate(all="ignore"):
                want = session.source.run(feeds=[feed], watched=())
        except Exception:  # the source does not train on these either
            continue
        if failure is not None:
            raise _does_not_run(context, failure, feed, purpose) from failure
        if all(np.isfinite(x).all() for x in (*want.outputs, *want.gradients.values())):
            held = session.weights
            label = held.label(keys[-1]) if keys[-1] in held.origins else repr(keys[-1])
            problem = f"The gradient of {label}: got NaN or infinity, expected finite numbers."
            raise _differs(context, feed, problem, purpose)


def _check_without_source(context: Context, built: BuiltTrainee) -> None:
    """Check only that a step runs and that its gradients are finite."""
    errors = []
    for feed, _ in feeds.candidates(context.reference, context.trials, ()):
        try:
            is_outside, keys = built.not_finite(Plan(feeds=[feed]))
        except ChildTimedOut as error:
            raise _does_not_run(context, error, feed) from error
        except ChildError as error:
            errors.append((error, feed))
            continue
        if keys and not is_outside:  # the outputs are finite, so the inputs are valid
            problem = f"The gradient of {listed(keys[::-1])} holds NaN or infinity."
            message = f"The built model cannot be trained. {problem}"
            raise TrainingFailed(f"{message}\n{context.describe_inputs(feed, ORDINARY)}", "build")
        return
    if any(x.ndim and len(x) > 1 for _, feed in errors for x in feed):
        raise _does_not_run(context, *errors[0]) from errors[0][0]
    context.note(f"The built model does not train on a batch of 1, its only size: {errors[0][0]}")


def _does_not_run(
    context: Context, error: ChildError, feed: Feed, purpose: Purpose = ORDINARY
) -> CheckFailed:
    advice = f"\n{ALLOW_MORE_TIME}" if isinstance(error, ChildTimedOut) else ""
    message = f"The built model fails in a step of training: {error}"
    return TrainingFailed(f"{message}\n{context.describe_inputs(feed, purpose)}{advice}", "build")


def _differs(
    context: Context, feed: Feed, problem: str, purpose: Purpose = ORDINARY
) -> CheckFailed:
    opening = "The built model matches the source in inference, but not in training."
    message = f"{opening}\n{problem}\n{context.describe_inputs(feed, purpose)}"
    return _Differs(message, "build", None, problem.partition("\n")[0])
