"""Reads from the source's graph which tensors to compare, and where rounding can flip a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from irconv.core import dtypes, precision
from irconv.core.graph import (
    attribute,
    captures,
    kind,
    made_by,
    operand,
    present,
    scalar,
    subgraphs,
    walk,
)
from irconv.core.ops import families

Category = Literal["choice", "quantiser", "random", "nested random"]

# Their results are elements of their first operand, or of all for Concat.
MOVERS = families.RESHAPES | {
    *("Cast", "CastLike", "Concat", "DepthToSpace", "Dropout", "Expand", "Gather"),
    *("GatherElements", "GatherND", "Identity", "Pad", "Slice", "SpaceToDepth", "Split"),
    *("Tile", "Transpose"),
}
# Each element of the result jumps on its own, when its operand crosses a threshold.
STEPS = families.COMPARISONS | {"Cast", "Ceil", "Floor", "Round", "Sign"}
_CHOICES = STEPS | {
    *("ArgMax", "ArgMin", "Hardmax", "Mod", "NonMaxSuppression", "NonZero", "Shrink"),
    *("ThresholdedRelu", "TopK", "Unique"),
}
_QUANTISERS = {"DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"}
# onnxruntime computes these to an absolute error of about 1e-7, however small the result.
APPROXIMATED = {"Celu", "Elu", "Erf", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "Tanh"}
_SATURATING = (
    (_CHOICES - {"Cast"})
    | APPROXIMATED
    | {"Clip", "Exp", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LogSoftmax", "Relu"}
    | {"DynamicQuantizeLinear", "QuantizeLinear", "Softmax", "Softsign"}
)
_SEEN_THROUGH = (
    MOVERS
    | families.POOLS
    | {"DequantizeLinear", "Not", "ReduceMax", "ReduceMean", "ReduceMin", "Resize"}
)
_READ_ONLY_SHAPES = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}


@dataclass(frozen=True)
class Output:
    name: str
    varies: bool  # whether it depends on the inputs' values
    probes: tuple[str, ...]  # the tensors before the saturating operators that lead to it
    is_shallow: bool  # its last operators read the inputs, so nothing can hide behind them


@dataclass(frozen=True)
class UnstableOp:
    """A node after which two correct implementations may differ: it chooses, rounds or draws."""

    category: Category
    operator: str
    first_result: str  # finds the node again
    operands: tuple[str, ...]  # computed from the inputs' values
    results: tuple[str, ...]  # those that may differ even for equal operands

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.operands + self.results


@dataclass(frozen=True)
class GraphAnalysis:
    """Facts about a graph. It holds only names, because the build changes the graph."""

    outputs: list[Output]
    probes: dict[str, str]  # each with the saturating operator that reads it
    unstable_ops: list[UnstableOp]
    half: frozenset[str]  # computed through 16-bit floats
    approximated: frozenset[str]
    drawn: frozenset[str]  # computed from random numbers
    quantised: frozenset[str]  # computed from a quantiser's results
    chosen: frozenset[str]  # computed from a choice that a near tie can flip
    half_dtype: ir.DataType | None = None  # the coarser of those that `half` is computed through

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(output.name for output in self.outputs), *self.probes]))


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on the inputs' elements or on random numbers."""
    filled = (value for value in graph.inputs if 0 not in list(value.shape or ()))
    return _downstream(graph, filled, _is_random)


def reached_from(graph: ir.Graph, seeds: Iterable[ir.Value]) -> set[ir.Value]:
    """The seeds, and every value whose elements are computed from theirs."""
    return _downstream(graph, seeds, lambda node: False)


def analyse(graph: ir.Graph) -> GraphAnalysis:
    """Find the tensors to compare, and those that need a special tolerance or method."""
    varying = varying_values(graph)
    half = _through_halves(graph, varying)
    outputs = []
    probes: dict[str, str] = {}
    for value in graph.outputs:
        hidden = _hidden_behind(value, varying)
        inner = {str(v.name): reader for v, reader in hidden.items() if not v.is_graph_input()}
        probes |= inner
        is_shallow = len(inner) < len(hidden) or _is_next_to_inputs(value, varying)
        outputs.append(Output(str(value.name), value in varying, tuple(inner), is_shallow))
    approximated: set[ir.Value] = set()
    for node in graph:
        passed_on = _is_seen_through(node) and not approximated.isdisjoint(node.inputs)
        if kind(node) in APPROXIMATED or passed_on:
            approximated.update(node.outputs)
    unstable_ops = [op for node in graph if (op := _unstable_op(node, varying))]

    def after(*categories: str) -> frozenset[str]:
        starts = {op.first_result for op in unstable_ops if op.category in categories}
        if not starts:
            return frozenset()
        return _names(_downstream(graph, (), lambda n: not starts.isdisjoint(_names(n.outputs))))

    return GraphAnalysis(
        outputs,
        probes,
        unstable_ops,
        _names(half),
        _names(approximated),
        drawn=after("random", "nested random"),
        quantised=after("quantiser"),
        chosen=after("choice"),
        half_dtype=max(precision.halves(graph), key=dtypes.epsilon) if half else None,
    )


