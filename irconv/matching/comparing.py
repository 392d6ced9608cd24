"""The verdict on the written file: its model's outputs against the source's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from irconv.core.receiver import DoesNotRun
from irconv.matching.calling import Calling
from irconv.matching.result import TransferReport
from irconv.matching.running import Expected
from irconv.verification import measures
from irconv.verification.result import Comparison
from irconv.verification.trials import has_numbers, is_telling

Results = Sequence[list[np.ndarray] | DoesNotRun]


def first_mismatch(
    results: Results, expected: Expected, calling: Calling, report: TransferReport
) -> tuple[int, str] | None:
    """The number of the first trial that fails, and how. The report gets what was measured."""
    names = [output.name for output in expected.survey.outputs]
    runs: dict[int, dict[str, np.ndarray]] = {}
    judge = expected.judge
    for number, (trial, outputs) in enumerate(zip(expected.trials, results, strict=True)):
        shapes = {x.label: list(a.shape) for x, a in zip(expected.inputs, trial.feed, strict=True)}
        if isinstance(outputs, DoesNotRun):
            if not number:
                return number, f"with the file loaded it raises {outputs}"
            report.notes.append(
                f"Not compared at {sizes(shapes)}, where your model raises {outputs}"
            )
            continue
        if len(outputs) != len(names):
            return (
                number,
                f"it has {len(outputs)} outputs, and the source {len(names)} ({', '.join(names)})",
            )
        report.input_shapes.append(shapes)
        if judge.tolerance is None and any("float16" in item.dtype.name for item in outputs):
            judge = dataclasses.replace(judge, tolerance=measures.HALF_TOLERANCE)
        runs[number] = {
            name: calling.restored(index, outputs[index], trial.expected[name])
            for index, name in enumerate(names)
        }

    compared = {
        number: [
            judge.tensor(n, "output", got[n], expected.trials[number].expected[n]) for n in names
        ]
        for number, got in runs.items()
    }
    if expected.original is not None and judge is expected.judge:
        everything = [
            runs.get(number, trial.expected) for number, trial in enumerate(expected.trials)
        ]
        for number, items in enumerate(expected.original.compare(everything)):
            compared.get(number, []).extend(items)
    record(report, [item for items in compared.values() for item in items])
    faults = (
        (number, item) for number, items in compared.items() for item in items if item.problem
    )
    number, item = next(faults, (0, None))
    return item and (number, f"in the output {item.name!r}, {item.problem}")


def record(report: TransferReport, items: Sequence[Comparison]) -> None:
    report.max_error = max((item.error or 0.0 for item in items), default=0.0)
    report.tolerance = max((item.tolerance or 0.0 for item in items), default=measures.TOLERANCE)


def silent_output(expected: Expected) -> str | None:
    """An output on which any two models would agree, and the tensors before it too."""
    for output in expected.survey.outputs:
        has_any = any(has_numbers(trial.expected[output.name]) for trial in expected.trials)
        tells = any(is_telling(expected.trials, name) for name in (output.name, *output.probes))
        if not has_any or (output.varies and not tells):
            return output.name
    return None


def sizes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
