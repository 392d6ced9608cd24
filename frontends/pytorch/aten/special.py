"""Logarithms, exponentials, angles and error functions, without overflow or cancellation.

Those that `core.ops.formulas` lists must keep its spelling, or no pass finds them again. In the
others, a branch that is not chosen gets a harmless argument, since its NaN would reach gradients.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.core.ops.formulas import ERFC_TAIL, ERFC_TERMS
from irconv.frontends.pytorch.aten.helpers import floating, promoted
from irconv.frontends.pytorch.aten.registry import aten, decomposition

_ROOT_PI = math.sqrt(math.pi)


@decomposition(aten.log1p)
def log1p(x: Tensor) -> Tensor:
    """log(1 + x) drops the digits of a small x, and 2 atanh(x / (x + 2)) keeps them."""
    x = floating(x)
    return torch.where(x.abs() < 0.5, 2 * torch.atanh(x / (x + 2)), torch.log(x + 1))


@decomposition(aten.expm1, aten.special_expm1)
def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1 drops the digits of a small x, and this product keeps them."""
    x = floating(x)
    return torch.tanh(x / 2) * (torch.exp(x) + 1)


@decomposition(aten.logaddexp)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Relative to the larger operand, so that nothing overflows."""
    return torch.maximum(a, b) + F.softplus(-_gap(a, b))


@decomposition(aten.logaddexp2)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    """Relative to the larger operand, so that nothing overflows."""
    return torch.maximum(a, b) + F.softplus(_gap(a, b) * -math.log(2)) / math.log(2)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, and 0 for two equal infinities."""
    return torch.where(a == b, 0, (a - b).abs())


@decomposition(aten.atan2)
def atan2(first: Tensor, second: Tensor) -> Tensor:
    """On the axes, the signs of the zeros choose the angle."""
    y, x = map(floating, promoted(first, second))
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, rise.sign(), rise / run)  # for 0 / 0 and inf / inf
    acute = torch.atan(slope)
    angle = torch.where(x.signbit(), math.pi - acute, acute)
    return torch.where(y.signbit(), -angle, angle)


@decomposition(aten.angle)
def angle(x: Tensor) -> Tensor:
    """The angle of an integer is a float."""
    return NotImplemented if x.is_floating_point() else floating(x).angle()


@decomposition(aten.xlogy.Tensor)
def xlogy(first: Tensor, second: Tensor) -> Tensor:
    """0 where x is 0, unless y is NaN."""
    x, y = map(floating, promoted(first, second))
    return x * torch.log(torch.where((x == 0) & ((y <= 0) | y.isinf()), 1, y))


@decomposition(aten.special_xlog1py)
def xlog1py(first: Tensor, second: Tensor) -> Tensor:
    """0 where x is 0, unless y is NaN."""
    x, y = map(floating, promoted(first, second))
    return x * torch.log1p(torch.where((x == 0) & ((y <= -1) | y.isinf()), 0, y))


@decomposition(aten.sinc, aten.special_sinc)
def sinc(x: Tensor) -> Tensor:
    """By its series near 0, where the quotient's slope loses its digits."""
    z = floating(x) * math.pi
    is_small = z.abs() < 0.01
    square, far = torch.where(is_small, z, 0) ** 2, torch.where(is_small, 1, z)
    return torch.where(is_small, 1 - square / 6 * (1 - square / 20), torch.sin(far) / far)


@decomposition(aten.logit)
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    """NaN stays NaN, also with `eps`."""
    x = floating(x)
    if eps is not None:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return torch.log(x / (1 - x))


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x^2) erfc(x) for x of at least ERFC_TAIL, by Laplace's continued fraction."""
    fraction = x = x.clamp(min=ERFC_TAIL)
    for term in range(ERFC_TERMS, 0, -1):
        fraction = x + torch.scalar_tensor(term / 2, dtype=x.dtype) / fraction
    return torch.scalar_tensor(1 / _ROOT_PI, dtype=x.dtype) / fraction


@decomposition(aten.erfc, aten.special_erfc)
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) is 0 from x = 4 on."""
    x = floating(x)
    return torch.where(x < ERFC_TAIL, 1 - torch.erf(x), torch.exp(-(x * x)) * _scaled_tail(x))


@decomposition(aten.special_erfcx)
def erfcx(x: Tensor) -> Tensor:
    """exp(x^2) erfc(x), whose factors overflow and underflow."""
    x = floating(x)
    near = x.clamp(max=ERFC_TAIL)
    head = torch.exp(near * near) * (1 - torch.erf(near))
    return torch.where(x < ERFC_TAIL, head, _scaled_tail(x))


@decomposition(aten.special_log_ndtr)
def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the normal distribution function."""
    t = floating(x) * math.sqrt(0.5)
    below, above = t.clamp(max=0), t.clamp(min=0)
    tail = torch.log(erfcx(-below) / 2) - below * below
    return torch.where(x < 0, tail, torch.log1p(erfc(above) / -2))


def _inverse_erf(size: Tensor, complement: Tensor) -> Tensor:
    """erfinv(size) for a size in [0, 1]. `complement` is 1 - size, with all its digits."""
    # Winitzki's approximation is within 0.4%, and each of Newton's steps doubles the digits.
    is_small, logarithm = size < 0.5, torch.log(complement.clamp(max=0.5) * (1 + size))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = torch.sqrt((torch.sqrt(middle * middle - logarithm / 0.147) - middle).clamp(min=0))
    x = torch.where(is_small, size * (_ROOT_PI / 2), x)
    for _ in range(3):
        near_zero = (size - torch.erf(x)) * torch.exp(x * x)
        scaled = erfcx(x)
        in_tail = (torch.log(scaled) - x * x - torch.log(complement)) * scaled
        x = x + torch.where(is_small, near_zero, in_tail) * (_ROOT_PI / 2)
    return torch.where(complement == 0, math.inf, x)


def _sign_or_one(x: Tensor) -> Tensor:
    """With `sign` and `abs`, an odd function would have no slope at 0."""
    return torch.where(x < 0, -1, 1).to(x.dtype)


@decomposition(aten.erfinv)
def erfinv(y: Tensor) -> Tensor:
    """NaN outside [-1, 1]."""
    y = floating(y)
    sign = _sign_or_one(y)
    return sign * _inverse_erf(y * sign, 1 - y * sign)


@decomposition(aten.special_ndtri)
def ndtri(p: Tensor) -> Tensor:
    """The quantile function of the normal distribution."""
    p = floating(p)
    centred = 2 * p - 1
    sign = _sign_or_one(centred)
    size = _inverse_erf(centred * sign, 2 * torch.minimum(p, 1 - p))
    return sign * size * math.sqrt(2)
