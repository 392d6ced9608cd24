"""Takes a statement apart: what it does, what it names, and the literals that it holds."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from irconv.backends.printer import literals
from irconv.backends.printer.nesting import MEMBER, Member
from irconv.backends.printer.statements import PREFIX, Statement

# What the arguments of a call are known as, by a pattern for the function's last name.
ArgumentNames = Mapping[str, Sequence[str]]
_RESHAPES = re.compile(r"[Rr]eshape|unflatten|Computed|zeros|weight")
_OPERANDS = {ast.Add: "offset", ast.Sub: "offset", ast.Mult: "scale", ast.Div: "divisor"}


@dataclass(frozen=True)
class Hole:
    """A literal, which an argument may take the place of."""

    text: str
    is_usual: bool  # whether it is the default of a keyword
    parent: ast.AST
    field: str
    index: int | None
    caller: ast.Call | None  # the nearest call that it is an argument of
    position: int | str  # there

    def fill(self, code: str) -> None:
        tree = ast.parse(code, mode="eval").body
        if self.index is None:
            setattr(self.parent, self.field, tree)
        else:
            getattr(self.parent, self.field)[self.index] = tree

    def name(self, known: ArgumentNames) -> str:
        if isinstance(self.parent, ast.BinOp) and self.text != str(_integer(self.text)):
            return _OPERANDS.get(type(self.parent.op), "number")
        if isinstance(self.position, str) or self.caller is None:
            return str(self.position)
        function = _callee(self.caller)
        names = next((names for key, names in known.items() if re.fullmatch(key, function)), ())
        return names[self.position] if self.position < len(names) else "size"


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _integer(text: str) -> int | None:
    return int(text) if text.lstrip("-").isdigit() else None


class Step:
    """Two steps of one `shape` differ only in their names and holes."""

    def __init__(self, tree: ast.AST, members: Mapping[str, Member] = {}) -> None:
        self.names: list[ast.Name] = []  # of variables and members, from left to right
        self.holes: list[Hole] = []
        self._members, self._tokens = members, list[object]()
        self._walk(tree, None, "number")
        self.shape = tuple(self._tokens)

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
        usual = literals.usual_code(child)
        content = usual or child
        if position == "index" or isinstance(parent, ast.JoinedStr):
            is_hole = _is_literal(content) and _integer(ast.unparse(content)) is not None
        elif isinstance(content, ast.Tuple) and caller and _RESHAPES.search(_callee(caller)):
            is_hole = False  # each size may follow from another setting
        else:
            is_hole = _is_literal(content)
        if not is_hole:
            self._walk(child, caller, position)
            return
        self._tokens.append(Hole)
        text = repr(content.value) if isinstance(content, ast.Constant) else ast.unparse(content)
        self.holes.append(Hole(text, usual is not None, parent, field, index, caller, position))


def _is_literal(tree: ast.AST) -> bool:
    if isinstance(tree, ast.Tuple | ast.List):
        return bool(tree.elts) and all(map(_is_literal, tree.elts))
    if isinstance(tree, ast.UnaryOp):
        return isinstance(tree.op, ast.USub) and _is_literal(tree.operand)
    return isinstance(tree, ast.Constant) and tree.value is not ...


def take_apart(statements: Sequence[Statement], members: Mapping[str, Member]) -> list[Step]:
    return [Step(statement.tree, members) for statement in statements]


def signature(
    parameters: Iterable[str], steps: Iterable[tuple[object, Iterable[str]]]
) -> tuple[object, ...]:
    """Equal for two routines, given as shapes and names, that differ only in their holes."""
    numbers = {name: number for number, name in enumerate(parameters)}
    return len(numbers), *(
        (shape, *(numbers.setdefault(name, len(numbers)) for name in names))
        for shape, names in steps
    )
