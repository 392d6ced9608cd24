"""PyTorch's symbolic expressions: their values at given sizes, and their text for `--assume`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from irconv.core.constraints import Condition

Values = Mapping[sympy.Symbol, int]

# By the name of the class, which is sympy's or one of PyTorch's own.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *pairs: next(value for value, condition in pairs if condition),
    "Pow": operator.pow,
    "ToFloat": float,
    "TruncToInt": math.trunc,
}
_SIGNS = {
    **{"Mul": "*", "And": "and", "Or": "or"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
}


@functools.lru_cache(maxsize=4096)
def function_of(formula: sympy.Basic) -> Callable[[Values], Any]:
    """The formula as a function of its symbols' values. It is much faster than `subs`."""
    if formula.is_Symbol:
        return operator.itemgetter(formula)
    if formula.is_Number:
        number = int(formula) if formula.is_Integer else float(formula)
        return lambda values: number
    if (function := _FUNCTIONS.get(type(formula).__name__)) is None:
        return lambda values: formula.xreplace(
            {symbol: sympy.Integer(values[symbol]) for symbol in formula.free_symbols}
        )
    parts = [function_of(part) for part in formula.args]
    return lambda values: function(*[part(values) for part in parts])


def condition_of(formula: sympy.Basic, sizes: Mapping[sympy.Symbol, int | str]) -> Condition | None:
    """The formula with the user's names for sizes, or None if `--assume` cannot express it."""
    try:
        return Condition.parse(_text(formula, sizes))
    except ValueError:
        return None


def _text(formula: sympy.Basic, sizes: Mapping[sympy.Symbol, int | str]) -> str:
    if formula in sizes or formula.is_Integer:
        return str(sizes.get(formula, formula))
    if formula.is_Add:  # in the order in which a person writes it, and with minus signs
        first, *rest = formula.as_ordered_terms()
        text = f"({_text(first, sizes)})"
        for term in rest:
            sign, term = ("-", -term) if term.could_extract_minus_sign() else ("+", term)
            text += f" {sign} ({_text(term, sizes)})"
        return text
    parts = [f"({_text(part, sizes)})" for part in formula.args]
    if isinstance(formula, sympy.Rel):
        return f" {formula.rel_op} ".join(parts)
    if formula.is_Pow and formula.args[1] in (2, 3):
        return " * ".join([parts[0]] * int(formula.args[1]))
    if (joiner := _SIGNS.get(type(formula).__name__)) is None:
        raise ValueError(f"{formula} has no text")
    return f" {joiner} ".join(parts)
