"""The verdict on the written file: its model's outputs against the source's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from irconv.core.receiver import DoesNotRun
from irconv.matching.calling import Calling
from irconv.matching.result import TransferReport
from irconv.matching.running import Expected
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
        shapes = expected.shapes(number)
        if isinstance(outputs, DoesNotRun):
            if shapes == expected.shapes(0):  # only another size may be refused
                return number, f"with the file loaded it fails: {outputs}"
            report.notes.append(
                f"Not compared at {sizes(shapes)}, where your model fails: {outputs}"
            )
            continue
        if len(outputs) != len(names):
            return (
                number,
                f"it has {len(outputs)} outputs, and the source {len(names)} ({', '.join(names)})",
            )
        report.input_shapes.append(shapes)
        if any("float16" in item.dtype.name for item in outputs):
            judge = dataclasses.replace(judge, against_half=True)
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
    if expected.original is not None and not judge.against_half:
        everything = [
            runs.get(number, trial.expected) for number, trial in enumerate(expected.trials)
        ]
        for number, items in enumerate(expected.original.compare(everything)):
            compared.get(number, []).extend(items)
    else:
        report.references = expected.references[:1]
    measured = [item for items in compared.values() for item in items]
    report.max_error = max(item.error or 0.0 for item in measured)
    report.tolerance = max(item.tolerance or 0.0 for item in measured)
    for number, items in compared.items():
        if fault := next((item for item in items if item.problem), None):
            return number, f"in the output {fault.name!r}, {fault.problem}"
    return None


def silent_output(expected: Expected, results: Results, saw_inside: bool) -> str | None:
    """An output on which any two models would agree, unless the layers before it were compared."""
    pairs = zip(expected.trials, results, strict=True)
    trials = [trial for trial, outputs in pairs if not isinstance(outputs, DoesNotRun)]
    for output in expected.survey.outputs:
        has_any = any(has_numbers(trial.expected[output.name]) for trial in trials)
        names = output.name, *(output.probes if saw_inside else ())
        tells = any(is_telling(trials, name) for name in names)
        if not has_any or (output.varies and not tells):
            return output.name
    return None


def sizes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
