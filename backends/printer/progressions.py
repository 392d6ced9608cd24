"""Loop rerolling: finds consecutive calls that are equal, or whose numbers rise in even steps."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from irconv.backends.printer.calls import call, unless
from irconv.backends.printer.trees import parsed, parsed_statements

_NUMBER = re.compile(r"(?<![\d.])(?:0|[1-9]\d*)(?![\d.])")
_MARK = "MOVING"  # goes around the index of a number that changes from call to call
_MARKED = re.compile(rf"{_MARK}(\d+){_MARK}")


@dataclass(frozen=True)
class Progression:
    """A run of consecutive calls that one loop can make."""

    start: int  # the index of its first call
    count: int
    code: str  # the loop's body
    header: str  # such as `for i in range(3)`, or "" for a single call


def find(codes: Sequence[str], fewest: int, variable: str = "i") -> Iterator[Progression]:
    """Split `codes` into runs. A loop needs two equal calls, or `fewest` calls that differ."""
    shapes = [_NUMBER.split(code) for code in codes]
    numbers = [[int(text) for text in _NUMBER.findall(code)] for code in codes]

    def rise(index: int) -> list[int] | None:
        if index + 1 >= len(codes) or shapes[index] != shapes[index + 1]:
            return None
        return [b - a for a, b in zip(numbers[index], numbers[index + 1], strict=True)]

    start = 0
    while start < len(codes):
        rises, count = rise(start), 1
        while rises is not None and rise(start + count - 1) == rises:
            count += 1
        found = None
        if rises is not None and count >= (fewest if any(rises) else 2):
            run = codes[start : start + count]
            found = _loop(run, shapes[start], numbers[start], rises, variable)
        count = count if found else 1
        yield Progression(start, count, *(found or (codes[start], "")))
        start += count


def _loop(
    codes: Sequence[str],
    shape: Sequence[str],
    firsts: Sequence[int],
    rises: Sequence[int],
    variable: str,
) -> tuple[str, str] | None:
    moving = [(first, rise) for first, rise in zip(firsts, rises, strict=True) if rise]
    if not moving:
        return codes[0], f"for _ in range({len(codes)})"
    origin, stride = next((pair for pair in moving if pair[1] == 1), moving[0])
    if stride < 0 or any(rise % stride for _, rise in moving):
        return None

    def code(first: int, rise: int) -> str:
        factor, offset = rise // stride, first - rise // stride * origin
        term = variable if factor == 1 else f"{factor} * {variable}"
        return f"{term} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else term

    if _MARK in codes[0]:
        return None
    marked = shape[0] + "".join(
        (f"{_MARK}{index}{_MARK}" if rises[index] else str(firsts[index])) + text
        for index, text in enumerate(shape[1:])
    )
    try:
        filled = _Filled([code(*pair) for pair in zip(firsts, rises, strict=True)])
        tree = filled.visit(ast.Module(parsed_statements(marked), []))
    except (SyntaxError, ValueError):  # the number that changes is part of a name
        return None
    first = unless(origin, 0) if stride == 1 else origin
    bounds = first, origin + stride * len(codes), unless(stride, 1)
    return ast.unparse(tree), f"for {variable} in {call('range', *bounds)}"


class _Filled(ast.NodeTransformer):
    """Replaces each marked number by its formula, both in code and inside strings."""

    def __init__(self, codes: Sequence[str]) -> None:
        self._codes = codes

    def _code(self, index: str) -> ast.expr:
        return parsed(self._codes[int(index)])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if found := _MARKED.fullmatch(node.id):
            return self._code(found[1])
        if _MARK in node.id:
            raise ValueError(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if _MARK in node.attr:
            raise ValueError(node.attr)
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if _MARK in (node.arg or ""):
            raise ValueError(node.arg)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        is_marked = isinstance(node.value, str) and _MARK in node.value
        return self.visit_JoinedStr(ast.JoinedStr([node])) if is_marked else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        values: list[ast.expr] = []
        for part in node.values:
            pieces = _MARKED.split(str(part.value)) if isinstance(part, ast.Constant) else None
            values += [
                ast.FormattedValue(self._code(piece), -1) if index % 2 else ast.Constant(piece)
                for index, piece in enumerate(pieces or ())
                if piece
            ] or [part]
        return ast.JoinedStr(values)
