"""Compares outputs with those of a model that gives no inner tensors, and so cannot replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.verification import draws, metrics
from irconv.verification.context import Context
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.metrics import QUANTISED_TOLERANCE
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.workers import ChildError


def compare(context: Context, trial: Trial, got: Tensors, want: Tensors) -> list[Comparison]:
    """All but the random ones."""
    comparator, items = context.comparator.on(trial), []
    for name in context.reference.outputs:
        a, b = got[name], want[name]
        if name in comparator.analysis.drawn or comparator.is_out_of_range(name, a, b):
            continue
        if (
            name not in comparator.analysis.quantised
            or comparator.tolerance is not None
            or metrics.type_problem(a, b)
        ):
            items.append(comparator.tensor(name, "output", a, b))
        elif (
            trial.purpose.category != "values"
        ):  # those may leave so few steps that one is too many
            loose = replace(comparator, tolerance=QUANTISED_TOLERANCE)
            items.append(loose.tensor(name, "output", a.astype(np.float64), b.astype(np.float64)))
            context.note(
                f"Where roundings cannot be replayed, quantised outputs are held to "
                f"{QUANTISED_TOLERANCE:g}."
            )
    return items


def compare_random(context: Context, trial: Trial, sample: Tensors) -> list[Comparison]:
    """The random ones, each against many runs of the graph."""
    reference, tolerance = context.reference, context.comparator.tolerance or dtypes.TOLERANCE

    def compared(name: str) -> Comparison:
        def draw() -> Any:
            return reference.runtime.run(reference.program, reference.named(trial.feed))[name]

        try:
            return Comparison(name, "output", problem=draws.problem(sample[name], draw, tolerance))
        except ChildError as error:
            raise Inconclusive(f"The source does not run on every random draw: {error}") from error

    names = [name for name in reference.outputs if name in context.comparator.analysis.drawn]
    if trial.shapes != context.trials[0].shapes:
        return []
    comparator = context.comparator.on(trial)
    return [compared(x) for x in names if not comparator.is_out_of_range(x, sample[x], sample[x])]
