"""Makes each weight of the source one variable, wherever it is used.

A stock layer makes its own variables. So the model is printed, and printed again while some weight
has two holders. Such a weight becomes *loose*: `weight()` holds it, and the layers that read it are
spelled out. Keras cannot save a layer that two nested models share, so a loose weight that they
both read is *hoisted*: the outermost model holds it, and passes it in.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes, provenance, regrouping, weights
from irconv.core.errors import UnsupportedError
from irconv.core.graph import present, subgraphs, walk
from irconv.core.ops.operators import plain_kind
from irconv.core.provenance import WeightOrigin
from irconv.core.training import Training

_VIEWS = "transpose", "reshape"


def views(weight: ir.Value) -> Sequence[tuple[str, Sequence]]:
    """The last steps of a weight that only show the same elements in another form."""
    origin = weights.identity(weight)
    steps = origin.steps if isinstance(origin, WeightOrigin) else ()
    start = max((i + 1 for i, (step, _) in enumerate(steps) if step not in _VIEWS), default=0)
    return steps[start:]


def source(weight: ir.Value) -> object:
    """Equal for all views of one weight."""
    origin = weights.identity(weight)
    if not isinstance(origin, WeightOrigin):
        return origin
    return dataclasses.replace(origin, steps=origin.steps[: len(origin.steps) - len(views(weight))])


def refusal(tied: Iterable[ir.Value]) -> UnsupportedError:
    origins = filter(None, map(provenance.weight_origin, tied))
    names = ", ".join(map(repr, dict.fromkeys(origin.name for origin in origins)))
    return UnsupportedError(
        f"The keras target cannot keep these weights tied: {names}.\n"
        "A recurrent layer's weights and BatchNorm's running statistics can be shared only by "
        "calls of one layer, within one branch or loop. Build without --trainable, or untie them."
    )


class Ties:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._loose: dict[object, ir.Value] = {}  # each in the source's form
        self._hoisted: set[object] = set()
        self._holders: list[Sequence[ir.Value]] = []
        self._has_changed = False

    def hold(self, held: Sequence[ir.Value]) -> None:
        """Note that one layer has a variable for each of these."""
        self._holders.append(held)

    def is_loose(self, weight: ir.Value) -> bool:
        return provenance.is_trained(weight) and source(weight) in self._loose

    def loosen(self, weight: ir.Value) -> None:
        if not self.is_loose(weight):
            self._loose[source(weight)], self._has_changed = _undone(weight), True

    def base(self, weight: ir.Value) -> ir.Value:
        """The loose weight of which this is a view."""
        return self._loose[source(weight)]

    def hoisted(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """What a nested model of these nodes must be given."""
        if not self._hoisted:
            return []
        every = (
            n for node in nodes for n in (node, *(x for g in subgraphs(node) for x in walk(g)))
        )
        read = (source(v) for node in every for v in present(node) if provenance.is_trained(v))
        return [self._loose[key] for key in dict.fromkeys(read) if key in self._hoisted]

    def settle(self) -> bool:
        """After a printing: whether it stands. If not, the next one has fewer holders."""
        holders = collections.defaultdict(list)
        for held in self._holders:
            for weight in filter(provenance.is_trained, held):
                holders[source(weight)].append((weight, held))
        were_loose = set(self._loose)
        for key, uses in holders.items():
            if len(uses) == 1:
                continue
            if key in self._hoisted:
                raise refusal([uses[0][0]])
            if key not in were_loose:
                for weight in _to_loosen(uses):
                    self.loosen(weight)
            elif not self._has_changed:
                self._hoisted.add(key)
        stands = not self._has_changed and all(len(uses) == 1 for uses in holders.values())
        if stands:
            self._check_pieces([uses[0][0] for uses in holders.values()])
        self._holders, self._has_changed = [], False
        return stands

    def _check_pieces(self, held: Sequence[ir.Value]) -> None:
        """Recurrent weights are cut and joined, so two variables may overlap in part."""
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


def _to_loosen(uses: Sequence[tuple[ir.Value, Sequence[ir.Value]]]) -> list[ir.Value]:
    """Layers that share a kernel or statistics may become one, once their biases are apart."""
    weight = uses[0][0]
    common = set.intersection(*({*map(weights.identity, held)} for _, held in uses))
    is_kernel = all(own is held[0] for own, held in uses)
    if weights.identity(weight) not in common or not (is_kernel or _is_statistic(weight)):
        return [weight]
    others = (x for _, held in uses for x in held if weights.identity(x) not in common)
    return [x for x in others if provenance.is_trained(x) and not _is_statistic(x)] or [weight]


def _is_statistic(weight: ir.Value) -> bool:
    return any(plain_kind(node) == "BatchNormalization" and i > 2 for node, i in weight.uses())


def _undone(weight: ir.Value) -> ir.Value:
    for step, detail in reversed(views(weight)):
        if step == "transpose":
            weight = weights.transpose(weight, axes.inverse(detail))
        else:
            weight = weights.reshape(weight, detail[0])
    return weight
