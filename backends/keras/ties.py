"""Makes each weight of the source exactly one variable, however often it is used.

A stock layer creates its own variables, so the model is printed again while two layers hold the
same weight. Such a weight becomes *standalone*: `weight()` holds it, and its layers are written as
operations. Keras cannot save a layer that two nested models share, so a standalone weight that both
read is *hoisted*: the outermost model holds it and passes it in.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.parameters import is_statistic
from irconv.core import axes, provenance, regrouping, weights
from irconv.core.errors import UnsupportedError
from irconv.core.graph import present, subgraphs, walk
from irconv.core.provenance import WeightOrigin
from irconv.core.training import Training

_VIEWS = "transpose", "reshape"


def views(weight: ir.Value) -> Sequence[tuple[str, Sequence]]:
    """The trailing transposes and reshapes among the steps that made a weight."""
    origin = weights.identity(weight)
    steps = origin.steps if isinstance(origin, WeightOrigin) else ()
    start = max((i + 1 for i, (step, _) in enumerate(steps) if step not in _VIEWS), default=0)
    return steps[start:]


def source(weight: ir.Value) -> object:
    """A key that is equal for all views of one weight."""
    origin = weights.identity(weight)
    if not isinstance(origin, WeightOrigin):
        return origin
    return dataclasses.replace(origin, steps=origin.steps[: len(origin.steps) - len(views(weight))])


def refusal(tied: Iterable[ir.Value]) -> UnsupportedError:
    """The error for tied weights that Keras cannot share."""
    origins = filter(None, map(provenance.weight_origin, tied))
    names = ", ".join(map(repr, dict.fromkeys(origin.name for origin in origins)))
    return UnsupportedError(
        f"The keras target cannot keep these weights tied: {names}.\n"
        "A recurrent layer's weights and BatchNorm's running statistics can be shared only by "
        "calls of one layer, within one branch or loop. Build without --trainable, or untie them."
    )


class Ties:
    """Tracks which weights are standalone or hoisted, across the attempts to print one model."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._standalone: dict[object, ir.Value] = {}  # each in the source's layout
        self._hoisted: set[object] = set()
        self._holders: list[Sequence[ir.Value]] = []
        self._has_changed = False

    def hold(self, held: Sequence[ir.Value]) -> None:
        """Record that one layer has a variable for each of these weights."""
        self._holders.append(held)

    def is_standalone(self, weight: ir.Value) -> bool:
        """Whether the weight must be a variable outside any stock layer."""
        return provenance.is_trained(weight) and source(weight) in self._standalone

    def make_standalone(self, weight: ir.Value) -> None:
        """Make the weight standalone from the next attempt on."""
        if not self.is_standalone(weight):
            self._standalone[source(weight)], self._has_changed = _in_source_layout(weight), True

    def base(self, weight: ir.Value) -> ir.Value:
        """The standalone weight, in the source's layout, of which this is a view."""
        return self._standalone[source(weight)]

    def hoisted(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """The hoisted weights that a nested model of these nodes needs as inputs."""
        if not self._hoisted:
            return []
        every = (
            n for node in nodes for n in (node, *(x for g in subgraphs(node) for x in walk(g)))
        )
        read = (source(v) for node in every for v in present(node) if provenance.is_trained(v))
        return [self._standalone[key] for key in dict.fromkeys(read) if key in self._hoisted]

    def settle(self) -> bool:
        """End an attempt, and return whether it stands. If not, the next has fewer duplicates."""
        holders = collections.defaultdict(list)
        for held in self._holders:
            for weight in filter(provenance.is_trained, held):
                holders[source(weight)].append((weight, held))
        were_standalone = set(self._standalone)
        for key, uses in holders.items():
            if len(uses) == 1:
                continue
            if key in self._hoisted:
                raise refusal([uses[0][0]])
            if key not in were_standalone:
                for weight in _to_make_standalone(uses):
                    self.make_standalone(weight)
            elif not self._has_changed:
                self._hoisted.add(key)
        stands = not self._has_changed and all(len(uses) == 1 for uses in holders.values())
        if stands:
            self._check_pieces([uses[0][0] for uses in holders.values()])
        self._holders, self._has_changed = [], False
        return stands

    def _check_pieces(self, held: Sequence[ir.Value]) -> None:
        """Refuse variables that overlap in part, as cut and joined recurrent weights may."""
        users = collections.defaultdict(list)
        for weight in held:
            origin = provenance.weight_origin(weight)
            assert origin is not None
            for name in {part.name for part in origin.sources()}:
                users[name].append((weight, origin))
        for name, pieces in users.items():
            if pieces[1:] and self._overlap(name, [origin for _, origin in pieces]):
                raise refusal(weight for weight, _ in pieces)

    def _overlap(self, name: str, origins: Sequence[WeightOrigin]) -> bool:
        if any(step == "compute" for origin in origins for step, _ in origin.steps):
            return False  # verification finds these, which cannot be traced
        shapes = {
            p.name: self._training.weights[p.name].shape for o in origins for p in o.sources()
        }
        labels = {other: np.full(shape, np.nan) for other, shape in shapes.items()}
        labels[name] = np.arange(math.prod(shapes[name])).reshape(shapes[name])
        terms = [*origins, *(x for origin in origins for step, x in origin.steps if step == "add")]
        found = np.concatenate([regrouping.replay(term, labels).ravel() for term in terms])
        found = found[~np.isnan(found)]
        return len(np.unique(found)) < len(found)


def _to_make_standalone(uses: Sequence[tuple[ir.Value, Sequence[ir.Value]]]) -> list[ir.Value]:
    """The weights to make standalone. Without their biases, layers may become one shared layer."""
    weight = uses[0][0]
    common = set.intersection(*({*map(weights.identity, held)} for _, held in uses))
    is_kernel = all(own is held[0] for own, held in uses)
    if weights.identity(weight) not in common or not (is_kernel or is_statistic(weight)):
        return [weight]
    others = (x for _, held in uses for x in held if weights.identity(x) not in common)
    return [x for x in others if provenance.is_trained(x) and not is_statistic(x)] or [weight]


def _in_source_layout(weight: ir.Value) -> ir.Value:
    for step, detail in reversed(views(weight)):
        if step == "transpose":
            weight = weights.transpose(weight, axes.inverse(detail))
        else:
            weight = weights.reshape(weight, detail[0])
    return weight