def _through_halves(graph: ir.Graph, varying: set[ir.Value]) -> set[ir.Value]:
    """The values that depend on the inputs, and on a result that was rounded to 16 bits."""
    given = [value for value in graph.inputs if dtypes.is_half(value.dtype)]
    stored = {value for value in graph.initializers.values() if dtypes.is_half(value.dtype)}
    rounding: set[ir.Node] = set()
    for node in walk(graph):
        reads_half = not stored.isdisjoint(_reads(node)) and kind(node) not in ("Cast", "CastLike")
        if reads_half or _narrows(node):
            stored.update(node.outputs)
        if _narrows(node) or (reads_half and kind(node) not in MOVERS):  # weights alone are exact
            rounding.add(node)
    return _downstream(
        graph,
        given,
        lambda node: (
            not (rounding.isdisjoint(_with_bodies(node)) or varying.isdisjoint(node.outputs))
        ),
    )


def _names(values: Iterable[ir.Value]) -> frozenset[str]:
    return frozenset(str(value.name) for value in values)


def _reads(node: ir.Node) -> list[ir.Value]:
    """The values whose elements matter to the node."""
    if kind(node) in _READ_ONLY_SHAPES:
        return []
    if kind(node) == "CastLike":
        return present(node)[:1]
    return [*present(node), *(value for body in subgraphs(node) for value in captures(body))]


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in subgraphs(node) for inner in walk(body))]


def _downstream(
    graph: ir.Graph, seeds: Iterable[ir.Value], starts: Callable[[ir.Node], bool]
) -> set[ir.Value]:
    reached = set(seeds)
    for node in graph:
        if not reached.isdisjoint(_reads(node)) or starts(node):
            is_idle = kind(node) == "Dropout" and not _is_random(node)  # its mask is all true
            reached.update(node.outputs[:1] if is_idle else node.outputs)
    return reached


def _narrows(node: ir.Node) -> bool:
    if kind(node) == "CastLike":
        return dtypes.is_half(present(node)[1].dtype)
    return kind(node) == "Cast" and dtypes.is_half(ir.DataType(attribute(node, "to")))


def _is_random(node: ir.Node) -> bool:
    def draws(item: ir.Node) -> bool:
        if kind(item) == "Dropout" and (training := operand(item, 2)) is not None:
            return scalar(training) is not False and scalar(operand(item, 1)) != 0
        return kind(item) in families.RANDOM

    return any(map(draws, _with_bodies(node)))


def _is_seen_through(node: ir.Node) -> bool:
    if kind(node) == "Div" and made_by(node.inputs[0], "Exp"):  # a spelled-out Softmax
        return True
    has_scalar = any(scalar(value) is not None for value in node.inputs)
    is_rescaling = has_scalar and kind(node) in ("Add", "Div", "Mul", "Sub")
    return is_rescaling or kind(node) in _SEEN_THROUGH


def _hidden_behind(output: ir.Value, varying: set[ir.Value]) -> dict[ir.Value, str]:
    """The operands of the saturating operators among the last that make an output."""
    hidden: dict[ir.Value, str] = {}
    pending, seen = [output], {output}
    while pending:
        node = pending.pop().producer()
        if node is None:
            continue
        operands = [value for value in _reads(node) if value in varying]
        if kind(node) in _SATURATING or _makes_integers(node):
            hidden |= dict.fromkeys(operands, node.op_type)
        elif not _is_seen_through(node):
            continue
        pending += [value for value in operands if value not in seen]
        seen.update(operands)
    return hidden


def _is_next_to_inputs(output: ir.Value, varying: set[ir.Value]) -> bool:
    if (node := output.producer()) is None:
        return True
    operands = varying.intersection(node.inputs)
    return not subgraphs(node) and all(value.is_graph_input() for value in operands)


def _makes_integers(node: ir.Node) -> bool:
    if kind(node) != "Cast" or not isinstance(to := attribute(node, "to"), int):
        return False
    return ir.DataType(to).is_integer() or to == ir.DataType.BOOL


def _unstable_op(node: ir.Node, varying: set[ir.Value]) -> UnstableOp | None:
    operator = kind(node)
    results = tuple(value.name for value in node.outputs if value.name)
    operands = tuple(str(v.name) for v in _reads(node) if v in varying and v.producer())
    if _is_random(node):
        category: Category = "nested random" if subgraphs(node) else "random"
        return UnstableOp(category, operator, results[0], operands, results)
    if varying.isdisjoint(node.outputs) or not results:
        return None
    if operator in _QUANTISERS or operator.startswith("com.microsoft.QLinear"):
        kept = results[:1] if _is_plain(node) else ()
        return UnstableOp("quantiser", operator, results[0], operands, kept)
    chooses = _makes_integers(node) if operator == "Cast" else operator in _CHOICES
    if operands and (chooses or (operator == "MaxPool" and len(results) > 1)):
        return UnstableOp("choice", operator, results[0], operands, ())
    return None


def _is_plain(quantiser: ir.Node) -> bool:
    """Whether the result is of an integer type that a runtime can hand to NumPy."""
    if kind(quantiser) != "QuantizeLinear":
        return True
    zero = operand(quantiser, 2)
    found = zero.dtype if zero else ir.DataType(attribute(quantiser, "output_dtype") or 2)
    return found is None or (found.is_integer() and found.bitwidth >= 8)
