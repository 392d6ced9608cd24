"""LSTM, GRU and RNN nodes in the plain form that frameworks have a layer for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.graph import attribute, dtype, kind, operand, required
from irconv.core.ops import limits
from irconv.core.ops.support import limit
from irconv.core.training import Kind

ATTRIBUTES = ("activations", "direction", "hidden_size", "linear_before_reset")

_GATES = {"LSTM": "iofc", "GRU": "zrh", "RNN": "h"}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


@limit("other activations than the usual")
def _UNUSUAL_ACTIVATIONS(node: ir.Node) -> bool:
    usual, given = _ACTIVATIONS[kind(node)], attribute(node, "activations") or []
    return any(name.lower() != usual[i % len(usual)] for i, name in enumerate(given))


@limit("a dropout mask for each direction")
def MASK_PER_DIRECTION(node: ir.Node) -> bool:
    drops = provenance.behaviour(node, Kind.STEP_DROPOUT) is not None
    return drops and attribute(node, "direction") == "bidirectional"


LIMITS = (
    limits.computed("weights", 1, 2, 3),
    limits.attribute_outside("direction", "forward", "bidirectional"),
    _UNUSUAL_ACTIVATIONS,
)


@dataclass(frozen=True)
class Direction:
    """The weights of one direction, each with its gates along the first axis."""

    kernel: ir.Value
    recurrent_kernel: ir.Value
    bias: ir.Value
    recurrent_bias: ir.Value


def hidden_size(node: ir.Node) -> int:
    """The size of the state, read from the recurrent weights."""
    return weights.shape_of(required(node, 2))[-1]


def directions(node: ir.Node, gates: str) -> list[Direction]:
    """The weights of each direction, with the gates in the order given by ONNX's letters."""
    kernel, recurrent, size = required(node, 1), required(node, 2), hidden_size(node)
    count, rows, _ = weights.shape_of(kernel)
    biases = operand(node, 3) or weights.from_array(np.zeros((count, 2 * rows), dtype(kernel)))
    starts = [size * _GATES[kind(node)].index(gate) for gate in gates]

    def part(weight: ir.Value, index: int, offset: int = 0) -> ir.Value:
        own = weights.take(weight, 0, [(index, index + 1)])
        own = weights.reshape(own, weights.shape_of(own)[1:])
        return weights.take(own, 0, [(offset + start, offset + start + size) for start in starts])

    return [
        Direction(part(kernel, i), part(recurrent, i), part(biases, i), part(biases, i, rows))
        for i in range(count)
    ]
