"""Follows expressions from `model.py` as it was written to the file as it is now."""

from __future__ import annotations

import ast
import collections
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Span = tuple[int, ...]  # line, column, end line, end column


@dataclass(frozen=True)
class Moved:
    """Where an expression stands in the edited file."""

    span: Span
    is_same: bool  # the very expression, and not one that took its place
    is_certain: bool  # no other statement could be the one


def follow(written: ast.Module, edited: ast.Module) -> dict[Span, Moved]:
    """Map the span of each written expression to its new place, if it can be found."""
    found: dict[Span, Moved] = {}
    olds, news = dict(_functions(written)), dict(_functions(edited))
    unclaimed = {_statements(new): new for name, new in news.items() if name not in olds}
    for name, old in olds.items():
        if new := news.get(name) or unclaimed.get(_statements(old)):
            for before, after, is_certain in _paired_statements(old, new):
                for a, b in _aligned(before, after):
                    if isinstance(a, ast.expr) and isinstance(getattr(b, "ctx", _LOAD), ast.Load):
                        found.setdefault(_span(a), Moved(_span(b), _key(a) == _key(b), is_certain))
    return found


def own_calls(tree: ast.Module) -> collections.Counter[str]:
    """How often the text calls each of its members, classes and functions."""
    called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return collections.Counter(x for x in called if x.isidentifier() or x.startswith("self."))


def edited_lines(written: str, edited: str) -> list[range]:
    """The lines of the edited text that are new, or that follow what was deleted."""
    matcher = difflib.SequenceMatcher(None, written.splitlines(), edited.splitlines())
    changes = (change for change in matcher.get_opcodes() if change[0] != "equal")
    return [range(start + 1, max(end, start + 1) + 1) for _, _, _, start, end in changes]


_LOAD = ast.Load()


def _span(node: ast.AST) -> Span:
    return tuple(getattr(node, x) for x in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


def _functions(tree: ast.AST, scope: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in getattr(tree, "body", ()):
        if isinstance(node, ast.FunctionDef):
            yield scope + node.name, node
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _functions(node, f"{scope}{node.name}.")


def _key(node: object) -> str:
    """Equal for code that differs only in its format and its variables' names."""
    if isinstance(node, list):
        return ",".join(map(_key, node))
    if isinstance(node, ast.Name):
        return "_"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return f"{node.func.id}({_key(node.args)};{_key(node.keywords)})"
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({_key([item for _, item in ast.iter_fields(node)])})"
    return repr(node)


def _statements(function: ast.FunctionDef) -> tuple[str, ...]:
    return tuple(map(_key, function.body))


def _paired_statements(
    old: ast.FunctionDef, new: ast.FunctionDef
) -> Iterator[tuple[ast.stmt, ast.stmt, bool]]:
    before, after = _statements(old), _statements(new)
    counts = collections.Counter(before), collections.Counter(after)
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        if end - start != new_end - new_start:
            yield from _reshuffled(old.body[start:end], new.body[new_start:new_end])
            continue
        for i, j in zip(range(start, end), range(new_start, new_end), strict=True):
            if change == "equal":  # of several like statements, one may have come or gone
                is_certain = len(before) == len(after) or {c[before[i]] for c in counts} == {1}
            else:
                is_certain = end - start == 1
            yield old.body[i], new.body[j], is_certain


def _reshuffled(
    olds: Sequence[ast.stmt], news: Sequence[ast.stmt]
) -> Iterator[tuple[ast.stmt, ast.stmt, bool]]:
    """Statements were split, joined or added: pair those that alone share a member's name."""

    def members(statement: ast.stmt) -> set[str]:
        nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
        return {node.attr for node in nodes if getattr(node.value, "id", None) == "self"}

    for old in olds:
        sharing = [new for new in news if members(old) and members(old) <= members(new)]
        if len(sharing) == 1:
            yield old, sharing[0], False


def _aligned(old: ast.AST, new: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each part of `old`, with the part of `new` whose result flows on in its place."""
    if _key(old) == _key(new):
        yield from zip(ast.walk(old), ast.walk(new), strict=True)
        return
    yield old, new
    if same := _only_copy(old, new):  # it was wrapped
        yield from _aligned(old, same)
        return
    parts, new_parts = _parts(old), _parts(new)
    is_alike = type(old) is type(new) and len(parts) == len(new_parts)
    for index, part in enumerate(parts):
        if _key(part) == _key(new):  # it was unwrapped
            yield from _aligned(part, new)
        elif is_alike:
            yield from _aligned(part, new_parts[index])
        elif same := _only_copy(part, new):
            yield from _aligned(part, same)


def _parts(node: ast.AST) -> list[ast.AST]:
    """The children that can hold a tensor. A called function cannot, but a method's owner can."""
    if not isinstance(node, ast.Call):
        return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    owner = getattr(node.func, "value", None)
    return [*([owner] if isinstance(owner, ast.expr) else []), *node.args]


def _only_copy(old: ast.AST, within: ast.AST) -> ast.AST | None:
    key = _key(old)
    copies = [node for node in ast.walk(within) if type(node) is type(old) and _key(node) == key]
    return copies[0] if len(copies) == 1 else None
