"""Functions that LiteRT lacks, from those that it has. Each keeps its precision near 0."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends.tflite.elementwise import FLOATS_ONLY
from irconv.backends.tflite.graph import Graph, lowering
from irconv.backends.tflite.program import Tensor
from irconv.core.graph import kind

_HUGE = 1e9  # from here on, x * x + 1 is x * x in float32, and soon overflows
_LOG_SERIES = [(-1) ** n / (n + 1) for n in range(7)]
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)
]


@lowering("Tan", unless=FLOATS_ONLY)
def tan(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.DIV(g.SIN(g[x]), g.COS(g[x]))


@lowering("Atan", unless=FLOATS_ONLY)
def atan(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """ATAN2 does not broadcast."""
    return g.ATAN2(g[x], g.ADD(g.ZEROS_LIKE(g[x]), 1))


@lowering("Acos", "Asin", unless=FLOATS_ONLY)
def inverse_wave(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    other = g.SQRT(g.MUL(g.SUB(1, g[x]), g.ADD(g[x], 1)))
    return g.ATAN2(g[x], other) if kind(node) == "Asin" else g.ATAN2(other, g[x])


@lowering("Cosh", "Sinh", unless=FLOATS_ONLY)
def hyperbolic(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """Halving the exponent first keeps the largest finite results finite."""
    root = g.EXP(g.MUL(g.ABS(g[x]), 0.5))
    cosh = g.ADD(g.MUL(g.MUL(root, 0.5), root), g.DIV(g.DIV(0.5, root), root))
    return cosh if kind(node) == "Cosh" else g.MUL(g.TANH(g[x]), cosh)


@lowering("Asinh", unless=FLOATS_ONLY)
def asinh(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    size = g.ABS(g[x])
    square = g.MUL(size, size)
    near = _log1p(g, g.ADD(size, g.DIV(square, g.ADD(g.SQRT(g.ADD(square, 1)), 1))))
    return g.MUL(g.SIGN(g[x]), _or_far(g, size, near))


@lowering("Acosh", unless=FLOATS_ONLY)
def acosh(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    past = g.SUB(g[x], 1)
    return _or_far(g, g[x], _log1p(g, g.ADD(past, g.MUL(g.SQRT(past), g.SQRT(g.ADD(past, 2))))))


@lowering("Atanh", unless=FLOATS_ONLY)
def atanh(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.MUL(g.SUB(_log1p(g, g[x]), _log1p(g, g.NEG(g[x]))), 0.5)


@lowering("Erf", unless=FLOATS_ONLY)
def erf(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """From GELU, which is `z * (1 + erf(z / sqrt(2))) / 2`, and from the series near 0."""
    size = g.ABS(g[x])
    z = g.MUL(g.MINIMUM(size, 4), -math.sqrt(2))
    far = g.MUL(g.SIGN(g[x]), g.SUB(1, g.DIV(g.MUL(g.GELU(z), 2), z)))
    near = g.MUL(_polynomial(g, g.MUL(size, size), _ERF_SERIES), g[x])
    return g.SELECT_V2(g.LESS(size, 0.5), near, far)


def _polynomial(g: Graph, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = g.MUL(x, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = g.MUL(g.ADD(total, coefficient), x)
    return g.ADD(total, coefficients[0])


def _or_far(g: Graph, x: Tensor, near: Tensor) -> Tensor:
    return g.SELECT_V2(g.GREATER(x, _HUGE), g.ADD(g.LOG(x), math.log(2)), near)


def _log1p(g: Graph, x: Tensor) -> Tensor:
    near = g.MUL(_polynomial(g, x, _LOG_SERIES), x)
    return g.SELECT_V2(g.LESS(g.ABS(x), 0.1), near, g.LOG(g.ADD(x, 1)))
