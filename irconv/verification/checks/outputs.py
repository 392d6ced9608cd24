"""Compares outputs with those of a model that gives no inner tensors, and so cannot replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from irconv.verification import draws, measures
from irconv.verification.exam import Exam
from irconv.verification.inputs.trials import Trial
from irconv.verification.measures import QUANTISED_TOLERANCE
from irconv.verification.reference import Tensors
from irconv.verification.result import Comparison, Undecided
from irconv.verification.workers import ChildError


def compare(exam: Exam, trial: Trial, got: Tensors, want: Tensors) -> list[Comparison]:
    """All but the random ones."""
    judge, items = exam.judge.on(trial), []
    for name in exam.baseline.outputs:
        a, b = got[name], want[name]
        if name in judge.survey.drawn or judge.is_out_of_range(name, a, b):
            continue
        if name not in judge.survey.quantised or judge.tolerance is not None or measures.form(a, b):
            items.append(judge.tensor(name, "output", a, b))
        elif trial.aim.sort != "values":  # those may leave so few steps that one is too many
            loose = replace(judge, tolerance=QUANTISED_TOLERANCE)
            items.append(loose.tensor(name, "output", a.astype(np.float64), b.astype(np.float64)))
            exam.note(
                f"Where roundings cannot be replayed, quantised outputs are held to "
                f"{QUANTISED_TOLERANCE:g}."
            )
    return items


def compare_random(exam: Exam, trial: Trial, sample: Tensors) -> list[Comparison]:
    """The random ones, each against many runs of the graph."""
    baseline, tolerance = exam.baseline, exam.judge.tolerance or measures.TOLERANCE

    def compared(name: str) -> Comparison:
        def draw() -> Any:
            return baseline.runtime.run(baseline.program, baseline.named(trial.feed))[name]

        try:
            return Comparison(name, "output", problem=draws.problem(sample[name], draw, tolerance))
        except ChildError as error:
            raise Undecided(f"The source does not run on every random draw: {error}") from error

    names = [name for name in baseline.outputs if name in exam.judge.survey.drawn]
    if trial.shapes != exam.trials[0].shapes:
        return []
    judge = exam.judge.on(trial)
    return [compared(x) for x in names if not judge.is_out_of_range(x, sample[x], sample[x])]
