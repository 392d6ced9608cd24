"""Activations whose ONNX function body is missing, inexact or needlessly long."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import attribute, required
from irconv.core.kinks import Kink
from irconv.core.ops import limits
from irconv.passes.decompose.gradients import prefer_first_at_ties
from irconv.passes.decompose.registry import decomposition, remedy


@decomposition("HardSigmoid")
def hard_sigmoid(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float, beta: float) -> ir.Value:
    return b.Clip(b.Add(b.Mul(x, alpha), beta), 0, 1)


@decomposition("HardSwish")
def hard_swish(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Avoids ReLU6, which TensorFlow's optimiser would fuse into a hard swish again."""
    return b.Mul(x, hard_sigmoid(b, node, x, alpha=1 / 6, beta=0.5))


@decomposition("Softplus")
def softplus(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """ONNX's own function body overflows past 88."""
    return b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1)))


@decomposition("PRelu")
def prelu(b: Builder, node: ir.Node, x: ir.Value, slope: ir.Value) -> ir.Value:
    return b.Where(b.Greater(x, 0), x, b.Mul(x, slope))


@decomposition("Selu")
def selu(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float, gamma: float) -> ir.Value:
    return b.Mul(b.Elu(x, alpha=alpha), gamma)


@decomposition("Elu")
def elu(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float) -> ir.Value:
    return b.Where(b.Greater(x, 0), x, b.Mul(b.Sub(b.Exp(b.Min(x, 0)), 1), alpha))


@decomposition("Clip")
def clip(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    low: ir.Value | None = None,
    high: ir.Value | None = None,
) -> ir.Value:
    if kink := provenance.kink(node):
        prefer_first_at_ties(b)
    if low is not None:
        pair = x, b.Reshape(low, [])
        x = b.Max(*(pair[::-1] if kink in (Kink.FLAT, Kink.FLAT_BELOW) else pair))
    if high is not None:
        pair = x, b.Reshape(high, [])
        x = b.Min(*(pair[::-1] if kink is Kink.FLAT else pair))
    return x


@remedy(limits.MASKED_ROWS)
def softmax_from_logarithm(b: Builder, node: ir.Node) -> ir.Value:
    return b.Exp(b.LogSoftmax(required(node), axis=attribute(node, "axis", -1)))
