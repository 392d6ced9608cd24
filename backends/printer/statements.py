"""Statements with numbered variables, and what the later steps know about them."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

PREFIX = "_v"  # the prefix of a variable until it is named
Counts = collections.Counter[str]


@dataclass(eq=False)
class Statement:
    """A statement's tree, with what inlining and naming need to know about it."""

    tree: ast.stmt
    may_inline: bool
    calls_layer: bool = False
    calls_block: bool = False  # it calls a block, whose calls must keep their order
    hints: dict[int, str] = field(default_factory=dict)  # names for its results, by position
    values: dict[int, ir.Value] = field(default_factory=dict)  # its results, by position
    branches: Sequence[list[Statement]] = ()  # for an `if` or a `for`; its tree contains them too


def variables(tree: ast.AST, context: type = ast.Load) -> Iterator[ast.Name]:
    """The numbered variables that a tree loads, or those that it stores, from left to right."""
    if isinstance(tree, ast.Name) and tree.id.startswith(PREFIX) and isinstance(tree.ctx, context):
        yield tree
    for child in ast.iter_child_nodes(tree):
        yield from variables(child, context)


def count_variables(statements: Sequence[Statement], context: type = ast.Load) -> Counts:
    """How often the statements load each variable, or how often they store it."""
    return collections.Counter(n.id for item in statements for n in variables(item.tree, context))


def result_of(statement: Statement) -> str | None:
    """The variable that the statement assigns, if it has the form `y = ...`."""
    match statement.tree:
        case ast.Assign([ast.Name(name)]):
            return name
    return None
