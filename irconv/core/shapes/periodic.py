"""Exact facts about formulas of one size that round, such as `H // 8 - H // 16 * 2`.

Such a formula grows by the same amount in each period, so its first period decides its sign.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import sympy

LONGEST_PERIOD = 1024


@functools.lru_cache(maxsize=4096)
def is_nonnegative(formula: sympy.Expr, least: int) -> bool:
    """Whether the formula is provably at least 0 wherever its one symbol is at least `least`."""
    period = _period(formula) if len(formula.free_symbols) == 1 else None
    if period is None or period > LONGEST_PERIOD:
        return False
    first = _value(formula, least)
    within = (_value(formula, size) for size in range(least, least + period))
    return _value(formula, least + period) >= first and all(value >= 0 for value in within)


def _period(formula: sympy.Expr) -> int | None:
    """A step in the symbol that always adds the same whole number, or None if there is none."""
    if formula.is_Symbol or formula.is_Rational:
        return 1
    factor, rest = formula.as_coeff_Mul(rational=True)
    if factor != 1:
        inner = _period(rest)
        return inner and inner * factor.q
    if formula.is_Add or isinstance(formula, sympy.floor):
        return math.lcm(*(_period(part) or 0 for part in formula.args)) or None
    return None


def _value(formula: sympy.Expr, size: int) -> Fraction:
    if formula.is_Symbol:
        return Fraction(size)
    if formula.is_Rational:
        return Fraction(formula.p, formula.q)
    parts = [_value(part, size) for part in formula.args]
    if isinstance(formula, sympy.floor):
        return Fraction(math.floor(parts[0]))
    return Fraction(sum(parts) if formula.is_Add else math.prod(parts))
