"""Says why two models differ, once the numbers have shown that they do.

The filled graph and the source's run on the same inputs. A pair of layers is at fault where the
error jumps. If it has jumped at their inputs already, the operators before them are compared.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

from irconv.matching import settings
from irconv.matching.advice import Advice, size_of
from irconv.matching.inner_tensors import InnerTensors
from irconv.matching.layers import PORT, RECURRENT, SCALE, Layer
from irconv.matching.match import Match
from irconv.matching.op_diff import OpDiff
from irconv.matching.result import Difference

NOISE, HALF_NOISE = 2e-5, 1e-2  # the error of rounding alone
_JUMP = 20  # a correct layer may also amplify the error, by up to this factor
_TOO_FAR = 0.03  # after such an error nothing can be told from the numbers


def explain(
    match: Match, inner: InnerTensors, parameters: Collection[str], advice: Advice, noise: float
) -> list[Difference]:
    """The differences between the two models, in dataflow order."""
    return _merged(_Explainer(match, inner, advice, noise).differences(parameters))


def other_epsilons(match: Match, advice: Advice) -> list[Difference]:
    """The epsilons that differ. They count even where the outputs do not show them."""
    pairs = (pair for pair in match.pairing.partners.items() if pair[0].family == SCALE)
    found = (item for pair in pairs for item in _of_settings(*pair, advice))
    return _merged(item for item in found if item.setting == "epsilon")


def _merged(found: Iterable[Difference]) -> list[Difference]:
    """Layers that differ in the same way are named together."""
    firsts: dict[tuple[str, str], Difference] = {}
    for item in found:
        first = firsts.setdefault((item.setting, item.message), item)
        first.layers.extend(name for name in item.layers if name not in first.layers)
    return list(firsts.values())


def _of_settings(ours: Layer, theirs: Layer, advice: Advice) -> list[Difference]:
    assert ours.node is not None and theirs.node is not None
    kinds = {"rms" if "rms" in layer.kind.lower() else layer.kind for layer in (ours, theirs)}
    if ours.family == SCALE and ours.is_stock and theirs.is_stock and len(kinds) > 1:
        own, other = advice.operator(ours.node), advice.operator(theirs.node, theirs.epsilon)
        message = f"got the normalisation {own}, expected {other}. Use that."
        return [Difference([ours.name], "normalisation", message)]
    own_settings, wanted = settings.of_layer(ours), settings.of_layer(theirs)
    return advice.differences(ours.name, own_settings, wanted, theirs.node)


class _Explainer:
    def __init__(self, match: Match, inner: InnerTensors, advice: Advice, noise: float) -> None:
        self._match, self._inner, self._advice, self._noise = match, inner, advice, noise
        self._pairing = pairing = match.pairing
        self._counterparts = {b: a for a, b in (pairing.partners | pairing.wrong_shapes).items()}
        # An unpaired minor layer, such as a PReLU for a ReLU, is reported as an operator.
        self._minor = {x for x in (*pairing.extra, *pairing.missing) if not x.is_stock}
        bounds = [x for x in (*match.ours, *match.theirs) if x not in self._minor]
        self._op_diff = OpDiff(match, bounds, inner, advice)
        self._errors: dict[Layer, float] = {}

    def differences(self, parameters: Collection[str]) -> Iterator[Difference]:
        pairing, named = self._pairing, set()
        missing = [(self._before(layer), layer) for layer in pairing.missing if layer.is_stock]
        for layer in self._match.ours:
            self._errors[layer] = math.inf
            if layer in pairing.partners:
                yield from self._of_pair(layer, pairing.partners[layer])
            elif layer in pairing.wrong_shapes:
                named.update(layer.weights)
                yield self._wrong_shape(layer, pairing.wrong_shapes[layer])
            elif layer.is_stock:
                named.update(layer.weights)
                fact = f"the source has no {self._advice.layer(layer)} here"
                yield Difference([layer.name], "extra layer", f"{fact}. Remove this extra layer.")
            for absent in (item for before, item in missing if before is layer):
                fact = f"the source has {self._advice.layer(absent)}, named {absent.name}"
                message = f"a layer is missing after it: {fact}. Add it."
                yield Difference([layer.name], "missing layer", message)
        yield from self._of_weights(set(parameters) & self._match.read - named)

    def _of_weights(self, needed: Collection[str]) -> Iterator[Difference]:
        filling = self._match.filling
        if filling.conflicts:
            sources = next(iter(filling.conflicts.values()))
            fact = f"shared by layers that differ in the source, as {' and '.join(sources)} do"
            change = "Check which input goes through which layer, or stop sharing."
            yield Difference(list(filling.conflicts), "sharing", f"{fact}. {change}")
        for name, given in filling.given.items():
            if name in needed and not given.any():
                message = "it gets no value, since the source has no weight there. Remove it."
                yield Difference([name], "no value", message)
            elif name in needed and not given.all():
                sources = list(filling.origins[name].sources)
                shapes = (
                    f"{x} {getattr(self._match.source.stored.get(x), 'shape', '')}" for x in sources
                )
                fact = f"its shape is {given.shape}, and {', '.join(shapes)} fills only a part"
                yield Difference([name], "shape", f"{fact}. Give it the source's size.")

    def _parents(self, layer: Layer) -> dict[Layer, int]:
        """The layer's parents, each with its offset in the concatenated input."""
        found: dict[Layer, int] = {}
        for parent, path in layer.parents.items():
            behind = self._parents(parent) if parent in self._minor else {parent: 0}
            found |= {item: offset + path.offset for item, offset in behind.items()}
        return found

    def _before(self, theirs: Layer) -> Layer:
        """The user's layer that the source's would follow."""
        while theirs not in self._counterparts and theirs.parents:
            theirs = max(theirs.parents, key=self._match.theirs.index)
        return self._counterparts.get(theirs, self._match.ours[0])

    def _wrong_shape(self, ours: Layer, theirs: Layer) -> Difference:
        if ours.family != theirs.family:
            fact = f"got {self._advice.layer(ours)}, expected {self._advice.layer(theirs)}"
            return Difference([ours.name], "layer", f"{fact}. Use that.")
        fact = f"got a layer {size_of(ours)}, expected one {size_of(theirs)}"
        return Difference([ours.name], "shape", f"{fact}. Give it that shape.")

    def _of_pair(self, ours: Layer, theirs: Layer) -> Iterator[Difference]:
        results = ([*layer.outputs, layer.input][0] for layer in (ours, theirs))
        self._errors[ours] = error = self._inner.error(*results)
        stated = self._missing_roles(ours)
        if ours.kind != PORT and error > self._noise:
            stated += _of_settings(ours, theirs, self._advice)
        parents = self._parents(ours)
        before = max(map(self._errors.__getitem__, parents), default=math.inf)
        is_after_gap = not self._parents(theirs).keys() <= self._counterparts.keys()
        has_conflict = not self._match.filling.conflicts.keys().isdisjoint(ours.weights)
        limit = max(self._noise, _JUMP * before)
        if before < _TOO_FAR and error > limit and not (is_after_gap or has_conflict):
            if self._inner.error(ours.input, theirs.input) > limit:
                last = max(parents, key=self._match.ours.index)
                operators = self._op_diff.differences(last, ours, theirs, limit)
                yield from (
                    self._of_wiring(ours, theirs) or operators or [self._arrangement(ours, theirs)]
                )
            elif not stated:
                yield from self._of_wiring(ours, theirs) or [self._arrangement(ours, theirs)]
        yield from stated

    def _missing_roles(self, ours: Layer) -> list[Difference]:
        roles = (role for layer, role, _ in self._match.filling.missing_roles if layer is ours)
        return [
            Difference([ours.name], role, f"it has no {role}, and the source's layer has. {change}")
            for role in dict.fromkeys(roles)
            if role != "recurrent bias" and (change := self._advice.weight(ours, role))
        ]

    def _of_wiring(self, ours: Layer, theirs: Layer) -> list[Difference]:
        own = self._parents(ours)
        wanted = {self._counterparts[x]: offset for x, offset in self._parents(theirs).items()}
        if own.keys() != wanted.keys() and ours.kind == PORT:
            made = ", ".join(x.name for x in self._match.ours if x in wanted)
            message = f"in this place the source returns what {made} gives. Use the source's order."
            return [Difference([ours.name], "order", message)]
        if own.keys() != wanted.keys():
            changes = [
                f"{verb} {', '.join(x.name for x in self._match.ours if x in layers)}"
                for verb, layers in (
                    ("Also give it", wanted.keys() - own.keys()),
                    ("Do not give it", own.keys() - wanted.keys()),
                )
                if layers
            ]
            message = f"it is wired to other layers than in the source. {'. '.join(changes)}."
            return [Difference([ours.name], "wiring", message)]
        orders = [sorted(own, key=side.__getitem__) for side in (own, wanted)]
        if orders[0] == orders[1]:
            return []
        yours, right = (", ".join(layer.name for layer in order) for order in orders)
        message = f"its input is concatenated in the order {yours}. Use the source's: {right}."
        return [Difference([ours.name], "order", message)]

    def _arrangement(self, ours: Layer, theirs: Layer) -> Difference:
        fact = "its input is arranged in another way"
        shapes = [
            self._inner.shape(x) for x in (ours.input, theirs.input) if x and x in self._inner
        ]
        if len(set(shapes)) > 1:
            fact += f": got shape {shapes[0]}, expected {shapes[1]}"
        suspects = "reshapes, permutes and slices before it"
        if ours.family in RECURRENT:
            suspects = "direction and batch_first"
        return Difference([ours.name], "arrangement", f"{fact}. Check the {suspects}.")
