"""Finds statements in a loop that the data may skip, and whose only effect is to write tensors."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from irconv.frontends.pytorch.loops import syntax


class OptionalCode(NamedTuple):
    """Lines of a function that run only if a condition has the value `runs_if`."""

    lines: range
    runs_if: bool
    loop_variables: list[str]


def loop_body(frame: FrameType) -> OptionalCode | None:
    """The body of the `for` statement that the frame is starting."""
    for function, loop in _loops(frame):
        if _is_at(frame, loop.iter) and not loop.orelse:
            return _checked(frame, function, loop, loop.body, True)
    return None


def guarded_by_test(frame: FrameType) -> OptionalCode | None:
    """In a loop, the body of the `if` that the frame is at, or the rest after its `continue`."""
    for function, loop in _loops(frame):
        for index, statement in enumerate(loop.body):
            if not isinstance(statement, ast.If) or not _is_at(frame, statement.test):
                continue
            test, runs_if, body = statement.test, True, statement.body
            if isinstance(body[0], ast.Continue):
                runs_if, body = False, loop.body[index + 1 :]
            if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, runs_if = test.operand, not runs_if
            if body and not statement.orelse and _is_whole_test(test):
                return _checked(frame, function, loop, body, runs_if)
    return None


def _loops(frame: FrameType) -> Iterator[tuple[ast.AST, ast.For]]:
    if function := syntax.function_of(frame):
        yield from ((function, node) for node in ast.walk(function) if isinstance(node, ast.For))


def _is_at(frame: FrameType, node: ast.expr) -> bool:
    return node.lineno <= frame.f_lineno <= (node.end_lineno or 0)


def _is_whole_test(test: ast.expr) -> bool:
    """Whether the expression asks for just one truth value, which is its own."""
    for node in ast.walk(test):
        if isinstance(node, ast.BoolOp | ast.IfExp | ast.Not | ast.In | ast.NotIn | ast.NamedExpr):
            return False
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            return False
        if isinstance(node, ast.Call) and not isinstance(node.func, ast.Attribute):
            return False
    return True


def _checked(
    frame: FrameType, function: ast.AST, loop: ast.For, body: Sequence[ast.stmt], runs_if: bool
) -> OptionalCode | None:
    """The statements, unless they leave anything behind but writes to tensors."""
    variables = [name.id for name in _names(loop.target)]
    own = set(variables if body is loop.body else ())
    if not _only_writes(frame, body, own):
        return None
    lines = range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
    read = (name for name in _names(function) if isinstance(name.ctx, ast.Load))
    if any(name.id in own and name.lineno not in lines for name in read):
        return None
    return OptionalCode(lines, runs_if, variables)


def _only_writes(frame: FrameType, body: Sequence[ast.stmt], own: set[str]) -> bool:
    """Adds the names that the statements assign to `own`. Each must be assigned before its use."""
    inner = [name for statement in body for name in _names(statement)]
    assigned = {name.id for name in inner if isinstance(name.ctx, ast.Store)} - _augmented(body)

    def is_tensor(node: ast.expr) -> bool:
        if isinstance(node, ast.Subscript):
            return is_tensor(node.value)
        if not isinstance(node, ast.Name):
            return False
        return node.id in made or torch.is_tensor(frame.f_locals.get(node.id))

    made: set[str] = set()  # by a computation, so that no list from outside hides behind them
    for statement in _flattened(body):
        loaded = (name.id for name in _names(statement) if isinstance(name.ctx, ast.Load))
        if any(name in assigned and name not in own for name in loaded):
            return False
        match statement:
            case ast.Assign(targets=[ast.Subscript() as written]) | ast.AugAssign(target=written):
                pass
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=written, attr=method))):
                if not method.endswith("_"):
                    return False
            case ast.Assign(targets=[target], value=value) if _is_variables(target):
                own.update(names := [name.id for name in _names(target)])
                made.update(names if isinstance(value, ast.Call | ast.BinOp) else ())
                continue
            case ast.expr() | ast.Continue() | ast.Pass():
                continue
            case _:
                return False
        if not is_tensor(written):
            return False
    return True


def _flattened(body: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """The statements in order, with each `if` as its test and its branches."""
    for statement in body:
        if isinstance(statement, ast.If):
            yield from (statement.test, *_flattened([*statement.body, *statement.orelse]))
        else:
            yield statement


def _augmented(body: Sequence[ast.stmt]) -> set[str]:
    """The names that only get `+=` and the like, which writes to a tensor in place."""
    statements = list(_flattened(body))
    plain = (x for item in statements if isinstance(item, ast.Assign) for x in item.targets)
    updated = (item.target for item in statements if isinstance(item, ast.AugAssign))
    rebound = {name.id for x in plain if _is_variables(x) for name in _names(x)}
    return {x.id for x in updated if isinstance(x, ast.Name)} - rebound


def _is_variables(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple):
        return all(map(_is_variables, target.elts))
    return isinstance(target, ast.Name)


def _names(tree: ast.AST) -> Iterator[ast.Name]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name))
