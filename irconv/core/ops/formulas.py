"""Elementwise functions that ONNX lacks, each as the formula that stands for it in a graph.

A formula is an operator and its operands: formulas, numbers, and the function's arguments by name.
The PyTorch front end spells the functions this way, and `raise-functions` finds them again.
"""

from __future__ import annotations

import math
from typing import Any

Formula = Any
ARGUMENTS = "a", "b"
ERFC_TAIL = 2.0  # from here on erfc comes from its continued fraction, and no longer from 1 - erf
ERFC_TERMS = 14  # enough for float32 at ERFC_TAIL


def _signbit(x: Formula) -> Formula:
    return "Or", ("Less", x, 0), ("Less", ("Reciprocal", x), 0)


def _atan2() -> Formula:
    rise, run = ("Abs", "a"), ("Abs", "b")
    acute = "Atan", ("Where", ("Equal", rise, run), ("Sign", rise), ("Div", rise, run))
    angle = "Where", _signbit("b"), ("Sub", math.pi, acute), acute
    return "Where", _signbit("a"), ("Neg", angle), angle


def _erfc() -> Formula:
    fraction: Formula
    fraction = far = "Max", "a", ERFC_TAIL
    for term in range(ERFC_TERMS, 0, -1):
        fraction = "Add", far, ("Div", term / 2, fraction)
    tail = "Mul", ("Exp", ("Neg", ("Mul", "a", "a"))), ("Div", 1 / math.sqrt(math.pi), fraction)
    return "Where", ("Less", "a", ERFC_TAIL), ("Sub", 1, ("Erf", "a")), tail


_GAP = "Where", ("Equal", "a", "b"), 0, ("Abs", ("Sub", "a", "b"))
_LOG1P_NEAR_ZERO = "Mul", ("Atanh", ("Div", "a", ("Add", "a", 2))), 2

FORMULAS: dict[str, Formula] = {
    "irconv.Atan2": _atan2(),
    "irconv.Erfc": _erfc(),
    "irconv.Expm1": ("Mul", ("Tanh", ("Div", "a", 2)), ("Add", ("Exp", "a"), 1)),
    "irconv.Log1p": (
        "Where",
        ("Less", ("Abs", "a"), 0.5),
        _LOG1P_NEAR_ZERO,
        ("Log", ("Add", "a", 1)),
    ),
    "irconv.LogAddExp": ("Add", ("Max", "a", "b"), ("Softplus", ("Neg", _GAP))),
    "irconv.LogSigmoid": ("Neg", ("Softplus", ("Neg", "a"))),
}


def is_binary(formula: Formula) -> bool:
    """Whether the formula uses the second argument."""
    return any(map(is_binary, formula[1:])) if isinstance(formula, tuple) else formula == "b"
