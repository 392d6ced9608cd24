"""Functions whose textbook formulas lose small results, overflow, or fail at zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from irconv.frontends.tensorflow.translations.builder import Builder, Tensor
from irconv.frontends.tensorflow.translations.registry import translates

# log(erfc(z) * exp(z * z) / t) for t = 2 / (2 + z) and z >= 0, highest power of t first.
# A Chebyshev fit, with an error below 1e-8.
_ERFC = (
    *(-0.1652334094, 0.9104013140, -1.9928097261, 2.0782997389, -0.9178286850, 0.1396656054),
    *(-0.1499496903, -0.0985540270, 0.0869568604, 0.3745360562, 1.0000287688, -1.2655128144),
)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The highest power comes first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _factored(x: Tensor) -> tuple[float, list[str]]:
    """The tensor as a number times a product of tensors."""
    if (known := x.static) is not None and known.size == 1:
        return float(known.item()), []
    if negated := x.made_by("Neg"):
        number, names = _factored(negated[0])
        return -number, names
    for operators, exponent in ((("Mul",), 1), (("RealDiv", "Div"), -1)):
        operands = x.made_by(*operators)
        if any(side.static is not None for side in operands):
            (left, names), (right, others) = map(_factored, operands)
            if right and (exponent == 1 or not others):
                return left * right**exponent, names + others
    return 1.0, [x.origin.name]


def _is_gelu(b: Builder, z: Tensor) -> bool:
    """Whether the node computes erfc(-x / sqrt(2)), and the result is only multiplied."""
    is_multiplied = all(reader.type == "Mul" for reader in b.readers(b.outputs[0]))
    if not is_multiplied or not math.isclose(_factored(z)[0], -math.sqrt(0.5), rel_tol=1e-2):
        return False
    factors = (Tensor(b, name) for node in b.readers(b.outputs[0]) for name in node.input)
    return any(_factored(factor)[1] == _factored(z)[1] for factor in factors)


@translates("Erfc")
def erfc(b: Builder, x: Tensor) -> Tensor:
    """1 - erf(x) is 0 from x = 4 on. GELU keeps that form, which is how it is recognised."""
    if _is_gelu(b, x):
        return 1 - b.Erf(x)
    wide = b.cast(x, np.float64 if x.dtype == np.float64 else np.float32)
    z = b.Where(x < 0, -wide, wide)  # Abs has no slope at 0
    t = 2 / (2 + z)
    tail = b.cast(t * b.Exp(polynomial(t, _ERFC) - z * z), x.dtype)
    return b.Where(x < 0, 2 - tail, tail)


@translates("Expm1")
def expm1(b: Builder, x: Tensor) -> Tensor:
    return b.Tanh(x * 0.5) * (b.Exp(x) + 1)


@translates("Log")
def log(b: Builder, x: Tensor) -> Tensor:
    """tf2onnx narrows float64 to float32."""
    return b.Log(x)


@translates("Log1p")
def log1p(b: Builder, x: Tensor) -> Tensor:
    """The last factor makes up for the rounding of 1 + x."""
    total = x + 1
    is_itself = b.Equal(total, 1) | b.Equal(x, np.inf)
    total = b.Where(is_itself, 2, total)  # a NaN in the other branch would reach the gradient
    return b.Where(is_itself, x, b.Log(total) * (x / (total - 1)))


@translates("Inv")
def reciprocal(b: Builder, x: Tensor) -> Tensor:
    return 1 / x


@translates("MulNoNan")
def multiply_no_nan(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.Where(b.Equal(y, 0), 0, x * y)


@translates("DivNoNan")
def divide_no_nan(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """It never divides by 0, which would make the gradient NaN."""
    is_zero = b.Equal(y, 0)
    return b.Where(is_zero, 0, x / b.Where(is_zero, 1, y))


@translates("Xdivy", "Xlogy", "Xlog1py")
def zero_where_x_is(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Where x is 0, a harmless y keeps the gradients finite."""
    is_zero = b.Equal(x, 0)
    y = b.Where(is_zero, 1, y)
    if b.operator == "Xdivy":
        return b.Where(is_zero, 0, x / y)
    return b.Where(is_zero, 0, x * (log if b.operator == "Xlogy" else log1p)(b, y))


@translates("Atan2")
def atan2(b: Builder, y: Tensor, x: Tensor) -> Tensor:
    """Spelled as in `core.ops.formulas`, so that a target's own function gives the gradients."""

    def is_negative(z: Tensor) -> Tensor:
        return (z < 0) | (b.Reciprocal(z) < 0)  # the second holds for -0.0

    height, width = b.Abs(y), b.Abs(x)
    slope = b.Where(b.Equal(height, width), b.Sign(height), height / width)
    angle = b.Atan(slope)
    angle = b.Where(is_negative(x), math.pi - angle, angle)
    return b.Where(is_negative(y), -angle, angle)


@translates("IsInf")
def is_infinite(b: Builder, x: Tensor) -> Tensor:
    return b.IsInf(x if x.dtype == np.float64 else b.cast(x, np.float32))


@translates("IsFinite")
def is_finite(b: Builder, x: Tensor) -> Tensor:
    return b.Abs(x) < np.inf


@translates("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: Builder, logits: Tensor, labels: Tensor) -> Tensor:
    """tf2onnx takes the logarithm of a probability, which may have underflowed."""
    picked = b.GatherElements(b.LogSoftmax(logits, axis=1), b.Unsqueeze(labels, [1]), axis=1)
    return -b.Squeeze(picked, [1])


@translates("L2Normalization")
def normalise_length(b: Builder, x: Tensor) -> Tensor:
    """TFLite's operator. It divides by at least 1e-6."""
    return x / b.Max(b.ReduceL2(x, [-1]), 1e-6)
