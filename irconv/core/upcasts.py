"""The parts of a float32 graph that an author would keep in float32 in a 16-bit model.

The PyTorch front end marks the nodes that follow a `.float()`. An ONNX file has lost those calls,
so the usual ones are also derived from the dataflow.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import (
    is_constant,
    is_embedding,
    is_float,
    kind,
    present,
    required,
    scalar,
    walk,
)
from irconv.core.names import is_weight_name
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR, REPEAT, ROLL, ROTARY, STACK
from irconv.core.provenance import Upcast

_WAVES = {"Cos", "Sin", "Tan"}
_ROUNDINGS = {"Ceil", "Floor", "Mod", "Round", *families.COMPARISONS}
_POINTWISE = (families.ELEMENTWISE - {"PRelu"}) | families.RESHAPES | {"Expand"}
_ARITHMETIC = _POINTWISE | families.REDUCTIONS | {"Concat", "CumSum", "Einsum", "MatMul", LINEAR}
_ARITHMETIC |= {"ConstantOfShape", "Gather", "Range", "Slice", "Split", "Tile", "Transpose"}

MOVES = families.RESHAPES | {"Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
MOVES |= {REPEAT, STACK}
_ARITHMETIC |= {REPEAT, ROLL, ROTARY, STACK}
_UPCASTABLE = _ARITHMETIC | {"Identity", "LogSoftmax", "Pad", "Softmax", "TopK"}


def marked(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that the source upcasts. A lone kernel is left out: it accumulates in float32."""
    found: set[ir.Node] = set()
    pending = {
        node
        for node in walk(graph)
        if mark(node) and kind(node) in _UPCASTABLE and float_inputs(node)
        if not (kind(node) == "Gather" and is_embedding(node))
    }
    while pending:
        region = [pending.pop()]
        for node in region:
            joined = pending.intersection([*node.predecessors(), *node.successors()])
            pending -= joined
            region += joined
        kernels = sum(kind(node) not in MOVES for node in region)
        is_returned = any(mark(node) is Upcast.OUTPUT for node in region)
        if kernels > (0 if is_returned else 1):
            found.update(region)
    return found


def positions(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that take positions to a sine, a rounding or a comparison."""
    found: set[ir.Node] = set()
    # Floats that no layer has touched, and whether they depend on a float input, as a time may.
    plain = {value: True for value in graph.inputs if is_float32(value)}
    for node in walk(graph):
        computed = [value for value in float_inputs(node) if not is_constant(value)]
        if not all(value in plain for value in computed) or not is_arithmetic(node):
            continue
        reads_input = any(plain[value] for value in computed)
        plain |= dict.fromkeys(filter(is_float32, node.outputs), reads_input)
        rounds = kind(node) in _ROUNDINGS or (
            kind(node) == "Cast" and not is_float(node.outputs[0])
        )
        if computed and (kind(node) in _WAVES or (rounds and not reads_input)):
            region = float_ancestors(node)
            # The sine of a plain input needs no more precision than that input has.
            has_frequencies = any(
                not (plain.get(value) or is_number(value))
                for inner in region
                for value in float_inputs(inner)
            )
            if has_frequencies:
                found |= region
    return found


def norm(square: ir.Node) -> set[ir.Node]:
    """The nodes from a square through its sum and root, to the division of the squared tensor."""
    if not _is_square(square) or not is_float32(x := required(square)) or is_constant(x):
        return set()
    sums = readers(square.outputs[0])
    if not sums or any(kind(node) not in ("ReduceMean", "ReduceSum") for node in sums):
        return set()
    region, pending = {square, *sums}, list(sums)
    while pending:
        for node in readers(pending.pop().outputs[0]):
            outer = [v for v in float_inputs(node) if v.producer() not in region]
            outer = [value for value in outer if not is_number(value)]
            if node in region or kind(node) not in _POINTWISE or node.graph is not square.graph:
                continue
            if not outer:
                pending.append(node)
            if not outer or (outer == [x] and kind(node) in ("Div", "Mul")):
                region.add(node)
    if not any(kind(node) in ("Pow", "Sqrt") for node in region - {square}):
        return set()
    return region


def is_float32(value: ir.Value) -> bool:
    """Whether the graph has the value in float32."""
    return value.dtype == ir.DataType.FLOAT


def mark(node: ir.Node) -> Upcast | None:
    """What the front end has noted about the node's precision."""
    return provenance.node_origin(node).upcast


def float_inputs(node: ir.Node) -> list[ir.Value]:
    """The float operands whose elements the node reads."""
    return [] if kind(node) == "Shape" else [value for value in present(node) if is_float(value)]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the value's elements."""
    return [node for node in value.consumers() if kind(node) != "Shape"]


def is_quantised(node: ir.Node) -> bool:
    """Whether the node comes from a quantiser, and so computes integers in floats."""
    return any(word in provenance.node_origin(node).operator for word in ("Quantize", "QLinear"))


def is_number(value: ir.Value) -> bool:
    """Whether the value is a constant of one element that training does not change."""
    tensor = value.const_value
    return tensor is not None and tensor.size == 1 and not provenance.is_trained(value)


def is_weight(value: ir.Value) -> bool:
    """Whether the constant is a weight of the source, by its mark or by its name."""
    origin = provenance.weight_origin(value)
    return origin is not None and (origin.trained or is_weight_name(origin.name))


def is_arithmetic(node: ir.Node) -> bool:
    """Whether the node is arithmetic, not a layer. A product with a frequency vector counts."""
    if kind(node) == LINEAR:
        weight = required(node, 1)
        return weight.shape is not None and weight.shape[1] == 1 and not is_weight(weight)
    return kind(node) in _ARITHMETIC and not (kind(node) == "Gather" and is_embedding(node))


def _is_square(node: ir.Node) -> bool:
    if kind(node) == "Pow":
        return scalar(node.inputs[1]) == 2
    return kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def float_ancestors(node: ir.Node) -> set[ir.Node]:
    """The node and those that compute its float operands."""
    found, pending = {node}, [node]
    while pending:
        for value in float_inputs(pending.pop()):
            if (maker := value.producer()) is not None and maker not in found:
                found.add(maker)
                pending.append(maker)
    return found
