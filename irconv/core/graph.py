"""Questions about nodes and values that leave the graph as it is."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes

Dim = int | ir.SymbolicDim

OPSET = 21  # older models are lifted to it on entry
_GRAPH = ir.AttributeType.GRAPH


def kind(node: ir.Node) -> str:
    """The operator's full name: `Conv`, `irconv.Linear`, `com.microsoft.Gelu`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that the node sets: numbers, strings, lists, arrays and graphs."""
    return {name: attribute(node, name) for name in node.attributes}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """One attribute as a Python value, or `default` if the node does not set it."""
    if (found := node.attributes.get(name)) is None:
        return default
    if found.type == ir.AttributeType.TENSOR:
        return found.value.numpy()
    return list(found.value) if isinstance(found.value, tuple) else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, or None if it is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator's schema demands."""
    value = node.inputs[index]
    assert value is not None
    return value


def present(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, without the absent optional ones."""
    return [value for value in node.inputs if value is not None]


def is_constant(value: ir.Value | None) -> bool:
    """Whether the value has stored contents. Trained weights do; see `constant`."""
    return value is not None and value.const_value is not None


def may_be_trained(value: ir.Value) -> bool:
    """Whether it is a float weight of a trainable build, whose value no pass may use."""
    return getattr(value.meta.get("origin"), "trained", False) and is_float(value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's contents, or None if they are computed or trained. This reads a lazy weight."""
    if value is None or value.const_value is None or may_be_trained(value):
        return None
    return value.const_value.numpy()


def array(value: ir.Value) -> np.ndarray:
    """The contents of a value that is known to be constant."""
    assert value.const_value is not None
    return value.const_value.numpy()


def ints(value: ir.Value | None) -> list[int] | None:
    """A constant's elements, flattened."""
    found = constant(value)
    return None if found is None else [int(item) for item in found.flat]


def scalar(value: ir.Value | None) -> Any:
    """The Python number in a constant of one element that no training changes, else None."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return None if may_be_trained(value) else value.const_value.numpy().item()


def dims(value: ir.Value) -> tuple[Dim, ...]:
    """The shape of a value whose rank is known."""
    assert value.shape is not None, f"{value.name} has no rank"
    return value.shape.dims


def rank(value: ir.Value) -> int:
    """The number of axes, which must be known."""
    return len(dims(value))


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    """The shape if all sizes are fixed, else None."""
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def element_count(value: ir.Value | None) -> int:
    """The number of elements, or 0 if the shape is not fixed."""
    shape = None if value is None else static_shape(value)
    return 0 if shape is None else math.prod(shape)


def dtype(value: ir.Value) -> np.dtype:
    """The NumPy dtype, which must be known."""
    assert value.dtype is not None, f"{value.name} has no type"
    return value.dtype.numpy()


def is_float(value: ir.Value) -> bool:
    """Whether the value's dtype is known and is a float of any width."""
    return value.dtype is not None and value.dtype.is_floating_point()


def is_tensor(value: ir.Value) -> bool:
    """Whether the value is a tensor of known type and rank."""
    return isinstance(value.type, ir.TensorType) and value.shape is not None


def is_used(value: ir.Value) -> bool:
    """Whether a node reads the value or its graph returns it."""
    return value.is_graph_output() or bool(value.uses())


def is_ranked(node: ir.Node) -> bool:
    """Whether the node's inputs and its used outputs all have a dtype and a rank."""
    return all(map(is_tensor, present(node))) and all(
        is_tensor(value) or not is_used(value) for value in node.outputs
    )


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The value's producer, if it is one of `kinds`."""
    node = None if value is None else value.producer()
    return node if node is not None and kind(node) in kinds else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that alone reads the value, once and in the same graph."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def made_only_for(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The value's producer, if it is one of `kinds` and nothing else needs its results."""
    node = made_by(value, *kinds)
    if value is None or node is None or only_reader(value) is None:
        return None
    return None if any(is_used(other) for other in node.outputs if other is not value) else node


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or Scan."""
    items = node.attributes.data.values()  # several times faster than through the wrapper
    return [item.value for item in items if item.type is _GRAPH]


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each after its subgraphs. The graph may change meanwhile."""
    for node in graph:
        for body in subgraphs(node):
            yield from walk(body)
        yield node


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph reads from outside itself, constants aside, in order of use."""
    inner = {graph, *graph.subgraphs()}
    read = (value for node in walk(graph) for value in present(node))
    return list(dict.fromkeys(v for v in read if v.graph not in inner and not is_constant(v)))


def transpose_perm(node: ir.Node) -> tuple[int, ...]:
    """A Transpose's permutation. By default it reverses the axes."""
    return tuple(attribute(node, "perm", range(rank(required(node)))[::-1]))


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Reduce* node, sorted and not negative; None where they are computed."""
    axes, count = operand(node, 1), rank(required(node))
    if axes is None or static_shape(axes) == (0,):
        return [] if attribute(node, "noop_with_empty_axes") else list(range(count))
    known = ints(axes)
    return None if known is None else sorted({axis % count for axis in known})


def pad_pairs(node: ir.Node) -> list[tuple[int, int]] | None:
    """A Pad's (before, after) for every axis; None where they are computed."""
    count, pads = rank(required(node)), ints(node.inputs[1])
    axes = list(range(count)) if operand(node, 3) is None else ints(node.inputs[3])
    if pads is None or axes is None:
        return None
    pairs = {axis % count: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    return [pairs.get(axis, (0, 0)) for axis in range(count)]


def slice_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Slice, not negative; None where they are computed."""
    if operand(node, 3) is None:
        length = static_shape(required(node, 1))
        return None if length is None else list(range(length[0]))
    axes = ints(node.inputs[3])
    return None if axes is None else [axis % rank(required(node)) for axis in axes]


def slice_steps(node: ir.Node) -> list[int] | None:
    """The steps of a Slice; None where they are computed."""
    if operand(node, 4) is not None:
        return ints(node.inputs[4])
    length = static_shape(required(node, 1))
    return None if length is None else [1] * length[0]


def is_never_negative(value: ir.Value, depth: int = 4) -> bool:
    """Whether the operators just before the value show that it is at least 0."""
    if made_by(value, "Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Softplus"):
        return True
    if node := made_by(value, "Clip"):
        bounds = scalar(operand(node, 1)), 0 if operand(node, 2) is None else scalar(node.inputs[2])
        return all(bound is not None and bound >= 0 for bound in bounds)
    if depth and (node := made_by(value, "AveragePool", "Concat", "MaxPool", "Transpose")):
        return all(is_never_negative(part, depth - 1) for part in present(node))
    return False


def unit_axes(node: ir.Node) -> list[int]:
    """The axes that a Squeeze drops or an Unsqueeze adds, if constant: sorted, not negative."""
    longer = dims(required(node) if kind(node) == "Squeeze" else node.outputs[0])
    given = ints(operand(node, 1))
    if not given and kind(node) == "Squeeze":
        return [axis for axis, size in enumerate(longer) if size == 1]
    return sorted(axis % len(longer) for axis in given or ())


def is_embedding(node: ir.Node) -> bool:
    """Whether a Gather looks up computed indices in the rows of a constant table."""
    table, indices = required(node), required(node, 1)
    rows = is_constant(table) and is_float(table) and rank(table) == 2
    return rows and attribute(node, "axis", 0) % 2 == 0 and not is_constant(indices)


def loop_can_stop(node: ir.Node) -> bool:
    """Whether a Loop's condition may be false, before or after any iteration."""
    body = attribute(node, "body")
    result = body.outputs[0]
    while alias := made_by(result, "Identity"):
        result = alias.inputs[0]
    always = result is body.inputs[1] or scalar(result) is True
    return not (always and (operand(node, 1) is None or scalar(node.inputs[1]) is True))


def is_rounded_quotient(node: ir.Node) -> bool:
    """Whether the node divides by a constant with no zeros, and the result is rounded.

    TensorFlow would multiply by an approximate reciprocal, which moves exact ties.
    """
    divisor = constant(node.inputs[1]) if kind(node) == "Div" else None
    rounded = any(kind(n) in ("Cast", "Ceil", "Floor", "Round") for n in node.successors())
    return (
        divisor is not None and dtypes.is_float(divisor.dtype) and bool(divisor.all()) and rounded
    )
