"""Joins each layer to the nearest ones before it, through whatever has no weights."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    captures,
    kind,
    present,
    slice_steps,
    static_shape,
    subgraphs,
)
from irconv.core.ops import families
from irconv.matching import movement
from irconv.matching.layers import PORT, Layer, Path

Flow = dict[Layer, Path]

_NONLINEAR = (families.UNARY | {"Clip", "LogSoftmax", "Softmax"}) - movement.KEEP_ALL
_NOTABLE = _NONLINEAR | families.POOLS | families.REDUCTIONS | {"Mul", "Resize"}
# The marks that the query, key and value of a spelled-out attention collect.
_ATTENTION = (
    {"MatMul 0", "Softmax", "nonlinear"},
    {"MatMul 0", "MatMul 1", "Softmax", "nonlinear"},
    {"MatMul 1"},
)


def connect(graph: ir.Graph, layers: Sequence[Layer], inputs: Sequence[ir.Value]) -> list[Layer]:
    """Set the layers' parents and children. Returns them, with layers added for the ports."""
    first = [_port("input", index, x, None, [x]) for index, x in enumerate(inputs)]
    last = [_port("output", index, y, y, []) for index, y in enumerate(graph.outputs)]
    at, made = collections.defaultdict(list), collections.defaultdict(list)
    for layer in (*first, *layers):
        at[layer.node].append(layer)
        for value in layer.outputs:
            made[value].append(layer)

    flows = {x: dict.fromkeys(made[x], Path()) for x in inputs}
    for node in graph:
        reaching = _reaching(node, flows)
        for layer in at[node]:
            layer.parents = reaching
        for y in node.outputs:
            flows[y] = dict.fromkeys(made[y], Path()) or reaching
    for port in last:
        port.parents = flows.get(port.input, {})  # type: ignore[arg-type]
    everything = [*first, *layers, *last]
    for layer in everything:
        layer.children = {}
    for layer in everything:
        for parent, path in layer.parents.items():
            parent.children[layer] = path
    return everything


def _port(side: str, index: int, value: ir.Value, x: ir.Value | None, ys: list[ir.Value]) -> Layer:
    return Layer(f"{PORT} {side} {index}", None, {}, x, ys, label=f"the {side} {value.name}")


def _reaching(node: ir.Node, flows: dict[ir.Value, Flow]) -> Flow:
    if kind(node) in ("Shape", "Size"):
        return {}
    operands = [*present(node), *(value for body in subgraphs(node) for value in captures(body))]
    is_meeting = sum(bool(flows.get(value)) for value in operands) > 1
    reaching: Flow = {}
    offset = 0
    for index, value in enumerate(operands):
        marks = _marks(node, index, is_meeting)
        for layer, path in flows.get(value, {}).items():
            if marks or offset:
                path = Path(path.offset + offset, path.marks | marks)
            if (other := reaching.get(layer)) is not None:
                path = Path(min(path.offset, other.offset), path.marks | other.marks)
            reaching[layer] = path
        if kind(node) == "Concat":
            shape = static_shape(value)
            offset += shape[attribute(node, "axis")] if shape else 1
    return reaching


def _marks(node: ir.Node, index: int, is_meeting: bool) -> frozenset[str]:
    operator = kind(node)
    if node.op_type == "Attention" and index < len(_ATTENTION):
        return frozenset(_ATTENTION[index])
    if operator == "Einsum" and is_meeting:
        return frozenset({f"MatMul {_side(attribute(node, 'equation'), index)}"})
    if operator == "Slice" and min(slice_steps(node) or [1]) < 0:
        return frozenset({"backward"})
    if is_meeting and operator not in ("Add", "Concat", "Max", "Mean", "Min", "Mul", "Sum"):
        return frozenset({f"{operator} {index}"})
    if operator not in _NOTABLE or (operator == "Mul" and not is_meeting):
        return frozenset()
    return frozenset({operator, "nonlinear"} if operator in _NONLINEAR else {operator})


def _side(equation: str, index: int) -> int:
    """As in a MatMul, the right operand is the one that gives the result's last axis."""
    terms, _, result = equation.replace(" ", "").partition("->")
    holders = [i for i, term in enumerate(terms.split(",")) if result[-1:] in term]
    return int(index in holders) if len(holders) == 1 else index
