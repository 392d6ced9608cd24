"""Recognise the activations that exporters spell out.

x * Sigmoid(x)                                  ->  Silu(x)
x * HardSigmoid(x), x * Clip(x + 3, 0, 6) / 6   ->  HardSwish(x)
0.5 * x * (1 + Erf(x / sqrt(2)))                ->  Gelu(x)
Clip(Relu(x), max=6), Min(Relu(x), 6)           ->  Clip(x, 0, 6)
"""

from __future__ import annotations

import math

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_float,
    kind,
    made_by,
    made_only_for,
    operand,
    required,
    scalar,
)
from irconv.core.operators import SILU
from irconv.core.provenance import is_trained
from irconv.core.rewriting import Rules

rules = Rules()


def run(model: ir.Model) -> bool:
    return rules.apply(model)


def _near(found: float | None, wanted: float) -> bool:
    """Equal but for float32's rounding, or that of a constant typed with six digits."""
    return found is not None and math.isclose(found, wanted, rel_tol=5e-6)


def _product(node: ir.Node, depth: int = 2) -> tuple[float, list[ir.Value]] | None:
    """A Mul or Div as a number times a list of tensors, however it is bracketed."""
    number, factors = 1.0, list[ir.Value]()
    for index, value in enumerate((required(node), required(node, 1))):
        known = None if is_trained(value) else scalar(value)
        inner = made_only_for(value, "Mul", "Div")
        if index == 1 and kind(node) == "Div":
            if not known:
                return None
            number /= known
        elif known is not None:
            number *= known
        elif depth and inner and (part := _product(inner, depth - 1)):
            number, factors = number * part[0], factors + part[1]
        else:
            factors.append(value)
    return number, factors


def _offset_of(value: ir.Value | None, amount: float) -> ir.Value | None:
    """The `x` of `x + amount`."""
    if node := made_by(value, "Add"):
        for index in (0, 1):
            if _near(scalar(node.inputs[index]), amount):
                return node.inputs[1 - index]
    return None


def _gate(gate: ir.Value, x: ir.Value) -> tuple[str, float] | None:
    """The activation that `number * x * gate` is, and that number."""
    if (node := made_by(gate, "Sigmoid")) and node.inputs[0] is x:
        return SILU, 1.0
    if (node := made_by(gate, "HardSigmoid")) and node.inputs[0] is x:
        usual = _near(attribute(node, "alpha"), 1 / 6) and attribute(node, "beta", 0.5) == 0.5
        return ("HardSwish", 1.0) if usual else None
    if (node := made_by(gate, "Clip")) and _offset_of(node.inputs[0], 3) is x:
        bounds = scalar(operand(node, 1)), scalar(operand(node, 2))
        return ("HardSwish", 1 / 6) if bounds == (0, 6) else None
    erf = made_by(_offset_of(gate, 1), "Erf")
    if erf and (node := made_by(erf.inputs[0], "Mul", "Div")) and (scaled := _product(node, 0)):
        return ("Gelu", 0.5) if scaled[1] == [x] and _near(scaled[0], math.sqrt(0.5)) else None
    return None


@rules.on("Mul", "Div")
def gated(b: Builder, node: ir.Node) -> ir.Value | None:
    product = _product(node) if is_float(node.outputs[0]) else None
    if product is None or len(product[1]) != 2:
        return None
    for x, gate in (product[1], product[1][::-1]):
        found = _gate(gate, x)
        if found and _near(product[0], found[1]) and dims(x) == dims(node.outputs[0]):
            return b.op(found[0], x)
    return None


@rules.on("Clip", "Min")
def capped_relu(b: Builder, node: ir.Node) -> ir.Value | None:
    relu = made_only_for(node.inputs[0], "Relu")
    if kind(node) == "Clip":
        top = scalar(operand(node, 2)) if operand(node, 1) is None else None
    else:
        top = scalar(node.inputs[1]) if len(node.inputs) == 2 else None
    if relu is None or top is None or top <= 0 or dims(relu.outputs[0]) != dims(node.outputs[0]):
        return None
    return b.Clip(relu.inputs[0], 0, top)
