"""A trainable build in training mode, against the source in its own framework."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from irconv.core.interfaces.trainee import LOW, NoTraining, Plan, Trainee
from irconv.verification import measures
from irconv.verification.built import Built
from irconv.verification.exam import Exam, Failed, FailedInTraining, listed
from irconv.verification.inputs.trials import ORDINARY, Aim
from irconv.verification.inputs.values import Feed
from irconv.verification.result import ALLOW_MORE_TIME, Blame, TrainingCheck
from irconv.verification.training import feeds, noise, quantities, randomness
from irconv.verification.training.remote import BuiltTrainee
from irconv.verification.training.session import Session, Side
from irconv.verification.training.weights import WeightMap
from irconv.verification.workers import ChildError, ChildTimedOut

MOST_HARD_RUNS = 4
HARD_BUDGET = 2**25  # weights, times the runs on hard values
LEVELS = (LOW + 2**-10, *(0.047 + 0.1 * index for index in range(10)))  # at no usual threshold


class _Differs(FailedInTraining):
    """Both sides have run."""


def trains_as_the_source(exam: Exam) -> None:
    if not (isinstance(files := exam.runner, Built) and files.emitted.is_trainable):
        return
    try:
        built = _load(files)
        try:
            _check_against_source(exam, _begin(exam, files, built), built)
        except NoTraining:
            _check_alone(exam, built)
            raise
    except NoTraining as reason:
        exam.report.training = TrainingCheck(reason=str(reason))
    except FailedInTraining:
        # A search for the guilty pass would run each graph for inference, where nothing is wrong.
        exam.report.blame = Blame("unknown")
        exam.report.training = TrainingCheck(reason="the check of training failed")
        raise


def _check_against_source(exam: Exam, session: Session, built: BuiltTrainee) -> None:
    try:
        _compare(exam, session)
        _check_hard_values(exam, session, built)
    except ChildError as error:
        raise _does_not_run(exam, error, session.built.plan.feeds[0]) from error
    except _Differs as error:
        if not (owners := list(dict.fromkeys(session.source.trainee.unswitched()))):
            raise
        exam.note(f"A difference in training that may come from what was dropped. {error.problem}")
        reason = f"the source cannot run without what was dropped from {listed(owners)}"
        raise NoTraining(reason) from error


def _load(files: Built) -> BuiltTrainee:
    try:
        loaded = files.load_to_train()
    except ChildError as error:
        raise FailedInTraining(
            f"The built files do not load for training: {error}", "build"
        ) from error
    if loaded is None:
        raise NoTraining(f"irconv does not run the {files.target.name} target in training mode")
    return BuiltTrainee(files, *loaded)


def _source(exam: Exam, files: Built) -> Trainee:
    baseline = exam.baseline
    if baseline.framework is None:
        if baseline.uncut is None:
            raise NoTraining("an ONNX source has no training mode")
        raise NoTraining(f"{baseline.uncut.framework} cannot train a graph that is cut or edited")
    inputs = [item.name for item in baseline.inputs]
    return baseline.framework.source.trainee(inputs, baseline.outputs, files.emitted.dropped)


def _begin(exam: Exam, files: Built, built: BuiltTrainee) -> Session:
    """Both sides on the first inputs that the source takes."""
    baseline, source = exam.baseline, _source(exam, files)
    is_mixed, causes = source.framework != built.framework, []
    for pair in feeds.candidates(baseline, exam.trials, source.padding_ids()):
        for watched in dict.fromkeys([tuple(feeds.watched(baseline)), ()]):
            plan = Plan(feeds=pair, watched=watched, biased_variance=is_mixed)
            try:
                with np.errstate(all="ignore"):
                    own = Side(source, plan, source.step(plan))
            except MemoryError:
                raise
            except Exception as error:  # the source's own code, which may raise anything
                cause = next(iter(str(error).strip().splitlines()), "")[:200]
                causes.append(f"{type(error).__name__}: {cause}")
                continue
            is_half = bool(baseline.survey.half) or any(map(_is_half, own.step.outputs))
            usual = measures.HALF_TOLERANCE if is_half else measures.TOLERANCE
            theirs = _built_side(exam, built, plan)
            own.plan = theirs.plan
            return Session(
                own,
                theirs,
                WeightMap(source.weights(), built.weights(), files.emitted.weights),
                [item.label for item in baseline.inputs],
                [port.source_name for port in files.emitted.outputs],
                max(exam.judge.tolerance or 0.0, usual),
                is_half,
            )
    raise NoTraining(f"the source does not run in training mode ({causes[0]})")


def _is_half(array: np.ndarray) -> bool:
    return measures.is_float(array) and array.itemsize == 2


def _built_side(exam: Exam, built: BuiltTrainee, plan: Plan) -> Side:
    try:
        return Side(built, plan, built.step(plan))
    except ChildError as error:
        if not plan.watched or isinstance(error, ChildTimedOut):
            raise _does_not_run(exam, error, plan.feeds[0]) from error
        side = _built_side(exam, built, replace(plan, watched=()))
        exam.note(f"The built model gives no gradients for its inputs: {error}")
        return side


def _compare(exam: Exam, session: Session) -> None:
    want, got, feed = session.source.step, session.built.step, session.source.plan.feeds[0]
    if len(got.outputs) != len(want.outputs):
        problem = f"got {len(got.outputs)}, expected {len(want.outputs)}"
        raise _differs(exam, feed, f"The number of outputs: {problem}.")
    for name, own, expected in zip(session.outputs, got.outputs, want.outputs, strict=True):
        if form := measures.form(own, expected):
            raise _differs(exam, feed, f"The output {name!r}: {form}.")
    pairing = randomness.Pairing(session)
    pairing.settle()
    problems = list(session.weights.problems(session.source.step, session.built.step))
    if problems := problems or list(pairing.problems()):
        more = [f"There are {len(problems) - 3} more."] if len(problems) > 3 else []
        raise _differs(exam, feed, "\n".join([*problems[:3], *more]))
    if others := [draw.name for draw in want.draws if draw.kind == "other"]:
        raise NoTraining(f"the random numbers of {others[0]} cannot be repeated")
    verdict = _judged(exam, session, _comparable(exam, session))
    for level in LEVELS if pairing.uniforms else ():
        source, built = (
            side.at(dict.fromkeys(indices, level), feeds=[feed], backward=False, watched=())
            for side, indices in zip(
                (session.source, session.built), zip(*pairing.uniforms, strict=True), strict=True
            )
        )
        other = replace(session, source=source, built=built)
        _judged(exam, other, list(quantities.outputs(other)), f"uniform draws of {level:.3f}")
    agreed, excused, cancelled = (
        [gap for gap in gaps if gap.quantity.sort == "gradient"]
        for gaps in (verdict.agreed, verdict.excused, verdict.cancelled)
    )
    if verdict.unseen and not agreed + excused:
        raise NoTraining("those of the source are NaN, or lost in rounding")
    error = max((gap.relative for gap in agreed + excused), default=None)
    count = len(agreed + excused + cancelled)
    exam.report.training = TrainingCheck(True, None, count, error, len(excused))


def _comparable(exam: Exam, session: Session) -> list[quantities.Quantity]:
    """Less the statistics of layers that still do in the source what the build has dropped."""
    items, owners = quantities.of(session), session.source.trainee.unswitched()
    left = [item for item in items if item.sort == "statistic" and item.layer in owners]
    if left:
        names = listed([item.name for item in left])
        exam.note(f"Not compared in training, as their layers' behaviour was dropped: {names}.")
    return [item for item in items if not any(item is other for other in left)]


def _judged(
    exam: Exam, session: Session, items: Sequence[quantities.Quantity], draws: str = ""
) -> noise.Verdict:
    verdict = noise.judge(session, items)
    if verdict.faults:
        first, *others = verdict.faults
        lines = [_described(session, first)]
        if names := [x.quantity.name for x in others if x.quantity.sort == first.quantity.sort]:
            lines.append(f"The same goes for {listed(list(dict.fromkeys(names)))}.")
        lines += filter(None, [first.quantity.hint, draws and f"This is with {draws}."])
        raise _differs(exam, session.source.plan.feeds[0], "\n".join(lines))
    if names := list(dict.fromkeys(gap.quantity.name for gap in verdict.unseen)):
        exam.note(f"Not compared in training, as NaN or rounding decides: {listed(names)}.")
    return verdict


def _described(session: Session, gap: noise.Gap) -> str:
    item = gap.quantity
    want, got = item.pair(session.source.step, session.built.step)
    index = np.unravel_index(np.argmax(noise.errors_of(item, want, got)), want.shape)
    at = f" at {list(map(int, index))}" if want.size > 1 else ""
    text = f"{item.subject[0].upper()}{item.subject[1:]}: got {got[index]:.6g}, "
    text += f"expected {want[index]:.6g}{at}."
    if not gap.peak or not gap.own_peak:
        return f"{text} In the {'built model' if gap.peak else 'source'} it is all zeros."
    if math.isfinite(gap.relative):
        return f"{text} The error is {gap.relative:.1e}, over {session.tolerance:g}."
    return text


def _check_hard_values(exam: Exam, session: Session, built: BuiltTrainee) -> None:
    """Only finiteness is compared there, as frameworks differ at ties and kinks."""
    size = sum(gradient.size for gradient in session.built.step.gradients.values())
    runs = min(max(HARD_BUDGET // max(size, 1), 1), MOST_HARD_RUNS) if size else 0
    hard = feeds.hard(exam.baseline, exam.trials, session.source.plan.feeds[0])
    for _, (feed, aim) in zip(range(runs), hard, strict=False):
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
            raise _does_not_run(exam, failure, feed, aim) from failure
        if all(np.isfinite(x).all() for x in (*want.outputs, *want.gradients.values())):
            held = session.weights
            label = held.label(keys[-1]) if keys[-1] in held.origins else repr(keys[-1])
            problem = f"The gradient of {label}: got NaN or infinity, expected finite numbers."
            raise _differs(exam, feed, problem, aim)


def _check_alone(exam: Exam, built: BuiltTrainee) -> None:
    """What needs no source: a step runs, and its gradients are finite."""
    errors = []
    for feed, _ in feeds.candidates(exam.baseline, exam.trials, ()):
        try:
            is_outside, keys = built.not_finite(Plan(feeds=[feed]))
        except ChildTimedOut as error:
            raise _does_not_run(exam, error, feed) from error
        except ChildError as error:
            errors.append((error, feed))
            continue
        if keys and not is_outside:  # of the model's domain
            problem = f"The gradient of {listed(keys[::-1])} holds NaN or infinity."
            message = f"The built model cannot be trained. {problem}"
            raise FailedInTraining(f"{message}\n{exam.described(feed, ORDINARY)}", "build")
        return
    if any(x.ndim and len(x) > 1 for _, feed in errors for x in feed):
        raise _does_not_run(exam, *errors[0]) from errors[0][0]
    exam.note(f"The built model does not train on a batch of 1, its only size: {errors[0][0]}")


def _does_not_run(exam: Exam, error: ChildError, feed: Feed, aim: Aim = ORDINARY) -> Failed:
    advice = f"\n{ALLOW_MORE_TIME}" if isinstance(error, ChildTimedOut) else ""
    message = f"The built model fails in a step of training: {error}"
    return FailedInTraining(f"{message}\n{exam.described(feed, aim)}{advice}", "build")


def _differs(exam: Exam, feed: Feed, problem: str, aim: Aim = ORDINARY) -> Failed:
    opening = "The built model matches the source in inference, but not in training."
    return _Differs(
        f"{opening}\n{problem}\n{exam.described(feed, aim)}",
        "build",
        None,
        problem.partition("\n")[0],
    )
