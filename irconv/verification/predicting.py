"""A Keras model once more, in `predict`: there the back end's optimiser may rewrite it wrongly."""

from __future__ import annotations

from irconv.verification import verdict
from irconv.verification.built import Built
from irconv.verification.comparer import Comparer
from irconv.verification.judge import Judge
from irconv.verification.result import Undecided, Verification
from irconv.verification.trials import Trial
from irconv.verification.workers import ChildError

_ADVICE = (
    "It matches when called as model(x), so the optimiser of Keras's back end changes it. "
    "Please report this. The files are safe to use with model.run_eagerly = True."
)


def check(
    report: Verification, files: Built, trials: list[Trial], judge: Judge, comparer: Comparer
) -> None:
    """Add to the report of files that have passed in a plain call."""
    survey, predicting = judge.survey, files.in_predict()
    try:
        predicting.load(())
        compared = [judge.results(predicting.run(trial.feed), trial.expected) for trial in trials]
    except ChildError as error:
        cause = str(error).partition("\n")[0]
        report.notes.append(f"Call the model as model(x), since predict fails: {cause}")
        return
    faulty = {item.name for run in compared for item in run if item.problem}
    # A replay would need inner tensors.
    if unsure := faulty & (survey.drawn | survey.quantised | survey.chosen):
        report.notes.append(
            f"Not checked in predict, where ties, rounding or chance change them: "
            f"{verdict.listed(sorted(unsure))}."
        )
        compared = [[item for item in run if item.name not in unsure] for run in compared]
    if faulty - unsure:
        try:
            comparer.excuse_noise(predicting, trials, compared)
        except Undecided as error:
            report.notes.append(str(error).partition("\n")[0])
            return
    if any(compared):
        again = Verification("failed", data=report.data, input_shapes=report.input_shapes)
        verdict.conclude(again, survey, trials, compared, predicting)
        verdict.add_rerun(report, again, _ADVICE)
