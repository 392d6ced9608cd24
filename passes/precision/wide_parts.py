"""Chooses the nodes and ports that keep their float dtype when the rest of a graph is narrowed."""

from __future__ import annotations

import collections
import enum

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, provenance, upcasts
from irconv.core.graph import (
    array,
    attribute,
    is_constant,
    is_float,
    is_tensor,
    kind,
    present,
    required,
    subgraphs,
    walk,
)
from irconv.core.ops import families, operators, schemas
from irconv.core.ops.operators import ATTENTION, STANDARDISE
from irconv.core.provenance import Upcast
from irconv.core.upcasts import MOVES, float_inputs

MASK = 9900  # a mask adds at least so much. Where it fills a row, the result rests on rounding
ABSORBING = 1e8  # a mask that adds this much rounds the scores away, in any dtype

_ALWAYS = families.RANDOM | {
    *("AffineGrid", "BitCast", "CumProd", "CumSum", "DFT", "Det", "EyeLike", "GridSample"),
    *("LpNormalization", "MeanVarianceNormalization", "Range", "ReduceL2", "ReduceProd"),
    *("ReduceSumSquare", "RoiAlign", "STFT", STANDARDISE),
}
_ROUNDINGS = {"Ceil", "Floor", "Mod", "OneHot", "Round"}
_SELECTING = MOVES | {"Cast", "ConstantOfShape", "Where"}  # narrowing before them or after is equal
_PASSING = families.ELEMENTWISE | families.REDUCTIONS | MOVES
_PASSING |= {"ConstantOfShape", "Gather", "GatherElements", "Pad", "ScatterElements", "ScatterND"}
_PASSING |= {"Trilu"}
# However large an operand is, their results are of the usual size.
_BOUNDING = families.POOLS | {
    *("Clip", "Cos", "Exp", "Log", "Max", "Min", "Reciprocal", "ReduceLogSumExp", "ReduceMax"),
    *("ReduceMin", "Relu", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh", "TopK"),
    *("BatchNormalization", ATTENTION, STANDARDISE),
}


class Extreme(enum.IntEnum):
    """How a constant, or a tensor that is computed from one, does not suit the narrow dtype."""

    NONE = 0
    TINY = 1  # it would be rounded to about zero, as an epsilon of 1e-12 is in float16
    FILL = 2  # it is a mask's
    HUGE = 3  # it would overflow


class WideParts:
    """The parts of a lifted graph that stay as they are."""

    def __init__(self, model: ir.Model, element: ir.DataType) -> None:
        graph, self._element = model.graph, element
        self._opset, nodes = model.opset_imports[""], list(walk(model.graph))
        self.overflows: dict[str, list[ir.Node]] = collections.defaultdict(list)  # by the problem
        self._extremes: dict[ir.Value, Extreme] = {}
        exact = upcasts.positions(graph) | _on_plain_inputs(nodes)
        counted = _from_integers(nodes)
        self.nodes = exact | upcasts.marked(graph) | set(filter(self._is_never_narrow, nodes))
        for node in nodes:
            self.nodes |= upcasts.norm(node)
            self._follow_extremes(node)
        for node in reversed(nodes):
            if node in counted and (kind(node) not in _SELECTING or self._is_read_wide(node)):
                self.nodes.add(node)
        self.ports = {x for x in graph.inputs if not exact.isdisjoint(x.consumers())}
        self.ports |= {y for y in graph.outputs if self._is_wide_output(y, exact | counted)}

    def keeps_operand(self, node: ir.Node, index: int) -> bool:
        """Whether the operand stays wide. Some must in any node, such as the scales of a Resize."""
        is_rate = kind(node) == "Dropout" and index == 1
        return node in self.nodes or is_rate or not self._takes_halves(node, index)

    def _takes_halves(self, node: ir.Node, index: int) -> bool:
        if node.domain == operators.DOMAIN:
            return True
        found = schemas.schema(node.op_type, self._opset, node.domain)
        return bool(found and "tensor(float16)" in found.inputs[: index + 1][-1].types)

    def _is_never_narrow(self, node: ir.Node) -> bool:
        values = (*present(node), *(y for y in node.outputs if y.uses() or y.is_graph_output()))
        if subgraphs(node) or not all(isinstance(x.type, ir.TensorType) for x in values):
            return True
        floats = (i for i, x in enumerate(node.inputs) if x is not None and is_float(x))
        first = next(floats, None)
        if first is None:
            return kind(node) not in _SELECTING
        is_sensitive = kind(node) in _ALWAYS or attribute(node, "reduction", "none") != "none"
        return not self._takes_halves(node, first) or (
            is_sensitive and dtypes.is_half(self._element)
        )

    def _is_read_wide(self, node: ir.Node) -> bool:
        uses = (use for y in node.outputs for use in y.uses() if kind(use.node) != "Shape")
        is_returned = any(y.is_graph_output() for y in node.outputs)
        return is_returned or any(self.keeps_operand(*use) for use in uses)

    def _is_wide_output(self, y: ir.Value, exact: set[ir.Node]) -> bool:
        if (node := y.producer()) is None or node not in self.nodes:
            return False
        is_extreme = self._extremes.get(y, Extreme.NONE) >= Extreme.FILL
        return (
            node in exact or upcasts.mark(node) is Upcast.OUTPUT or is_extreme or not is_tensor(y)
        )

    def _follow_extremes(self, node: ir.Node) -> None:
        """Keep a node wide that reads an extreme value, until some operator tames that value."""
        found = {x: self._extreme(x) for x in float_inputs(node)}
        worst = max(found.values(), default=Extreme.NONE)
        if kind(node) == "ConstantOfShape" and is_float(node.outputs[0]):
            worst = self._classified(np.asarray(attribute(node, "value", 0)))
        if not worst or _is_idle_bound(node, found):
            return
        is_tamed = kind(node) in _BOUNDING or not any(map(is_float, node.outputs))
        is_tamed |= kind(node) == "Div" and not found.get(required(node))
        huge = [x for x in found if found[x] is Extreme.HUGE]
        if (
            huge
            and not is_tamed
            and (kind(node) not in _PASSING | {"LogSoftmax"} or any(map(_is_learned, huge)))
        ):
            self.overflows[_described(huge[0])].append(node)
        elif is_tamed or kind(node) in _PASSING | {"LogSoftmax"}:
            self.nodes.add(node)
            spreads = not is_tamed
            if worst is Extreme.TINY:  # as far as the division or the logarithm that it guards
                spreads = sum(not is_constant(x) for x in found) <= 1 and kind(node) != "Log"
            if spreads:
                self._extremes |= dict.fromkeys(node.outputs, worst)

    def _extreme(self, value: ir.Value) -> Extreme:
        if value not in self._extremes and is_constant(value):
            self._extremes[value] = self._classified(array(value), _is_learned(value))
        return self._extremes.get(value, Extreme.NONE)

    def _classified(self, numbers: np.ndarray, is_learned: bool = False) -> Extreme:
        finite = np.isfinite(numbers)
        low, high = (float(f(numbers, where=finite, initial=0)) for f in (np.min, np.max))
        size = max(-low, high)
        if size > dtypes.largest(self._element) * (1 + dtypes.epsilon(self._element)):
            return Extreme.HUGE
        if is_learned or not dtypes.is_half(self._element):
            return Extreme.NONE
        if MASK <= -low < ABSORBING:
            return Extreme.FILL
        least = float(dtypes.finfo(self._element.numpy()).smallest_subnormal)
        return Extreme.TINY if 0 < size < 100 * least else Extreme.NONE


def _is_learned(value: ir.Value) -> bool:
    """Whether the constant is a weight. An ONNX file's mask may look like one, but for its name."""
    return is_constant(value) and provenance.is_learned(value) and upcasts.is_weight(value)


def _is_idle_bound(node: ir.Node, found: dict[ir.Value, Extreme]) -> bool:
    """Whether it clips to a range that holds every narrow number. Its bounds are then clamped."""
    if kind(node) != "Clip":
        return False
    sides = zip(node.inputs, (0, -1, 1), strict=False)
    return all(
        is_constant(x) and found[x] is Extreme.HUGE and array(x).item() * sign > 0
        for x, sign in sides
        if x is not None and found.get(x)
    )


def _described(value: ir.Value) -> str:
    if not is_constant(value):
        return "an operand that is computed from too large a constant"
    origin, numbers = provenance.weight_origin(value), array(value)
    size = np.abs(numbers[np.isfinite(numbers)]).max()
    return f"{origin.name if origin else value.name!r} holds {size:.3g}"


def _from_integers(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes that compute floats from integers and plain constants alone, as sizes and masks."""
    found: set[ir.Node] = set()
    for node in filter(upcasts.is_arithmetic, nodes):
        if all(
            not upcasts.is_weight(x) if is_constant(x) else x.producer() in found
            for x in float_inputs(node)
        ):
            found.add(node)
    return found


def _on_plain_inputs(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes that round or standardise an input, which may hold ids or raw measurements."""
    found: set[ir.Node] = set()
    plain: set[ir.Node | None] = {None}  # no layer comes before their results
    for node in nodes:
        if not all(x.producer() in plain for x in float_inputs(node)):
            continue
        if upcasts.is_arithmetic(node):
            plain.add(node)
        makes_ids = kind(node) == "Cast" and dtypes.is_integer(node.outputs[0].dtype)
        if makes_ids or kind(node) in _ROUNDINGS or kind(node) == STANDARDISE:
            found |= upcasts.float_ancestors(node)
    return found
