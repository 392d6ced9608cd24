"""A model that was not built from the source, against the source's graph, part by part.

Outputs can agree where two models do not: no input may reach a clip, and a pool can shrink a
wrong border below the tolerance. Parts are paired by the values that they read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import attribute, kind, required
from irconv.verification import activations, likeness, measures
from irconv.verification.activations import Activation
from irconv.verification.exam import Exam, Failed
from irconv.verification.flow import NOISE
from irconv.verification.inputs.trials import Trial, is_floats
from irconv.verification.reference import Tensors
from irconv.verification.result import Undecided
from irconv.verification.workers import ChildError

APART = 1e-2  # the error from which two inner tensors differ by more than rounded weights do
CLOSE_ENOUGH = f"If outputs that close will do, say so with --tolerance {measures.TOLERANCE:g}."

_RISING = np.concatenate([np.geomspace(1e-6, 1e3, 64), np.linspace(0, 8, 65)], dtype=np.float32)
_RAMP = np.concatenate([_RISING, -_RISING])


class Unlike(Failed):
    """The outputs agree within the tolerance, and the graphs do not."""


@dataclass
class _Side:
    model: ir.Model

    def __post_init__(self) -> None:
        graph = self.model.graph
        self.activations = {str(x.operand.name): x for x in activations.find(graph)}
        norms = (node for node in graph if kind(node).endswith(("Normalization", "Norm")))
        self.norms = {str(required(node).name): node for node in norms}
        values = [x.operand for x in self.activations.values()]
        values += [required(node) for node in self.norms.values()]
        results = [x.result for x in self.activations.values()]
        self.names = [str(x.name) for x in (*values, *results) if x.producer() is not None]
        self.tensors: Tensors = {}

    def operands(self) -> dict[str, np.ndarray]:
        names = (*self.activations, *self.norms)
        return {x: self.tensors[x] for x in names if is_floats(self.tensors.get(x))}


def graphs_are_alike(exam: Exam) -> None:
    judge, graph = exam.judge, exam.runner.graph()
    is_rounded = judge.against_half or judge.survey.half or judge.survey.quantised
    if graph is None or judge.is_lenient or is_rounded:
        return
    own, other = _Side(exam.baseline.graph()), _Side(graph.model)
    if not (own.names and other.names):
        return
    trial, is_off = _most_telling(exam)
    try:
        own.tensors = exam.baseline.tensors(trial.feed, own.names)
        other.tensors = graph.tensors(trial.feed, other.names)
    except (ChildError, Undecided) as error:
        return exam.note(f"The graphs could not be compared part by part: {error}")
    for problem in _differences(own, other, is_off):
        raise Unlike(
            f"The {exam.runner.noun} differs from the source, though no output shows it beyond "
            f"the tolerance: {problem}.\n{CLOSE_ENOUGH}",
            "build",
            trial,
            problem,
        )


def _most_telling(exam: Exam) -> tuple[Trial, bool]:
    """Of the first size, the trial with the largest error, and whether that is beyond rounding."""
    strict = replace(exam.judge, tolerance=NOISE)
    compared = {
        trial: [strict.on(trial).tensor(x, "output", got[x], trial.expected[x]) for x in got]
        for trial, got in exam.outputs.items()
        if trial.shapes == exam.trials[0].shapes and trial not in exam.replayed
    }
    errors = {trial: max(x.error or 0.0 for x in items) for trial, items in compared.items()}
    trial = max(errors, key=errors.__getitem__, default=exam.trials[0])
    faults = [item for item in compared.get(trial, ()) if item.problem and item.error]
    if faults and errors[trial] > 10 * NOISE and exam.rounding.unexplained(trial, faults):
        return trial, True
    return exam.trials[0], False


def _differences(own: _Side, other: _Side, is_off: bool) -> Iterator[str]:
    """`is_off`: the outputs differ a little. Else unequal tensors are two ways to one result."""
    ours, theirs = own.operands(), other.operands()
    pairs = likeness.matches(ours, theirs)
    for name in filter(pairs.__contains__, ours):
        twin, perm = pairs[name]
        if (error := _error(ours[name], theirs[twin], perm)) > APART:
            if is_off:
                yield f"{name!r} is off by {error:.1e}, which the layers after it shrink"
            continue
        if name in own.norms and twin in other.norms:
            a, b = (attribute(x, "epsilon", 1e-5) for x in (own.norms[name], other.norms[twin]))
            # A BatchNorm's epsilon can be moved into its variance.
            may_be_equal = kind(own.norms[name]) == "BatchNormalization" and not is_off
            if not (np.isclose(a, b, 1e-3, 0) or may_be_equal):
                yield f"{_origin(other.norms[twin])} has the epsilon {b:g}, and the source's {a:g}"
        if name in own.activations and twin in other.activations:
            f, g = own.activations[name], other.activations[twin]
            results = own.tensors[str(f.result.name)], other.tensors[str(g.result.name)]
            ramp = _RISING if min(ours[name].min(), theirs[twin].min()) >= 0 else _RAMP
            is_paired = is_off or _error(*results, perm) <= APART
            if str(f) != str(g) and is_paired and (x := _parting(f, own, g, other, ramp)):
                yield f"{_origin(g.nodes[0])} computes {g}, and the source {f}, {x}"


def _origin(node: ir.Node) -> str:
    return f"its {provenance.node_origin(node)}"


def _error(own: np.ndarray, other: np.ndarray, perm: tuple[int, ...]) -> float:
    got = other.transpose(perm).reshape(own.shape).astype(own.dtype)
    return measures.difference(*measures.unmasked(got, own), APART)[0] or 0.0


def _parting(f: Activation, own: _Side, g: Activation, other: _Side, x: np.ndarray) -> str | None:
    want, got = activations.evaluated(f, own.model, x), activations.evaluated(g, other.model, x)
    if want is None or got is None or not got.shape == want.shape == x.shape:
        return None
    want, got = want.astype(np.float64), got.astype(np.float64)
    differs = np.isfinite(want) & np.isfinite(got) & ~np.isclose(got, want, 1e-4, 1e-5)
    if not differs.any():
        return None
    at = np.flatnonzero(differs)[np.argmin(np.abs(np.log(np.abs(x[differs]) + 1e-9)))]
    return f"which give {got[at]:.6g} and {want[at]:.6g} for {x[at]:.6g}"
