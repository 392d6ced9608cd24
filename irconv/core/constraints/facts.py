"""What conditions prove about single sizes, in the form that shape inference uses."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass

from irconv.core.constraints.conditions import Condition

_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}


@dataclass
class Range:
    """A size is one of `least`, `least + step`, ..., up to `most`."""

    least: int = 1
    most: int | None = None
    step: int = 1


def ranges(conditions: Iterable[Condition]) -> dict[str, Range]:
    """The ranges that follow from comparisons with a number, and from `size % m == r`."""
    found: dict[str, Range] = {}
    remainders: dict[str, list[tuple[int, int]]] = {}
    for left, op, right in (link for item in conditions for link in item.comparisons()):
        kind = type(op)
        if isinstance(left, ast.Constant):
            left, right, kind = right, left, _MIRRORED.get(kind, kind)
        match left, right:
            case ast.Name(id=name), ast.Constant(value=int(number)):
                _narrow(found.setdefault(name, Range()), kind, number)
            case (
                ast.BinOp(
                    left=ast.Name(id=name), op=ast.Mod(), right=ast.Constant(value=int(step))
                ),
                ast.Constant(value=int(rest)),
            ) if kind is ast.Eq:
                remainders.setdefault(name, []).append((step, rest))
    for name, pairs in remainders.items():
        multiple = math.lcm(*(step for step, rest in pairs if rest == 0))
        step, rest = max([*pairs, (multiple, 0)])
        own = found.setdefault(name, Range())
        own.least, own.step = own.least + (rest - own.least) % step, step
    return found


def _narrow(own: Range, kind: type, number: int) -> None:
    if kind in (ast.Gt, ast.GtE, ast.Eq):
        own.least = max(own.least, number + 1 if kind is ast.Gt else number)
    if kind in (ast.Lt, ast.LtE, ast.Eq):
        most = number - 1 if kind is ast.Lt else number
        own.most = most if own.most is None else min(own.most, most)
    if kind is ast.NotEq and number == own.least:
        own.least += 1
