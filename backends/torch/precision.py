"""Decides what the module computes in float32 after it is converted, as by `half()`.

The PyTorch front end marks the nodes that follow a `.float()`. An ONNX file has lost those calls,
so the usual ones are also derived from the dataflow:

- Floats that come from integers alone, such as positions and masks, are float32 until they meet
  the module's own floats.
- Positions on their way to a sine, a rounding or a comparison are computed in float32, with the
  constants that they meet.
- A spelled-out norm takes its sum of squares in float32, and its result follows its input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.torch.modes import is_mode_branch, tensors_read
from irconv.core import provenance
from irconv.core.graph import (
    array,
    attribute,
    is_constant,
    is_embedding,
    is_float,
    kind,
    made_by,
    present,
    rank,
    required,
    scalar,
    subgraphs,
    walk,
)
from irconv.core.names import is_weight_name
from irconv.core.ops import families
from irconv.core.ops.operators import ATTENTION, LINEAR
from irconv.core.provenance import Upcast

FLOAT32_BUFFER = "Float32"
FLOAT32_BUFFER_SOURCE = f'''
class {FLOAT32_BUFFER}(nn.Module):
    """A constant that stays float32 when the model is converted, as by `half()`."""

    def __init__(self, values: torch.Tensor, persistent: bool = True) -> None:
        super().__init__()
        self.values = nn.Buffer(values, persistent=persistent)

    def _apply(self, fn, recurse=True):
        moved = fn(self.values)
        self.values = moved if moved.dtype == torch.float32 else self.values.to(moved.device)
        return self

    def forward(self) -> torch.Tensor:
        return self.values.float()
'''

_LOWEST = float(np.finfo(np.float32).min)
_WAVES = {"Cos", "Sin", "Tan"}
_ROUNDINGS = {"Ceil", "Floor", "Mod", "Round", *families.COMPARISONS}
_PROMOTING = (families.BROADCASTING - {"PRelu"}) | {"Concat"}  # PyTorch takes the wider dtype
_POINTWISE = (families.ELEMENTWISE - {"PRelu"}) | families.RESHAPES | {"Expand"}
_ARITHMETIC = _POINTWISE | families.REDUCTIONS | {"Concat", "CumSum", "Einsum", "MatMul", LINEAR}
_ARITHMETIC |= {"ConstantOfShape", "Gather", "Range", "Slice", "Split", "Tile", "Transpose"}

_MOVES = families.RESHAPES | {"Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_UPCASTABLE = _ARITHMETIC | {"Identity", "LogSoftmax", "Pad", "Softmax", "TopK"}


class Precision:
    """Which nodes and values of one graph stay in float32, and where casts are needed."""

    def __init__(self, graph: ir.Graph) -> None:
        self.upcast: set[ir.Node] = set()  # nodes whose operands are made float32 first
        self.float32: set[ir.Value] = set()  # values that are float32 in a module of any dtype
        self.cast_back: dict[ir.Value, ir.Value] = {}  # results, to the dtype of another value
        self.source: dict[ir.Value, ir.Value] = {}  # the input whose dtype a float32 output gets
        nodes = list(walk(graph))
        if any(map(_is_quantised, nodes)):  # it computes integers in float32, so it cannot convert
            return
        self._upcast_positions(graph, nodes)
        # A method's inputs are taken to have the module's dtype.
        if all(is_mode_branch(node) for node in nodes if subgraphs(node)):
            self._upcast_marked(nodes)
        for node in nodes:
            if node not in self.upcast and not self._stays_float32(node):
                self._upcast_norm(node)
            if node in self.upcast or self._stays_float32(node):
                results = [y for y in node.outputs if is_float32(y) and y not in self.cast_back]
                self.float32.update(results)
        self._follow_inputs(graph, nodes)

    def needs_cast(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether the node needs this float32 value cast to the module's dtype."""
        result = node.outputs[0]
        if value not in self.float32 or node in self.upcast or subgraphs(node):
            return False
        is_mask = kind(node) == ATTENTION and value not in node.inputs[:3]  # the call casts it
        return is_float32(result) and result not in self.float32 and rank(value) > 0 and not is_mask

    def always_needs_cast(self, value: ir.Value) -> bool:
        """Whether every reader needs the cast, so that one cast can serve them all."""
        return not value.is_graph_output() and all(
            self.needs_cast(node, value) for node in _readers(value)
        )

    def dtype_reference(self, values: Iterable[ir.Value]) -> ir.Value | None:
        """One of the values that has the module's dtype, to cast others to."""
        own = (v for v in values if is_float32(v) and v not in self.float32 and rank(v))
        return next((value for value in own if not is_constant(value)), None)

    def keeps(self, constant: ir.Value) -> bool:
        """Whether a constant stays float32 after `half()`. Weights never do."""
        return not _is_weight(constant) and self.upcast.issuperset(_readers(constant))

    def _stays_float32(self, node: ir.Node) -> bool:
        if is_mode_branch(node):
            return all(value in self.float32 for value in tensors_read(node) if is_float(value))
        others = [value for value in _floats(node) if value not in self.float32]
        if subgraphs(node) or all(map(_is_number, others)):
            return not subgraphs(node)
        leads = any(value in self.float32 and rank(value) for value in _floats(node))
        return leads and kind(node) in _PROMOTING and all(map(is_constant, others))

    def _follow_inputs(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
        """Cast each float32 output to its input's dtype, unless the source returns float32."""
        behind = {x: x for x in graph.inputs if is_float32(x)}
        for node in nodes:
            if origins := [behind[x] for x in _floats(node) if x in behind]:
                behind |= dict.fromkeys(node.outputs, origins[0])
        for y in graph.outputs:
            maker = y.producer()
            if maker and y in self.float32 and y in behind and _mark(maker) is not Upcast.OUTPUT:
                self.source[y] = behind[y]

    def _upcast_marked(self, nodes: Sequence[ir.Node]) -> None:
        """Upcast the marked regions. A lone kernel is skipped, since it accumulates in float32."""
        marked = {
            node
            for node in nodes
            if _mark(node) and kind(node) in _UPCASTABLE and _floats(node)
            if not (kind(node) == "Gather" and is_embedding(node))
        }
        while marked:
            region = [marked.pop()]
            for node in region:
                joined = marked.intersection([*node.predecessors(), *node.successors()])
                marked -= joined
                region += joined
            kernels = sum(kind(node) not in _MOVES for node in region)
            is_returned = any(_mark(node) is Upcast.OUTPUT for node in region)
            if kernels > (0 if is_returned else 1):
                self.upcast.update(region)

    def _upcast_positions(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
        # Floats that no layer has touched, and whether they depend on a float input, as a time may.
        plain = {value: True for value in graph.inputs if is_float32(value)}
        for node in nodes:
            computed = [value for value in _floats(node) if not is_constant(value)]
            if not all(value in plain for value in computed) or not _is_arithmetic(node):
                continue
            reads_input = any(plain[value] for value in computed)
            plain |= dict.fromkeys(filter(is_float32, node.outputs), reads_input)
            rounds = kind(node) in _ROUNDINGS or (
                kind(node) == "Cast" and not is_float(node.outputs[0])
            )
            if computed and (kind(node) in _WAVES or (rounds and not reads_input)):
                region = _float_ancestors(node)
                # The sine of a plain input needs no more precision than that input has.
                has_frequencies = any(
                    not (plain.get(value) or _is_number(value))
                    for inner in region
                    for value in _floats(inner)
                )
                if has_frequencies:
                    self.upcast |= region

    def _upcast_norm(self, square: ir.Node) -> None:
        """Upcast from a square through its sum and root, to the division of the squared tensor."""
        if not _is_square(square) or not is_float32(x := required(square)) or is_constant(x):
            return
        sums = _readers(square.outputs[0])
        if not sums or any(kind(node) not in ("ReduceMean", "ReduceSum") for node in sums):
            return
        region, pending = {square, *sums}, list(sums)
        while pending:
            for node in _readers(pending.pop().outputs[0]):
                outer = [v for v in _floats(node) if v.producer() not in region]
                outer = [value for value in outer if not _is_number(value)]
                if node in region or kind(node) not in _POINTWISE or node.graph is not square.graph:
                    continue
                if not outer:
                    pending.append(node)
                if not outer or (outer == [x] and kind(node) in ("Div", "Mul")):
                    region.add(node)
        if not any(kind(node) in ("Pow", "Sqrt") for node in region - {square}):
            return
        self.upcast |= region
        for y in (node.outputs[0] for node in region):
            if is_float32(y) and (y.is_graph_output() or not region.issuperset(_readers(y))):
                self.cast_back[y] = x


def is_float32(value: ir.Value) -> bool:
    """Whether the graph has the value in float32."""
    return value.dtype == ir.DataType.FLOAT


def is_lowest(value: ir.Value) -> bool:
    """Whether the value is what the source wrote as `torch.finfo(dtype).min`."""
    return is_float32(value) and _is_number(value) and scalar(value) == _LOWEST


def is_finite_mask(value: ir.Value) -> bool:
    """Whether the value only selects among finite constants, one of which is the lowest float32.

    A cast to half precision turns that into -inf, and a fully masked row into NaN.
    """
    fills, pending = set[float](), [value]
    for x in pending:
        if is_constant(x):
            fills.update((float(array(x).min(initial=0)), float(array(x).max(initial=0))))
        elif node := made_by(x, "ConstantOfShape"):
            fills.add(float(np.sum(attribute(node, "value", 0))))
        elif node := made_by(x, "Where", *_MOVES):
            pending += [operand for operand in _floats(node) if operand not in pending]
        else:
            return False
    return _LOWEST in fills and all(map(math.isfinite, fills))


def _mark(node: ir.Node) -> Upcast | None:
    return provenance.node_origin(node).upcast


def _floats(node: ir.Node) -> list[ir.Value]:
    return [] if kind(node) == "Shape" else [value for value in present(node) if is_float(value)]


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if kind(node) != "Shape"]


def _is_quantised(node: ir.Node) -> bool:
    return any(word in provenance.node_origin(node).operator for word in ("Quantize", "QLinear"))


def _is_number(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.size == 1 and not provenance.is_trained(value)


def _is_weight(value: ir.Value) -> bool:
    origin = provenance.weight_origin(value)
    return origin is not None and (origin.trained or is_weight_name(origin.name))


def _is_arithmetic(node: ir.Node) -> bool:
    """Whether the node is arithmetic, not a layer. A product with a frequency vector counts."""
    if kind(node) == LINEAR:
        weight = required(node, 1)
        return weight.shape is not None and weight.shape[1] == 1 and not _is_weight(weight)
    return kind(node) in _ARITHMETIC and not (kind(node) == "Gather" and is_embedding(node))


def _is_square(node: ir.Node) -> bool:
    if kind(node) == "Pow":
        return scalar(node.inputs[1]) == 2
    return kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def _float_ancestors(node: ir.Node) -> set[ir.Node]:
    """The node and those that compute its float operands."""
    found, pending = {node}, [node]
    while pending:
        for value in _floats(pending.pop()):
            if (maker := value.producer()) is not None and maker not in found:
                found.add(maker)
                pending.append(maker)
    return found
