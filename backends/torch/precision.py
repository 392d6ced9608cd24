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
from irconv.core import upcasts
from irconv.core.graph import (
    array,
    attribute,
    is_constant,
    is_float,
    kind,
    made_by,
    rank,
    required,
    scalar,
    subgraphs,
    walk,
)
from irconv.core.ops import families
from irconv.core.ops.operators import ATTENTION, STACK
from irconv.core.provenance import Upcast
from irconv.core.upcasts import (
    MOVES,
    float_inputs,
    is_float32,
    is_number,
    is_quantised,
    is_weight,
    mark,
    readers,
)

FLOAT32_BUFFER = "Float32"
FLOAT32_BUFFER_SOURCE = f'''
class {FLOAT32_BUFFER}(nn.Module):
    """A constant that stays float32 when the model is converted, as by `half()`."""

    def __init__(self, values: Tensor, persistent: bool = True) -> None:
        super().__init__()
        self.values = nn.Buffer(values, persistent=persistent)

    def _apply(self, fn, recurse=True):
        moved = fn(self.values)
        self.values = moved if moved.dtype == torch.float32 else self.values.to(moved.device)
        return self

    def forward(self) -> Tensor:
        return self.values.float()
'''

_LOWEST = float(np.finfo(np.float32).min)
_PROMOTING = (families.BROADCASTING - {"PRelu"}) | {"Concat", STACK}  # to the wider dtype


class Precision:
    """Which nodes and values of one graph stay in float32, and where casts are needed."""

    def __init__(self, graph: ir.Graph) -> None:
        self.upcast: set[ir.Node] = set()  # nodes whose operands are made float32 first
        self.float32: set[ir.Value] = set()  # values that are float32 in a module of any dtype
        self.cast_back: dict[ir.Value, ir.Value] = {}  # results, to the dtype of another value
        self.source: dict[ir.Value, ir.Value] = {}  # the input whose dtype a float32 output gets
        nodes = list(walk(graph))
        if any(map(is_quantised, nodes)):  # it computes integers in float32, so it cannot convert
            return
        self.upcast |= upcasts.positions(graph)
        # A method's inputs are taken to have the module's dtype.
        if all(is_mode_branch(node) for node in nodes if subgraphs(node)):
            self.upcast |= upcasts.marked(graph)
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
            self.needs_cast(node, value) for node in readers(value)
        )

    def dtype_reference(self, values: Iterable[ir.Value]) -> ir.Value | None:
        """One of the values that has the module's dtype, to cast others to."""
        own = (v for v in values if is_float32(v) and v not in self.float32 and rank(v))
        return next((value for value in own if not is_constant(value)), None)

    def mixed_state(self, loop: ir.Node) -> list[ir.Value]:
        """A Loop's float32 initial values, where a step adds floats of the module's dtype."""
        (body,) = subgraphs(loop)
        state = list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False))
        wide = self.float32.difference(y for node in walk(body) for y in node.outputs)
        wide |= {inner for initial, inner, _ in state if initial in self.float32}
        for node in body:
            read = [x for x in tensors_read(node) if is_float(x) and not is_number(x)]
            wide.update(node.outputs if wide.issuperset(read) else ())
        return [x for x, _, result in state if x and x in self.float32 and result not in wide]

    def keeps(self, constant: ir.Value) -> bool:
        """Whether a constant stays float32 after `half()`. Weights never do."""
        return not is_weight(constant) and self.upcast.issuperset(readers(constant))

    def _stays_float32(self, node: ir.Node) -> bool:
        if is_mode_branch(node):
            return all(value in self.float32 for value in tensors_read(node) if is_float(value))
        others = [value for value in float_inputs(node) if value not in self.float32]
        if subgraphs(node) or all(map(is_number, others)):
            return not subgraphs(node)
        leads = any(value in self.float32 and rank(value) for value in float_inputs(node))
        return leads and kind(node) in _PROMOTING and all(map(is_constant, others))

    def _follow_inputs(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
        """Cast each float32 output to its input's dtype, unless the source returns float32."""
        behind = {x: x for x in graph.inputs if is_float32(x)}
        for node in nodes:
            if origins := [behind[x] for x in float_inputs(node) if x in behind]:
                behind |= dict.fromkeys(node.outputs, origins[0])
        for y in graph.outputs:
            maker = y.producer()
            if maker and y in self.float32 and y in behind and mark(maker) is not Upcast.OUTPUT:
                self.source[y] = behind[y]

    def _upcast_norm(self, square: ir.Node) -> None:
        """Upcast a spelled-out norm, and give its results the dtype of the squared tensor."""
        region = upcasts.norm(square)
        self.upcast |= region
        for y in (node.outputs[0] for node in region):
            if is_float32(y) and (y.is_graph_output() or not region.issuperset(readers(y))):
                self.cast_back[y] = required(square)


def is_lowest(value: ir.Value) -> bool:
    """Whether the value is what the source wrote as `torch.finfo(dtype).min`."""
    return is_float32(value) and is_number(value) and scalar(value) == _LOWEST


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
        elif node := made_by(x, "Where", *MOVES):
            pending += [operand for operand in float_inputs(node) if operand not in pending]
        else:
            return False
    return _LOWEST in fills and all(map(math.isfinite, fills))
