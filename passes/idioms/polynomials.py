"""Expands elementwise arithmetic into polynomials, so that a pattern matches any bracketing."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from irconv.core.graph import dtype, kind, made_by, present, required, scalar
from irconv.core.provenance import is_trained

ARITHMETIC = "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal"
DEEPEST = 6  # operators between a pattern's result and its leaves
MOST_TERMS = 6

Term = frozenset[tuple[ir.Value, int]]  # tensors and their powers
Polynomial = dict[Term, float]


def term(*factors: ir.Value, over: ir.Value | None = None) -> Term:
    """The product of these tensors, divided by `over`."""
    powers = collections.Counter(factors)
    powers.subtract([over] if over else [])
    return frozenset(powers.items())


def number(value: ir.Value | None) -> float | None:
    """The value of a scalar constant that training cannot change, or None."""
    return None if is_trained(value) else scalar(value)


def near(found: float | None, wanted: float, like: ir.Value) -> bool:
    """Whether the numbers are equal up to the dtype's rounding, or to six digits."""
    slack = {"float16": 2e-3, "bfloat16": 8e-3}.get(dtype(like).name, 5e-6)
    return found is not None and math.isclose(found, wanted, rel_tol=slack)


def operands(value: ir.Value, depth: int = DEEPEST) -> Iterator[ir.Value]:
    """The value and the tensors that it is computed from by arithmetic, nearest first."""
    level = [value]
    for _ in range(depth + 1):
        yield from level
        makers = filter(None, (made_by(item, *ARITHMETIC) for item in level))
        level = list(dict.fromkeys(x for node in makers for x in present(node)))


def equals(value: ir.Value, leaves: Collection[ir.Value], wanted: Mapping[Term, float]) -> bool:
    """Whether the value, as a polynomial in `leaves`, has the wanted coefficients."""
    found = multiplied_out(value, leaves)
    return found.keys() == wanted.keys() and all(near(found[t], wanted[t], value) for t in wanted)


def multiplied_out(
    value: ir.Value, leaves: Collection[ir.Value], depth: int = DEEPEST
) -> Polynomial:
    """The value as a polynomial. Terms that cancel are kept, since in floats they may not."""
    if (known := number(value)) is not None:
        return {term(): known}
    node = made_by(value, *ARITHMETIC) if depth and value not in leaves else None
    found = None if node is None else _of_node(node, leaves, depth - 1)
    return found if found and len(found) <= MOST_TERMS else {term(value): 1.0}


def _of_node(node: ir.Node, leaves: Collection[ir.Value], depth: int) -> Polynomial | None:
    name, last = kind(node), present(node)[-1]
    if name == "Reciprocal":
        return _inverse(last, leaves)
    left = multiplied_out(required(node), leaves, depth)
    if name == "Neg":
        return _product(left, {term(): -1.0})
    if name == "Pow":
        power = number(last)
        return functools.reduce(_product, [left] * int(power)) if power in (2, 3) else None
    if name == "Div":
        inverse = _inverse(last, leaves)
        return inverse and _product(left, inverse)
    right = multiplied_out(last, leaves, depth)
    if name == "Mul":
        return _product(left, right)
    sign = 1 if name == "Add" else -1
    return {t: left.get(t, 0) + sign * right.get(t, 0) for t in left | right}


def _inverse(value: ir.Value, leaves: Collection[ir.Value]) -> Polynomial | None:
    if known := number(value):
        return {term(): 1 / known}
    return {term(over=value): 1.0} if value in leaves else None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = collections.defaultdict(float)
    for one, other in itertools.product(left, right):
        powers = collections.Counter(dict(one))
        powers.update(dict(other))
        result[frozenset(powers.items())] += left[one] * right[other]
    return dict(result)
