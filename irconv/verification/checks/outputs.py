"""Compares outputs with those of a model that gives no inner tensors, and so cannot replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.verification import metrics
from irconv.verification.comparator import with_problem
from irconv.verification.context import Context
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.workers import ChildError


def compare(context: Context, trial: Trial, got: Tensors, want: Tensors) -> list[Comparison]:
    """Compare the outputs that do not depend on random numbers."""
    comparator, analysis, items = context.comparator.on(trial), context.comparator.analysis, []
    for name in context.reference.outputs:
        a, b = got[name], want[name]
        if name in analysis.drawn or comparator.is_out_of_range(name, a, b):
            continue
        is_quantised = name in analysis.quantised and comparator.tolerance is None
        if not is_quantised or metrics.type_problem(a, b):
            items.append(comparator.tensor(name, "output", a, b))
        elif trial.purpose.category != "values":  # there, one step may be a large part of a value
            loose = replace(comparator, tolerance=metrics.QUANTISED_TOLERANCE)
            items.append(loose.tensor(name, "output", a.astype(np.float64), b.astype(np.float64)))
            context.note(f"Without a replay, quantised outputs are held to {loose.tolerance:g}.")
    return items


def compare_random(context: Context, trial: Trial, sample: Tensors) -> list[Comparison]:
    """Compare each random output with many runs of the graph."""
    reference, tolerance = context.reference, context.comparator.tolerance or dtypes.TOLERANCE

    def compared(name: str) -> Comparison:
        def draw() -> Any:
            return reference.runtime.run(reference.program, reference.named(trial.feed))[name]

        try:
            problem = metrics.sample_problem(sample[name], draw, tolerance)
        except ChildError as error:
            raise Inconclusive(f"The source does not run on every random draw: {error}") from error
        return with_problem(name, "output", problem, sample[name], trial.expected[name])

    names = [name for name in reference.outputs if name in context.comparator.analysis.drawn]
    if trial.shapes != context.trials[0].shapes:
        return []
    comparator = context.comparator.on(trial)
    return [compared(x) for x in names if not comparator.is_out_of_range(x, sample[x], sample[x])]
