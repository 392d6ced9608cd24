"""What a model's required conditions let shape inference conclude."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping

import onnx_ir as ir
import sympy

from irconv.core.constraints import Constraints

Substitution = Mapping[sympy.Symbol, sympy.Expr]


class Assumptions:
    """Simplifies formulas of the inputs' sizes. It uses bounds, remainders and equalities."""

    def __init__(self, constraints: Constraints) -> None:
        self._equal = _equal_sizes(constraints)
        # A size is `least + step * k` for some k >= 0, and also `most - k` for another.
        self._from_below: dict[sympy.Symbol, sympy.Expr] = {}
        self._from_above: dict[sympy.Symbol, sympy.Expr] = {}
        self._back: dict[sympy.Symbol, sympy.Expr] = {}
        for name, own in constraints.ranges().items():
            size = _symbol(name).xreplace(self._equal)
            k = sympy.Dummy(integer=True, nonnegative=True)
            self._from_below[size] = own.least + (0 if own.least == own.most else own.step) * k
            self._back[k] = (size - own.least) / own.step
            if own.most is not None:
                self._from_above[size] = own.most - k
        self.simplified = functools.cache(self._simplified)

    def __bool__(self) -> bool:
        return bool(self._equal or self._from_below)

    def is_nonnegative(self, formula: sympy.Expr) -> bool:
        """Whether the conditions prove that the formula is at least 0."""
        formula = formula.xreplace(self._equal)
        sides = self._from_below, {**self._from_below, **self._from_above}
        return any(sympy.sympify(formula.xreplace(side)).is_nonnegative for side in sides)

    def _simplified(self, formula: sympy.Expr) -> sympy.Expr:
        """An equal formula without the Min, Max, floor and Mod that the conditions decide."""
        formula = formula.xreplace(self._equal)
        if not formula.free_symbols & self._from_below.keys():
            return formula
        formula = formula.replace(lambda x: isinstance(x, sympy.Min | sympy.Max), self._extreme)
        exact = sympy.expand(formula.xreplace(self._from_below))
        if not exact.is_polynomial() or not exact.is_integer:
            return formula
        exact = sympy.expand(exact.xreplace(self._back))
        if formula.is_polynomial() and exact.free_symbols == formula.free_symbols:
            return formula
        return sympy.floor(exact)  # it is whole, and `floor` says so of H / 2

    def _extreme(self, call: sympy.Expr) -> sympy.Expr:
        sign = 1 if isinstance(call, sympy.Max) else -1
        for item in call.args:
            if all(self.is_nonnegative(sign * (item - other)) for other in call.args):
                return item
        return call


def _symbol(name: str) -> sympy.Symbol:
    return ir.SymbolicDim(name)._expr


def _equal_sizes(constraints: Constraints) -> Substitution:
    """For sizes that must be equal, the one for them all. After `T == P + L`, it is the sum."""
    found: dict[sympy.Symbol, sympy.Expr] = {}
    for left, op, right in (link for item in constraints.required for link in item.comparisons()):
        match left, op, right:
            case ast.Name(first), ast.Eq(), ast.Name(second):
                kept, dropped = (_symbol(name).xreplace(found) for name in (first, second))
            case ast.Name(total), ast.Eq(), ast.BinOp(ast.Name(a), ast.Add(), ast.Name(b)):
                kept = (_symbol(a) + _symbol(b)).xreplace(found)
                dropped = _symbol(total).xreplace(found)
            case _:
                continue
        if dropped.is_Symbol and dropped not in kept.free_symbols:
            found = {old: new.xreplace({dropped: kept}) for old, new in found.items()}
            found[dropped] = kept
    return found
