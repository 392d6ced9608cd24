"""Compares the operators without weights that lead up to a pair of layers."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import is_constant, is_float, kind, present, scalar, static_shape
from irconv.core.ops import families
from irconv.matching import movement, settings
from irconv.matching.advice import Advice
from irconv.matching.inner_tensors import InnerTensors
from irconv.matching.layers import Layer
from irconv.matching.match import Match
from irconv.matching.result import Difference

_ACTIVATIONS = families.UNARY | {"Clip", "LogSoftmax", "PRelu", "Softmax"}

Span = dict[ir.Value, bool]  # tensors, and whether each lies between the bounds or is one


class OpDiff:
    """Diffs the operators between layers. `bounds` are the layers at which a search stops."""

    def __init__(
        self, match: Match, bounds: Sequence[Layer], inner: InnerTensors, advice: Advice
    ) -> None:
        self._graphs = match.user.model.graph, match.source.model.graph
        self._ours, self._inner, self._advice = match.ours, inner, advice
        self._bounds = {y for layer in bounds for y in layer.outputs}

    def differences(
        self, last: Layer, ours: Layer, theirs: Layer, limit: float
    ) -> list[Difference]:
        """Diff the operators after the user's layer `last`, skipping those that match."""
        whole = [self._span(layer.input, lambda value: False) for layer in (ours, theirs)]
        if found := _of_attention(ours, *self._nodes(whole)):
            return found
        error = self._inner.error
        own, other = self._nodes(
            [
                self._span(ours.input, lambda x: any(error(x, y) <= limit for y in whole[1])),
                self._span(theirs.input, lambda y: any(error(x, y) <= limit for x in whole[0])),
            ]
        )
        if all(map(_attention_scores, (own, other))):  # whose scale is equal, however it is spelled
            own, other = ([node for node in side if not _factor(node)] for side in (own, other))
        a, b = ([repr(settings.summary(node)) for node in side] for side in (own, other))
        for action, i, j, k, m in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
            if action != "equal":
                name = self._name(own[i] if i < j else own[i - 1] if i else None, last)
                is_own = name != last.name
                place = f"{f'between {last.name} and' if is_own else 'before'} {ours.name}"
                told = self._describe(name, is_own, own[i:j], other[k:m])
                return [dataclasses.replace(item, place=place) for item in told]
        return []

    def _span(self, start: ir.Value | None, is_right: Callable[[ir.Value], bool]) -> Span:
        found: Span = {}
        pending = [start]
        while pending:
            value = pending.pop()
            if value is None or value in found or is_constant(value) or value not in self._inner:
                continue
            found[value] = value not in self._bounds and not is_right(value)
            if found[value] and (node := value.producer()) is not None:
                pending += present(node)
        return found

    def _nodes(self, spans: Sequence[Span]) -> list[list[ir.Node]]:
        return [
            [node for node in graph if span.get(node.outputs[0]) and _computes(node)]
            for graph, span in zip(self._graphs, spans, strict=True)
        ]

    def _name(self, node: ir.Node | None, last: Layer) -> str:
        """The module that the node is, or else the layer before it."""
        scope = provenance.node_origin(node).scope if node is not None else ()
        name = ("/" if self._advice.is_keras else ".").join(scope)
        is_container = any(x.name.startswith((f"{name}.", f"{name}/")) for x in self._ours)
        return name if name and not is_container else last.name

    def _describe(
        self, name: str, is_own: bool, own: list[ir.Node], other: list[ir.Node]
    ) -> list[Difference]:
        """`is_own` says whether the name is the operator's, and not that of the layer before."""
        advice = self._advice
        if own and other and kind(own[0]) == kind(other[0]):
            stated = advice.differences(name, settings.of(own[0]), settings.of(other[0]), other[0])
            lead = "" if is_own else f"in the {advice.name(own[0])} after it, "
            if stated:
                return [Difference(x.layers, x.setting, lead + x.message) for x in stated]
        yours, wanted = (", then ".join(map(advice.operator, side)) for side in (own, other))
        is_activation = all(kind(node) in _ACTIVATIONS for node in (*own[:1], *other[:1]))
        setting = "activation" if is_activation else "operator"
        after = "" if is_own else " after it"
        if not own:
            message = f"an {setting} is missing after it: the source has {wanted}. Add it."
        elif not other:
            message = f"the source has no {yours}{after or ' here'}. Remove this extra {setting}."
        else:
            message = f"got the {setting} {yours}{after}, expected {wanted}. Use that."
        return [Difference([name], setting, message)]


def _computes(node: ir.Node) -> bool:
    is_cut = kind(node) in ("Gather", "Split")  # as of a fused projection
    return is_float(node.outputs[0]) and kind(node) not in movement.KEEP_ALL and not is_cut


def _attention_scores(nodes: Sequence[ir.Node]) -> tuple[int, ...] | None:
    if sum(kind(node) in ("Einsum", "MatMul") for node in nodes) < 2:
        return None
    return next((static_shape(node.outputs[0]) for node in nodes if kind(node) == "Softmax"), None)


def _factor(node: ir.Node) -> float | None:
    """What the node multiplies by, if that is one number."""
    number = next(filter(None, map(scalar, node.inputs)), None)
    if kind(node) not in ("Div", "Mul") or number is None:
        return None
    return number if kind(node) == "Mul" else 1 / number


def _of_attention(reader: Layer, own: list[ir.Node], other: list[ir.Node]) -> list[Difference]:
    a, b = _attention_scores(own), _attention_scores(other)
    if a is None or b is None:
        return []
    if math.prod(a) != math.prod(b):
        fact = f"the attention before it has scores of shape {a}, expected {b}"
        change = "Give it the source's number of heads, and check batch_first."
        return [Difference([reader.name], "heads", f"{fact}. {change}")]
    yours, wanted = (math.prod(_factor(node) or 1 for node in side) for side in (own, other))
    if math.isclose(yours, wanted, rel_tol=1e-4):
        return []
    fact = f"the attention before it has the scale {yours:.4g}, expected {wanted:.4g}"
    return [Difference([reader.name], "scale", f"{fact}. Use that.")]
