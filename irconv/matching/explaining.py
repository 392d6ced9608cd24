"""Says why two models differ, once the numbers have shown that they do.

The filled graph and the source's run on the same inputs. A pair of layers is at fault where the
error jumps. If it has jumped at their inputs already, the operators before them are compared.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core import families, provenance
from irconv.core.graph import is_constant, is_float, kind, present
from irconv.matching import movement, settings
from irconv.matching.advice import Advice, shown, size_of
from irconv.matching.inner_tensors import Inner
from irconv.matching.layers import PORT, RECURRENT, SCALE, Layer
from irconv.matching.matched import Matched
from irconv.matching.result import Difference

NOISE, HALF_NOISE = 2e-5, 1e-2  # the error of rounding alone
_JUMP = 20  # times the error before, which a layer that is right may also make grow
_TOO_FAR = 0.03  # after such an error nothing can be told from the numbers
_ACTIVATIONS = families.UNARY | {"Clip", "LogSoftmax", "PRelu", "Softmax"}
_NO_VALUE = (
    "it gets no value: no layer of the source is in its place. If the model computes with it "
    "before use, as weight normalisation does, transfer into the model without that.",
    "a part of it gets no value, since the source has fewer rows. Give it the source's size.",
)


@dataclass(frozen=True)
class Finding:
    layer: str
    setting: str
    message: str


def explain(
    matched: Matched, inner: Inner, parameters: Collection[str], framework: str, noise: float
) -> list[Difference]:
    """In the order of the dataflow. Layers that differ in the same way are named together."""
    layers: dict[tuple[str, str], dict[str, None]] = {}
    for finding in _Explainer(matched, inner, Advice(framework), noise).findings(parameters):
        layers.setdefault((finding.setting, finding.message), {})[finding.layer] = None
    return [Difference(list(names), *key) for key, names in layers.items()]


def differing_settings(ours: Layer, theirs: Layer, advice: Advice) -> Iterator[Finding]:
    assert ours.node is not None and theirs.node is not None
    if (
        ours.family == SCALE
        and ours.is_stock
        and theirs.is_stock
        and not _is_same_norm(ours, theirs)
    ):
        own, other = advice.operator(ours.node), advice.operator(theirs.node)
        yield Finding(
            ours.name, "normalisation", f"it is a {own}. Use a {other}, as the source does."
        )
    else:
        yield from _of_nodes(ours.name, ours.node, theirs.node, advice)


def _is_same_norm(ours: Layer, theirs: Layer) -> bool:
    return ours.kind == theirs.kind or all("rms" in x.kind.lower() for x in (ours, theirs))


def _of_nodes(name: str, ours: ir.Node, theirs: ir.Node, advice: Advice) -> Iterator[Finding]:
    for setting, (own, wanted) in settings.differences(ours, theirs).items():
        fact = f"{setting} is {shown(setting, own)}, and in the source {shown(setting, wanted)}"
        yield Finding(name, setting, f"{fact}. {advice.change(setting, wanted, theirs)}")


class _Explainer:
    def __init__(self, matched: Matched, inner: Inner, advice: Advice, noise: float) -> None:
        self._matched, self._inner, self._advice, self._noise = matched, inner, advice, noise
        self._pairing = pairing = matched.pairing
        self._counterparts = {b: a for a, b in (pairing.partners | pairing.misfits).items()}
        self._errors: dict[Layer, float] = {}
        self._results = {y for layer in (*matched.ours, *matched.theirs) for y in layer.outputs}

    def findings(self, parameters: Collection[str]) -> Iterator[Finding]:
        pairing, filling = self._pairing, self._matched.filling
        missing = [(self._before(layer), layer) for layer in pairing.missing if layer.is_stock]
        named = set()
        for layer in self._matched.ours:
            self._errors[layer] = math.inf
            if layer in pairing.partners:
                yield from self._of_pair(layer, pairing.partners[layer])
            elif layer in pairing.misfits:
                named.update(layer.weights)
                yield self._misfit(layer, pairing.misfits[layer])
            elif layer.kind != PORT and not set(parameters).isdisjoint(layer.weights):
                named.update(layer.weights)
                what = self._advice.layer(layer)
                yield Finding(
                    layer.name,
                    "extra layer",
                    f"the source has no {what} here. Remove this extra layer.",
                )
            for absent in (item for before, item in missing if before is layer):
                what = f"the source has {absent.name}, a {self._advice.layer(absent)}"
                yield Finding(
                    layer.name, "missing layer", f"a layer is missing after it: {what}. Add it."
                )
        for name, sources in filling.clashes.items():
            fact = f"several layers share it, where the source has {' and '.join(sources)}"
            yield Finding(
                name,
                "sharing",
                f"{fact}. Check which input goes through which layer, or stop sharing it.",
            )
        for name, given in filling.given.items():
            if name in parameters and name in self._matched.read - named and not given.all():
                yield Finding(name, "no value", _NO_VALUE[bool(given.any())])

    def _before(self, theirs: Layer) -> Layer:
        """The user's layer that the source's would follow."""
        while theirs not in self._counterparts and theirs.parents:
            theirs = max(theirs.parents, key=self._matched.theirs.index)
        return self._counterparts.get(theirs, self._matched.ours[0])

    def _misfit(self, ours: Layer, theirs: Layer) -> Finding:
        own, other = size_of(ours), size_of(theirs)
        if ours.family != theirs.family:
            own, other = self._advice.layer(ours), self._advice.layer(theirs)
        fact = f"it is a layer {own}, and the source's {theirs.name} one {other}"
        return Finding(ours.name, "shape", f"{fact}. Give it that shape.")

    def _of_pair(self, ours: Layer, theirs: Layer) -> Iterator[Finding]:
        results = [[*layer.outputs, layer.input][0] for layer in (ours, theirs)]
        self._errors[ours] = error = self._inner.error(*results)
        stated = [*self._lacks(ours)]
        if ours.node is not None and error > self._noise:
            stated += differing_settings(ours, theirs, self._advice)
        before = max((self._errors[parent] for parent in ours.parents), default=0.0)
        is_after_gap = any(x.is_stock and x not in self._counterparts for x in theirs.parents)
        limit = max(self._noise, _JUMP * before)
        if before < _TOO_FAR and not is_after_gap and ours.parents:
            if error > limit and self._inner.error(ours.input, theirs.input) > limit:
                yield from self._of_operators_before(ours, theirs, limit) or self._of_order(
                    ours, theirs
                )
            elif error > limit and not stated:
                yield from self._of_order(ours, theirs)
        yield from stated

    def _lacks(self, ours: Layer) -> Iterator[Finding]:
        for role in dict.fromkeys(
            r for layer, r, _ in self._matched.filling.lacks if layer is ours
        ):
            change = self._advice.scale(ours, role) if ours.family == SCALE else self._advice.bias()
            if role != "recurrent bias" or "bias" in ours.parts:
                yield Finding(
                    ours.name, role, f"it has no {role}, and the source's layer has. {change}"
                )

    def _of_order(self, ours: Layer, theirs: Layer) -> list[Finding]:
        """The operators are the same, so the fault is in what is wired to what."""
        wanted = {self._counterparts.get(x): path.offset for x, path in theirs.parents.items()}
        own = {layer: path.offset for layer, path in ours.parents.items()}
        lists = [
            ", ".join(x.name for x in sorted(filter(None, side), key=side.__getitem__))  # type: ignore[arg-type]
            for side in (own, wanted)
        ]
        if own.keys() != wanted.keys() - {None}:
            return [
                Finding(
                    ours.name,
                    "wiring",
                    f"it reads {lists[0]}. Let it read {lists[1]}, as the source does.",
                )
            ]
        if lists[0] != lists[1] and sorted(own.values()) != [0] * len(own):
            fact = f"its input is concatenated in the order {lists[0]}"
            return [Finding(ours.name, "order", f"{fact}. Use the source's order: {lists[1]}.")]
        shapes = [
            self._inner.shape(x) for x in (ours.input, theirs.input) if x and x in self._inner
        ]
        fact = (
            f" (shape {shapes[0]}, and in the source {shapes[1]})"
            if shapes[1:] and shapes[0] != shapes[1]
            else ""
        )
        hint = (
            "batch_first and the direction"
            if ours.family in RECURRENT
            else "the reshapes, the permutes and the number of heads"
        )
        return [
            Finding(
                ours.name,
                "arrangement",
                f"its input is arranged in another way{fact}. Check {hint} before it.",
            )
        ]

    def _of_operators_before(self, ours: Layer, theirs: Layer, limit: float) -> list[Finding]:
        spans = [self._span(layer.input, lambda value: False) for layer in (ours, theirs)]
        own = self._span(
            ours.input, lambda x: any(self._inner.error(x, y) <= limit for y in spans[1])
        )
        other = self._span(
            theirs.input, lambda y: any(self._inner.error(x, y) <= limit for x in spans[0])
        )
        a, b = (
            [node for node in graph if _computes(node) and span.get(node.outputs[0])]
            for graph, span in (
                (self._matched.user.model.graph, own),
                (self._matched.source.model.graph, other),
            )
        )
        keys = ([repr(settings.summary(node)) for node in side] for side in (a, b))
        edits = difflib.SequenceMatcher(None, *keys, autojunk=False).get_opcodes()  # type: ignore[call-overload]
        for action, i, j, k, m in edits:
            if action != "equal":
                return self._of_operators(ours, a[i:j], b[k:m], a[i - 1] if i else None) + (
                    self._of_order(ours, theirs) if len(ours.parents) != len(theirs.parents) else []
                )
        return []

    def _span(
        self, start: ir.Value | None, is_right: Callable[[ir.Value], bool]
    ) -> dict[ir.Value, bool]:
        """The tensors back to the layers before or to right ones, and whether each lies between."""
        found: dict[ir.Value, bool] = {}
        pending = [start]
        while pending:
            value = pending.pop()
            if value is None or value in found or is_constant(value) or value not in self._inner:
                continue
            found[value] = is_between = value not in self._results and not is_right(value)
            if is_between and (node := value.producer()) is not None:
                pending += present(node)
        return found

    def _of_operators(
        self, reader: Layer, own: list[ir.Node], other: list[ir.Node], last: ir.Node | None
    ) -> list[Finding]:
        advice, before = self._advice, max(reader.parents, key=self._matched.ours.index)
        name = self._name(own[0] if own else last, before)
        place = (
            f"before {reader.name}"
            if name == before.name
            else f"between {before.name} and {reader.name}"
        )
        if own and other and kind(own[0]) == kind(other[0]):
            operator = advice.operator(own[0]).partition(" (")[0]
            stated = _of_nodes(name, own[0], other[0], advice)
            lead = f"in the {operator} that follows, " * (name == before.name)
            if found := [Finding(name, x.setting, lead + x.message) for x in stated]:
                return found
        yours, wanted = (", then ".join(map(advice.operator, side)) for side in (own, other))
        is_activation = all(kind(node) in _ACTIVATIONS for node in (*own[:1], *other[:1]))
        setting = "activation" if is_activation else "operator"
        if not own:
            message = f"an {setting} is missing after it: the source has {wanted}. Add it."
        elif not other:
            message = f"the source has no {yours} {place}. Remove this extra {setting}."
        else:
            verb = "its" if name == before.name else "the"
            message = f"{verb} {setting} is {yours}, and in the source {wanted}. Use that."
        return [Finding(name, setting, message)]

    def _name(self, node: ir.Node | None, before: Layer) -> str:
        """The module that the node is, or else the layer before it."""
        scope = provenance.node_origin(node).scope if node is not None else ()
        name = ("/" if self._advice.is_keras else ".").join(scope)
        is_container = any(x.name.startswith((f"{name}.", f"{name}/")) for x in self._matched.ours)
        return name if name and not is_container else before.name


def _computes(node: ir.Node) -> bool:
    return kind(node) not in movement.KEEP_ALL and is_float(node.outputs[0])
