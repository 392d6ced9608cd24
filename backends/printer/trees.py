"""Parses generated code into syntax trees, and inspects and rewrites those."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

DEFAULT = "_default"  # `stride=_default(1)` marks an argument that has its default value


def parsed(code: str) -> ast.expr:
    """Parse one expression."""
    return ast.parse(code, mode="eval").body


def parsed_statements(code: str) -> list[ast.stmt]:
    """Parse any number of statements."""
    return ast.parse(code).body


def names(tree: ast.AST) -> list[str]:
    """Every name in the tree, in breadth-first order and with repeats."""
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def first_name(tree: ast.AST) -> str:
    """The name that an expression starts with, such as `layers` in `layers.ReLU()(x) + 1`."""
    while isinstance(tree, ast.Attribute | ast.BinOp | ast.Call):
        tree = next(ast.iter_child_nodes(tree))
    return getattr(tree, "id", "")


def replace_names(tree: ast.AST, replacement: Callable[[str], ast.expr | None]) -> Any:
    """Replace, in place, each name for which `replacement` returns an expression."""

    class Replace(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return replacement(node.id) or node

    return Replace().visit(tree)


def default_value(tree: ast.AST) -> ast.expr | None:
    """The value of an argument that is marked as a default. None for any other tree."""
    is_marked = isinstance(tree, ast.Call) and getattr(tree.func, "id", None) == DEFAULT
    return tree.args[0] if is_marked else None  # type: ignore[attr-defined]


def simplify(tree: ast.AST) -> Any:
    """Drop the arguments that are marked as defaults, and write `x + -1` as `x - 1`. In place."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(keywords=[_, *_]):
                node.keywords = [
                    item for item in node.keywords if default_value(item.value) is None
                ]
            case ast.BinOp(_, ast.Add(), ast.UnaryOp(ast.USub(), ast.Constant() as amount)):
                node.op, node.right = ast.Sub(), amount
    return tree
