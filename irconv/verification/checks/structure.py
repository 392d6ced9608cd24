"""A model that was not built from the source, against the source's graph, part by part.

Outputs can agree where two models do not: no input may reach a clip, and a pool can shrink a
wrong border below the tolerance. Parts are paired by the values that they read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, provenance
from irconv.core.graph import attribute, kind, required
from irconv.verification import activations, metrics, tensor_similarity
from irconv.verification.activations import Activation
from irconv.verification.context import CheckFailed, Context
from irconv.verification.dataflow import NOISE
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.trials import Trial, is_floats
from irconv.verification.result import Inconclusive
from irconv.verification.workers import ChildError

APART = 1e-2  # inner tensors with a larger error differ by more than rounding
ALIKE, HALF_ALIKE = 1e-4, 1e-2  # the tolerance for two functions to count as equal
CLOSE_ENOUGH = f"If outputs that close will do, say so with --tolerance {dtypes.TOLERANCE:g}."

_RISING = np.concatenate([np.geomspace(1e-6, 1e3, 64), np.linspace(0, 8, 65)], dtype=np.float32)


class StructureDiffers(CheckFailed):
    """The outputs agree within the tolerance, and the graphs do not."""


@dataclass
class _Side:
    model: ir.Model

    def __post_init__(self) -> None:
        graph = self.model.graph
        found = activations.find(graph)
        self.activations: dict[str, list[Activation]] = {}  # by operand
        for item in found:
            self.activations.setdefault(str(item.operand.name), []).append(item)
        norms = (node for node in graph if kind(node).endswith(("Normalization", "Norm")))
        self.norms = {str(required(node).name): node for node in norms}
        values = [x.operand for x in found]
        values += [required(node) for node in self.norms.values()]
        results = [x.result for x in found]
        self.names = [str(x.name) for x in (*values, *results) if x.producer() is not None]
        self.tensors: Tensors = {}

    def operands(self) -> dict[str, np.ndarray]:
        names = (*self.activations, *self.norms)
        return {x: self.tensors[x] for x in names if is_floats(self.tensors.get(x))}

    def result(self, item: Activation) -> np.ndarray:
        """The activation's result in its operand's shape. A constant may have added axes."""
        x, y = (self.tensors[str(value.name)] for value in (item.operand, item.result))
        return y.reshape(x.shape)

    def idle_clips(self) -> dict[str, Activation]:
        """The activations, by operand, that do nothing on these inputs but clip others."""
        found: dict[str, Activation] = {}
        for name, x in self.operands().items():
            ramp = _ramp(x)
            for item in self.activations.get(name, ()):
                if np.array_equal(self.result(item), x):
                    y = activations.evaluated(item, self.model, ramp)
                    found |= {name: item} if _counterexample(ramp, y, ramp, ALIKE) else {}
        return found


def graphs_are_alike(context: Context) -> None:
    """Compare activation functions and epsilons, unless the user gave a loose tolerance."""
    comparator, graph = context.comparator, context.runner.graph()
    if graph is None or comparator.has_loose_tolerance or comparator.analysis.quantised:
        return
    own, other = _Side(context.reference.graph()), _Side(graph.model)
    if not (own.names or other.names):
        return
    is_half = bool(comparator.against_half or comparator.analysis.half)
    trial, is_off = (context.trials[0], False) if is_half else _worst_trial(context)
    try:
        own.tensors = context.reference.tensors(trial.feed, own.names)
        other.tensors = graph.tensors(trial.feed, other.names)
    except (ChildError, Inconclusive) as error:
        return context.note(f"The graphs could not be compared part by part: {error}")
    for problem in _differences(own, other, is_off, HALF_ALIKE if is_half else ALIKE):
        opening = f"The {context.runner.noun} differs from the source, though no output shows it"
        message = f"{opening} beyond the tolerance: {problem}.\n{CLOSE_ENOUGH}"
        raise StructureDiffers(message, "build", trial, problem)


def _worst_trial(context: Context) -> tuple[Trial, bool]:
    """The first-size trial with the largest error, and whether that exceeds rounding."""
    strict = replace(context.comparator, tolerance=NOISE)
    compared = {
        trial: [strict.on(trial).tensor(x, "output", got[x], trial.expected[x]) for x in got]
        for trial, got in context.outputs.items()
        if trial.shapes == context.trials[0].shapes and trial not in context.replayed
    }
    errors = {trial: max(x.error or 0.0 for x in items) for trial, items in compared.items()}
    trial = max(errors, key=errors.__getitem__, default=context.trials[0])
    faults = [item for item in compared.get(trial, ()) if item.problem and item.error]
    if faults and errors[trial] > 10 * NOISE and context.rounding.unexplained(trial, faults):
        return trial, True
    return context.trials[0], False


def _differences(own: _Side, other: _Side, is_off: bool, alike: float) -> Iterator[str]:
    """Unequal inner tensors count only if `is_off`, which says the outputs differ a little."""
    ours, theirs = own.operands(), other.operands()
    pairs = tensor_similarity.matches(ours, theirs)
    for name in filter(pairs.__contains__, ours):
        twin, perm = pairs[name]
        if (error := _error(ours[name], theirs[twin], perm)) > APART:
            if is_off:
                yield f"{name!r} has a relative error of {error:.2g}, which later layers shrink"
            continue
        if name in own.norms and twin in other.norms:
            a, b = (attribute(x, "epsilon", 1e-5) for x in (own.norms[name], other.norms[twin]))
            # A BatchNorm's epsilon can be moved into its variance.
            may_be_equal = kind(own.norms[name]) == "BatchNormalization" and not is_off
            if not (np.isclose(a, b, 10 * alike, 0) or may_be_equal):
                yield f"{_origin(other.norms[twin])} has epsilon {b:g}, expected {a:g}"
        ramp, theirs_here = _ramp(ours[name]), other.activations.get(twin, ())
        for f in own.activations.get(name, ()):
            # A test such as IsNaN may be an activation by itself here, and part of one there.
            rivals = [
                g for g in theirs_here if is_floats(other.result(g)) == is_floats(own.result(f))
            ]
            errors = {g: _error(own.result(f), other.result(g), perm) for g in rivals}
            paired = [g for g in errors if errors[g] <= APART or (is_off and len(errors) == 1)]
            if paired and str(f) not in map(str, paired):
                want = activations.evaluated(f, own.model, ramp)
                got = (activations.evaluated(g, other.model, ramp) for g in paired)
                if all(examples := [_counterexample(ramp, y, want, alike) for y in got]):
                    g = paired[0]
                    yield f"{_origin(g.nodes[0])} computes {g}, expected {f}; {examples[0]}"
    idle, its_idle = own.idle_clips(), other.idle_clips()
    if len(idle) > len(its_idle) and (lone := [x for x in idle if x not in pairs]):
        yield f"the source has {idle[lone[0]]} after {lone[0]!r}, and it has none"
    twins = {twin for twin, _ in pairs.values()}
    if len(its_idle) > len(idle) and (lone := [x for x in its_idle if x not in twins]):
        extra = its_idle[lone[0]]
        yield f"{_origin(extra.nodes[0])} computes {extra}, and the source has none"


def _ramp(seen: np.ndarray) -> np.ndarray:
    """Values to test a function on. They stay in [0, 1], or positive, if the tensor did."""
    if seen.min() < 0:
        return np.concatenate([_RISING, -_RISING])
    return _RISING[_RISING <= 1] if seen.max() <= 1 else _RISING


def _origin(node: ir.Node) -> str:
    return f"its {provenance.node_origin(node)}"


def _error(own: np.ndarray, other: np.ndarray, perm: tuple[int, ...]) -> float:
    got = other.transpose(perm).reshape(own.shape).astype(own.dtype)
    return metrics.difference(*metrics.unmasked(got, own), APART)[0] or 0.0


def _counterexample(
    x: np.ndarray, got: np.ndarray | None, want: np.ndarray | None, alike: float
) -> str | None:
    if want is None or got is None or not got.shape == want.shape == x.shape:
        return None
    want, got = want.astype(np.float64), got.astype(np.float64)
    differs = np.isfinite(want) & np.isfinite(got) & ~np.isclose(got, want, alike, alike / 10)
    if not differs.any():
        return None
    at = np.flatnonzero(differs)[np.argmin(np.abs(np.log(np.abs(x[differs]) + 1e-9)))]
    return f"for {x[at]:.6g} got {got[at]:.6g}, expected {want[at]:.6g}"
