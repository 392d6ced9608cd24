"""Finds the functions of one number in a graph, however they are spelled, and evaluates them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import attributes, kind, present, scalar
from irconv.core.ops import families
from irconv.verification.analysis import varying_values
from irconv.verification.inputs.boundaries import stored

_OPERATORS = families.ELEMENTWISE - {"Identity"}
_LINEAR = {"Add", "Cast", "Div", "Mul", "Neg", "Sub"}


@dataclass(frozen=True)
class Activation:
    """A chain of elementwise nodes that depends on a single tensor."""

    operand: ir.Value
    nodes: tuple[ir.Node, ...]  # the last one gives the result

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def __str__(self) -> str:
        return ", then ".join(map(_spelled, self.nodes))


def _number(value: ir.Value | None) -> float | None:
    return scalar(stored(value))


def _spelled(node: ir.Node) -> str:
    numbers = [f"{x:g}" for x in map(_number, node.inputs) if x is not None]
    settings = [
        f"{name}={item:g}" if isinstance(item, float) else f"{name}={item}"
        for name, item in attributes(node).items()
    ]
    arguments = ", ".join([*numbers, *settings])
    return f"{node.op_type}({arguments})" if arguments else node.op_type


def find(graph: ir.Graph) -> list[Activation]:
    """The longest nonlinear chain behind each tensor that is read outside its chain."""
    varying = varying_values(graph)
    roots: dict[ir.Value, ir.Value] = {}
    stretches: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        operands = {roots.get(x, x) for x in present(node) if _number(x) is None}
        if kind(node) in _OPERATORS and len(operands) == 1 and operands <= varying:
            roots[node.outputs[0]] = root = operands.pop()
            stretches.setdefault(root, []).append(node)

    def leaves(node: ir.Node, nodes: list[ir.Node]) -> bool:
        result = node.outputs[0]
        return result.is_graph_output() or any(x not in nodes for x, _ in result.uses())

    found = (
        Activation(root, _leading_to(node, nodes))
        for root, nodes in stretches.items()
        for node in nodes
        if leaves(node, nodes)
    )
    return [item for item in found if any(kind(node) not in _LINEAR for node in item.nodes)]


def _leading_to(last: ir.Node, nodes: list[ir.Node]) -> tuple[ir.Node, ...]:
    needed = {last}
    for node in reversed(nodes):
        if any(reader in needed for reader, _ in node.outputs[0].uses()):
            needed.add(node)
    return tuple(node for node in nodes if node in needed)


def evaluated(activation: Activation, model: ir.Model, x: np.ndarray) -> np.ndarray | None:
    """The activation of `x`, or None if onnx's evaluator lacks one of its operators."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    feed: dict[str, Any] = {str(activation.operand.name): x}
    for value in (value for node in activation.nodes for value in present(node)):
        if (number := _number(value)) is not None:
            feed[str(value.name)] = np.array(number, bool if isinstance(number, bool) else x.dtype)
    functions: list[Any] = [ir.serde.serialize_function(item) for item in model.functions.values()]
    try:
        with np.errstate(all="ignore"):
            for node in activation.nodes:
                proto, opsets = ir.serde.serialize_node(node), dict(model.opset_imports)
                evaluator = ReferenceEvaluator(proto, opsets=opsets, functions=functions)
                given = {name: feed[name] for name in proto.input if name}
                (feed[proto.output[0]],) = evaluator.run(None, given)
    except Exception:  # it raises errors of many classes
        return None
    return np.ravel(feed[str(activation.result.name)])
