"""A condition on free sizes, such as `H % 32 == 0`. Its text is parsed, and never evaluated."""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

LONGEST_TEXT = 300
LARGEST_NUMBER = 2**63 - 1

Formula = Callable[[Mapping[str, Any]], Any]
_Operators = Mapping[type, Callable[..., Any]]

_ARITHMETIC: _Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: _Operators = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_NUMERIC: _Operators = {**_ARITHMETIC, **_COMPARISONS, ast.And: operator.and_, ast.Or: operator.or_}


@dataclass(frozen=True)
class Condition:
    """A relation between the named free sizes of the inputs.

    Verification reads it in a thread. It keeps its tree, since Python 3.11 may raise a SystemError
    when two threads are in `ast.parse` at once.
    """

    text: str  # as `--assume` takes it, which is also a Python expression of the sizes' names
    tree: ast.expr = field(compare=False, repr=False)  # of the text; nothing changes it

    @staticmethod
    def parse(text: str) -> Condition:
        """Read a condition, and spell it the canonical way. A `ValueError` says what is wrong."""
        if len(text) > LONGEST_TEXT:
            raise ValueError(f"it is longer than {LONGEST_TEXT} characters")
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError("it is not a valid expression") from error
        _check_condition(tree)
        return Condition(ast.unparse(tree), tree)

    @functools.cached_property
    def names(self) -> set[str]:
        """The sizes that the text mentions."""
        return {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}

    @functools.cached_property
    def _formula(self) -> Formula:
        return _formula(self.tree)

    def __reduce__(self) -> tuple[Any, ...]:
        return Condition, (self.text, self.tree)  # without the cached functions

    @property
    def numbers(self) -> set[int]:
        """The numbers that the text mentions."""
        nodes = ast.walk(self.tree)
        return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, int)}

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether it is true at these sizes, which include all of its `names`."""
        try:
            return bool(self._formula(sizes))
        except ZeroDivisionError:
            return False

    def where(self, sizes: Mapping[str, Any]) -> Any:
        """Like `holds`, element by element, where some of the sizes are numpy arrays."""
        return self._formula(sizes)

    def negated(self) -> Condition:
        """The condition that holds wherever this one does not."""
        return Condition(ast.unparse(tree := negation(self.tree)), tree)

    def substituted(self, sizes: Mapping[str, int | str]) -> Condition:
        """The same condition with some names replaced by other names or by numbers."""

        class Substitution(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                size = sizes.get(node.id, node.id)
                return ast.Constant(size) if isinstance(size, int) else ast.Name(size)

        text = ast.unparse(Substitution().visit(copy.deepcopy(self.tree)))
        return Condition(text, ast.parse(text, mode="eval").body)

    def comparisons(self) -> Iterator[tuple[ast.expr, ast.cmpop, ast.expr]]:
        """The single comparisons that must each be true. Those under an `or` are left out."""
        pending = [self.tree]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Compare):
                yield from links(node)
            elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
                pending += node.values


def _check_condition(node: ast.expr) -> None:
    if isinstance(node, ast.BoolOp):
        for part in node.values:
            _check_condition(part)
    elif isinstance(node, ast.Compare) and all(type(op) in _COMPARISONS for op in node.ops):
        for side in (node.left, *node.comparators):
            _check_size(side)
    else:
        raise ValueError(f"{ast.unparse(node)!r} is not a comparison of sizes")


def _check_size(node: ast.expr) -> None:
    match node:
        case ast.Name():
            pass
        case ast.Constant(value=number) if type(number) is int:
            if number > LARGEST_NUMBER:
                raise ValueError(f"{number} is too large for a size")
        case ast.UnaryOp(op=ast.USub()):
            _check_size(node.operand)
        case ast.BinOp(op=ast.FloorDiv() | ast.Mod(), right=ast.Constant(value=0)):
            raise ValueError("it divides by zero")
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            _check_size(node.left)
            _check_size(node.right)
        case _:
            raise ValueError(f"{ast.unparse(node)!r} is not allowed")


def links(chain: ast.Compare) -> list[tuple[ast.expr, ast.cmpop, ast.expr]]:
    """Split a chain such as `a < b < c` into single comparisons."""
    pairs = itertools.pairwise([chain.left, *chain.comparators])
    return [(left, op, right) for op, (left, right) in zip(chain.ops, pairs, strict=True)]


def _formula(node: ast.expr) -> Formula:
    """The tree as nested functions of the sizes, which may be numbers or NumPy arrays."""
    match node:
        case ast.Name():
            return operator.itemgetter(node.id)
        case ast.Constant():
            return lambda sizes: node.value
        case ast.UnaryOp():
            return _joined(ast.Sub(), lambda sizes: 0, _formula(node.operand))
        case ast.BinOp():
            return _joined(node.op, _formula(node.left), _formula(node.right))
        case ast.BoolOp():
            return functools.reduce(functools.partial(_joined, node.op), map(_formula, node.values))
    assert isinstance(node, ast.Compare)
    parts = (_joined(op, _formula(left), _formula(right)) for left, op, right in links(node))
    return functools.reduce(functools.partial(_joined, ast.And()), parts)


def _joined(op: ast.AST, left: Formula, right: Formula) -> Formula:
    function = _NUMERIC[type(op)]
    return lambda sizes: function(left(sizes), right(sizes))


_OPPOSITES: dict[type, type] = {ast.Eq: ast.NotEq, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
_OPPOSITES[ast.And] = ast.Or
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


def negation(node: ast.expr) -> ast.expr:
    """The tree that holds wherever this one does not."""
    if isinstance(node, ast.BoolOp):
        return ast.BoolOp(_OPPOSITES[type(node.op)](), [negation(part) for part in node.values])
    assert isinstance(node, ast.Compare)
    parts: list[ast.expr] = [
        ast.Compare(left, [_OPPOSITES[type(op)]()], [right]) for left, op, right in links(node)
    ]
    return parts[0] if len(parts) == 1 else ast.BoolOp(ast.Or(), parts)
