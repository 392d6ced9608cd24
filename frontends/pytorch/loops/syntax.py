"""What the source text of a running function says about a loop and the lists that it fills."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections import ChainMap
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

JOINS = "stack", "cat", "concat", "concatenate"


@dataclass(frozen=True)
class Site:
    """A `for` statement or a list comprehension over `range(...)`, in its function."""

    function: ast.AST
    loop: ast.For | ast.ListComp
    place: str  # as `file:line`

    @property
    def is_comprehension(self) -> bool:
        """Whether the loop is a list comprehension."""
        return isinstance(self.loop, ast.ListComp)

    def is_only_joined(self, name: str) -> bool:
        """Whether the function makes this list, appends to it, and stacks it, and no more.

        It may also read the last item. Any other use could depend on the number of items.
        """
        uses = [x for x in ast.walk(self.function) if isinstance(x, ast.Name) and x.id == name]
        for use in sorted(uses, key=lambda use: (use.lineno, use.col_offset)):
            parent = self._parents[use]
            if isinstance(use.ctx, ast.Store) and not isinstance(parent, ast.AugAssign):
                if (
                    use.lineno > self.loop.lineno
                    and _joined(getattr(parent, "value", None)) in uses
                ):
                    break  # from here on, the name stands for the tensor
            elif _joined(parent) is not use and ast.unparse(parent) not in (
                f"{name}.append",
                f"{name}[-1]",
            ):
                return False
        return any(isinstance(use.ctx, ast.Store) for use in uses)

    def is_joined_comprehension(self) -> bool:
        """Whether the loop is a comprehension whose list is only stacked."""
        match parent := self._parents[self.loop]:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return self.is_only_joined(name)
        return _joined(parent) is self.loop

    @functools.cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {x: node for node in ast.walk(self.function) for x in ast.iter_child_nodes(node)}


def function_of(frame: FrameType) -> ast.FunctionDef | None:
    """The syntax tree of the function that is running. None for a generator, or without source."""
    functions = _functions("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    around = [f for f in functions if f.lineno <= frame.f_lineno <= (f.end_lineno or 0)]
    if not around or any(isinstance(node, ast.Yield) for node in ast.walk(around[-1])):
        return None
    return around[-1]


def site_of(frame: FrameType) -> Site | None:
    """The loop whose `range` the frame is calling. None if there is none, or no source text."""
    if (function := function_of(frame)) is None:
        return None
    for node in ast.walk(function):
        if not isinstance(node, ast.For | ast.ListComp) or not (call := _range_call(node)):
            continue
        if _is_running(frame, call):
            return Site(function, node, f"{Path(frame.f_code.co_filename).name}:{call.lineno}")
    return None


def is_joined_at_once(frame: FrameType, joins: Collection[Any]) -> bool:
    """Whether the expression that the frame is computing goes straight into one of `joins`."""
    function = function_of(frame)
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.Call) and (items := _joined(node)) and _is_running(frame, items):
            first, *path = ast.unparse(node.func).split(".")
            called = ChainMap(frame.f_locals, frame.f_globals).get(first)
            for name in path:
                called = getattr(called, name, None)
            return any(called is join for join in joins)
    return False


def _is_running(frame: FrameType, node: ast.expr) -> bool:
    span = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    return span == (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)


def loop_ahead(frame: FrameType, is_free: Callable[[Any], bool]) -> str | None:
    """The place of a later `for` in this function, over a variable that is a free size already."""
    function = function_of(frame)
    for node in getattr(function, "body", ()):
        if (
            isinstance(node, ast.For)
            and node.lineno > frame.f_lineno
            and (call := _range_call(node))
        ):
            names = (x.id for x in ast.walk(call) if isinstance(x, ast.Name))
            if any(is_free(frame.f_locals.get(name)) for name in names):
                return f"{Path(frame.f_code.co_filename).name}:{call.lineno}"
    return None


def caller() -> Any:
    """The frame of the model's code that is calling PyTorch."""
    frame: Any = inspect.currentframe()
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return frame


def is_library(frame: FrameType) -> bool:
    """Whether the frame runs the code of PyTorch or of irconv."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("irconv", "torch")


@functools.lru_cache(maxsize=4)
def _functions(text: str) -> list[ast.FunctionDef]:
    """The functions in a file, each before those that it holds."""
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # a notebook's cell may have magic commands
        return []


def _range_call(loop: ast.For | ast.ListComp) -> ast.expr | None:
    match loop:
        case ast.For(iter=items) | ast.ListComp(generators=[ast.comprehension(iter=items, ifs=[])]):
            if isinstance(items, ast.Call) and ast.unparse(items.func) == "reversed" and items.args:
                items = items.args[0]
            if isinstance(items, ast.Call) and ast.unparse(items.func) == "range":
                return items
    return None


def _joined(node: ast.AST | None) -> ast.expr | None:
    """The list in a call such as `torch.stack(items, 1)`."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[items, *_]):
            return items if name in JOINS else None
    return None
