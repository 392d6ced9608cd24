"""Python text for numbers, tuples and calls. Text from a model only ever passes through `ascii`."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from irconv.core import dtypes

USUAL = "_usual"
Tree = TypeVar("Tree", bound=ast.AST)


def number(value: Any, element: np.dtype | type = np.float32) -> str:
    """The shortest text that gives the same value of that dtype."""
    if dtypes.is_integral(element):
        return repr(np.asarray(value, element).item())
    if not math.isfinite(value):
        return f"float({str(float(value))!r})"
    if np.dtype(element) == np.float64 or abs(value) == np.finfo(np.float32).max:
        return repr(float(value))  # the short text of the largest float32 lies past it
    return repr(float(str(np.float32(value))))


def nested(contents: np.ndarray) -> str:
    """An array as nested lists."""
    if contents.ndim == 0:
        return number(contents.item(), contents.dtype)
    return f"[{', '.join(nested(np.asarray(row)) for row in contents)}]"


def tuple_of(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def one_or_all(items: Sequence[object]) -> str:
    """`3` for (3, 3), as frameworks take it."""
    return str(items[0]) if len(set(map(str, items))) == 1 else tuple_of(items)


@dataclass(frozen=True)
class Usual:
    """An argument at its default. It stays marked in the code until alike blocks are merged."""

    code: object

    def __bool__(self) -> bool:
        return False


def unless(value: object, default: object) -> object:
    """An argument for `call` that is left out where it is the default."""
    return Usual(value) if str(value) == str(default) else value


def call(function: str, /, *arguments: object, **keywords: object) -> str:
    """Each argument is code already. Those that are None are left out."""
    placed = [str(code) for code in arguments if code is not None and not isinstance(code, Usual)]
    named = [
        f"{name}={USUAL}({code.code})" if isinstance(code, Usual) else f"{name}={code}"
        for name, code in keywords.items()
        if code is not None
    ]
    return f"{function}({', '.join([*placed, *named])})"


def parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def usual_code(tree: ast.AST) -> ast.expr | None:
    """What a marked argument's default is."""
    is_marked = isinstance(tree, ast.Call) and getattr(tree.func, "id", None) == USUAL
    return tree.args[0] if is_marked else None  # type: ignore[attr-defined]


def tidy(tree: Tree) -> Tree:
    """Leave out the marked arguments, and write `x + -1` as `x - 1`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(keywords=[_, *_]):
                node.keywords = [item for item in node.keywords if usual_code(item.value) is None]
            case ast.BinOp(_, ast.Add(), ast.UnaryOp(ast.USub(), ast.Constant() as amount)):
                node.op, node.right = ast.Sub(), amount
    return tree


def docstring(lines: Sequence[str]) -> str:
    escaped = (ascii(line)[1:-1].replace('"', "'") for line in lines)
    return '"""' + "\n".join(escaped) + '\n"""'
