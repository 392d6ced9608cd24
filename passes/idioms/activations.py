"""Recognise the activations that exporters spell out, however they are bracketed.

x * Sigmoid(x)                                  ->  Silu(x)
x * HardSigmoid(x), x * Clip(x + 3, 0, 6) / 6   ->  HardSwish(x)
0.5 * x * (1 + Erf(x / sqrt(2)))                ->  Gelu(x)
0.5 * x * (1 + Tanh(0.79788 * x + 0.03568 * x^3))   ->  Gelu<approximate = "tanh">(x)
x * Tanh(Softplus(x))                           ->  Mish(x)
Clip(Relu(x), max=6), Min(Relu(x), 6)           ->  Clip(x, 0, 6)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    kind,
    made_by,
    made_only_for,
    operand,
    rank,
    required,
)
from irconv.core.ops.operators import SILU
from irconv.passes.idioms.polynomials import Polynomial, equals, near, number, operands, term
from irconv.passes.registry import rule_pass

rules = rule_pass("raise-activations", "Recognise spelled-out activations")
_GATES = "Clip", "Erf", "HardSigmoid", "Sigmoid", "Tanh"


@dataclass(frozen=True)
class _Spelling:
    operator: str
    inner: Polynomial  # what enters the gate
    outer: Polynomial  # the result
    settings: dict[str, object] = field(default_factory=dict)


def _spellings(gate: ir.Node, x: ir.Value) -> Iterator[_Spelling]:
    """The activations of `x` that can be written with this gate."""
    name, y = kind(gate), gate.outputs[0]
    plain, gated = term(x), term(x, y)
    if name == "Sigmoid":
        yield _Spelling(SILU, {plain: 1}, {gated: 1})
    elif name == "Erf":
        for sign in (1, -1):  # erfc(-z) is 1 - erf(-z)
            yield _Spelling("Gelu", {plain: sign * math.sqrt(0.5)}, {plain: 0.5, gated: sign / 2})
    elif name == "Tanh":
        slope = math.sqrt(2 / math.pi)
        cubic = {plain: slope, term(x, x, x): slope * 0.044715}
        yield _Spelling("Gelu", cubic, {plain: 0.5, gated: 0.5}, {"approximate": "tanh"})
    elif name == "HardSigmoid":
        if near(attribute(gate, "alpha"), 1 / 6, x) and attribute(gate, "beta", 0.5) == 0.5:
            yield _Spelling("HardSwish", {plain: 1}, {gated: 1})
    elif number(operand(gate, 1)) == 0 and (top := number(operand(gate, 2))) in (1, 6):
        ramp = {plain: top / 6, term(): top / 2}
        yield _Spelling("HardSwish", ramp, {gated: 1 / top})
        yield _Spelling("HardSigmoid", ramp, {term(y): 1 / top}, {"alpha": 1 / 6})


@rules.on("Mul", "Div", "Add", "Sub")
def gated(b: Builder, node: ir.Node) -> ir.Value | None:
    y = node.outputs[0]
    gates = (made_by(value, *_GATES) for value in operands(y, 4)) if is_float(y) else ()
    for gate in filter(None, gates):
        for x in operands(required(gate)):
            if is_constant(x) or len(x.shape or ()) != rank(y):
                continue
            leaves = x, gate.outputs[0]
            for form in _spellings(gate, x):
                if equals(required(gate), leaves, form.inner) and equals(y, leaves, form.outer):
                    return b.op(form.operator, x, **form.settings)
    return None


@rules.on("Mul")
def mish(b: Builder, node: ir.Node) -> ir.Value | None:
    for x, gate in (node.inputs, node.inputs[::-1]):
        tanh = made_by(gate, "Tanh")
        if tanh and (soft := made_by(tanh.inputs[0], "Softplus")) and soft.inputs[0] is x:
            return b.Mish(x)
    return None


@rules.on("Clip", "Min")
def capped_relu(b: Builder, node: ir.Node) -> ir.Value | None:
    if provenance.kink(node):  # the two bounds differ in their gradients
        return None
    relu = made_only_for(node.inputs[0], "Relu")
    if kind(node) == "Clip":
        top = number(operand(node, 2)) if operand(node, 1) is None else None
    else:
        top = number(node.inputs[1]) if len(node.inputs) == 2 else None
    if relu is None or top is None or top <= 0 or dims(relu.outputs[0]) != dims(node.outputs[0]):
        return None
    return b.Clip(relu.inputs[0], 0, top)
