"""Splits a statement into its structure, its names and its literals, to compare statements."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from irconv.backends.printer import trees
from irconv.backends.printer.nesting import MEMBER, Member
from irconv.backends.printer.statements import PREFIX

# The names of a function's positional arguments, keyed by a regular expression for its name.
ArgumentNames = Mapping[str, Sequence[str]]
_RESHAPES = re.compile(r"[Rr]eshape|unflatten|Computed|zeros|weight")
_OPERANDS = {ast.Add: "offset", ast.Sub: "offset", ast.Mult: "scale", ast.Div: "divisor"}


@dataclass(frozen=True)
class Hole:
    """The position of a literal in a statement, where a setting may replace it."""

    text: str
    is_default: bool  # whether it is the default of a keyword
    parent: ast.AST
    field: str
    index: int | None
    caller: ast.Call | None  # the nearest call that it is an argument of
    position: int | str  # its index or keyword in that call

    def fill(self, code: str) -> None:
        """Replace the literal by `code`, in place."""
        tree = trees.parsed(code)
        if self.index is None:
            setattr(self.parent, self.field, tree)
        else:
            getattr(self.parent, self.field)[self.index] = tree

    def name(self, known: ArgumentNames) -> str:
        """What to call a setting for this literal: usually the name of the argument that it is."""
        if isinstance(self.parent, ast.BinOp) and self.text != str(_integer(self.text)):
            return _OPERANDS.get(type(self.parent.op), "number")
        if isinstance(self.position, str) or self.caller is None:
            return str(self.position)
        function = _callee(self.caller)
        names = next((names for key, names in known.items() if re.fullmatch(key, function)), ())
        return names[self.position] if self.position < len(names) else "size"

    def axis_name(self) -> str:
        """What a size in a reshape probably is, from its place."""
        if not isinstance(self.parent, ast.Tuple) or self.caller is None or self.index is None:
            return "dim"
        first = self.parent.elts[0] if _callee(self.caller) == "Reshape" else self.caller.args[0]
        count = len(self.parent.elts)
        is_map = ast.unparse(self.caller.func).endswith(".transpose(1, 2).unflatten")
        if (
            ast.unparse(first) == "-1" and not is_map
        ):  # the length stays, and the features are split
            names = ["heads", "head_dim"]
        elif _callee(self.caller) == "Reshape":
            names = ["length", "dim"] if count == 2 else ["depth", "height", "columns", "dim"]
        else:
            names = ["depth", "height", "columns"]
        return dict(enumerate(reversed(names))).get(count - 1 - self.index, "dim")


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _integer(text: str) -> int | None:
    return int(text) if text.lstrip("-").isdigit() else None


class Pattern:
    """A statement, split up. Two with an equal `structure` differ only in their names and holes."""

    def __init__(self, tree: ast.AST, members: Mapping[str, Member] = {}) -> None:
        self.names: list[ast.Name] = []  # of variables and members, from left to right
        self.holes: list[Hole] = []
        self._members, self._tokens = members, list[object]()
        self._walk(tree, None, "number")
        self.structure = tuple(self._tokens)

    def _walk(self, tree: ast.AST, caller: ast.Call | None, position: int | str) -> None:
        if isinstance(tree, ast.Name) and tree.id.startswith((PREFIX, MEMBER)):
            self.names.append(tree)
            self._tokens.append((tree.id[:2], type(tree.ctx)))
            if member := self._members.get(tree.id):
                self._tokens += [member.name, *member.weights]
                if member.code is not None:
                    self._walk(member.code, None, "size")
            return
        self._tokens.append(type(tree))
        if isinstance(tree, ast.keyword):
            position = tree.arg or position
        for field, content in ast.iter_fields(tree):
            is_list = isinstance(content, list)
            self._tokens.append(len(content) if is_list else None)
            for index, child in enumerate(content) if is_list else [(None, content)]:
                place = caller, position
                if isinstance(tree, ast.Call) and field != "func":
                    place = tree, index or 0
                elif isinstance(tree, ast.Subscript) and field == "slice":
                    place = None, "index"
                self._child(child, tree, field, index, *place)

    def _child(
        self,
        child: Any,
        parent: ast.AST,
        field: str,
        index: int | None,
        caller: ast.Call | None,
        position: int | str,
    ) -> None:
        if not isinstance(child, ast.AST):
            self._tokens.append(repr(child))
            return
        default = trees.default_value(child)
        content = default or child
        if position == "index" or isinstance(parent, ast.JoinedStr):
            is_hole = _is_literal(content) and _integer(ast.unparse(content)) is not None
        elif isinstance(content, ast.Tuple) and caller and _RESHAPES.search(_callee(caller)):
            is_hole = False  # look inside, since each size may derive from another setting
        else:
            is_hole = _is_literal(content)
        if not is_hole:
            self._walk(child, caller, position)
            return
        self._tokens.append(Hole)
        text = repr(content.value) if isinstance(content, ast.Constant) else ast.unparse(content)
        self.holes.append(Hole(text, default is not None, parent, field, index, caller, position))


def _is_literal(tree: ast.AST) -> bool:
    if isinstance(tree, ast.Tuple | ast.List):
        return bool(tree.elts) and all(map(_is_literal, tree.elts))
    if isinstance(tree, ast.UnaryOp):
        return isinstance(tree.op, ast.USub) and _is_literal(tree.operand)
    return isinstance(tree, ast.Constant) and tree.value is not ...


def signature(
    parameters: Iterable[str], patterns: Iterable[tuple[object, Iterable[str]]]
) -> tuple[object, ...]:
    """A key that is equal for routines which differ only in their literals."""
    numbers = {name: number for number, name in enumerate(parameters)}
    return len(numbers), *(
        (structure, *(numbers.setdefault(name, len(numbers)) for name in names))
        for structure, names in patterns
    )
