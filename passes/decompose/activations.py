"""Activations whose ONNX function body is missing or longer than it need be."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import limits
from irconv.core.builder import Builder
from irconv.core.graph import attribute, required
from irconv.passes.decompose.registry import decomposition, remedy


@decomposition("HardSigmoid")
def hard_sigmoid(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float, beta: float) -> ir.Value:
    return b.Clip(b.Add(b.Mul(x, alpha), beta), 0, 1)


@decomposition("HardSwish")
def hard_swish(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Without ReLU6, which TensorFlow's optimiser would take for a hard swish again."""
    return b.Mul(x, hard_sigmoid(b, node, x, alpha=1 / 6, beta=0.5))


@decomposition("Softplus")
def softplus(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """ONNX's own function body overflows past 88."""
    return b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1)))


@decomposition("PRelu")
def prelu(b: Builder, node: ir.Node, x: ir.Value, slope: ir.Value) -> ir.Value:
    return b.Where(b.Less(x, 0), b.Mul(x, slope), x)


@decomposition("Selu")
def selu(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float, gamma: float) -> ir.Value:
    return b.Mul(b.Elu(x, alpha=alpha), gamma)


@decomposition("Elu")
def elu(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float) -> ir.Value:
    return b.Where(b.Less(x, 0), b.Mul(b.Sub(b.Exp(b.Min(x, 0)), 1), alpha), x)


@decomposition("Clip")
def clip(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    low: ir.Value | None = None,
    high: ir.Value | None = None,
) -> ir.Value:
    x = x if low is None else b.Max(x, b.Reshape(low, []))
    return x if high is None else b.Min(x, b.Reshape(high, []))


@remedy(limits.MASKED_ROWS)
def softmax_from_logarithm(b: Builder, node: ir.Node) -> ir.Value:
    return b.Exp(b.LogSoftmax(required(node), axis=attribute(node, "axis", -1)))
