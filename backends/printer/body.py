"""A function's statements, made readable: short results are inlined and variables are reused."""

from __future__ import annotations

import ast
import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

LONGEST_LINE = 80  # of an expression that others are inlined into
DEEPEST_CALL = 3
PREFIX = "_v"  # of variables until they get their names


@dataclass
class _Statement:
    tree: ast.stmt
    may_inline: bool


def variables(tree: ast.AST, context: type = ast.Load) -> Iterator[ast.Name]:
    """The unnamed variables that a tree reads, or those that it stores to, from left to right."""
    if isinstance(tree, ast.Name) and tree.id.startswith(PREFIX) and isinstance(tree.ctx, context):
        yield tree
    for child in ast.iter_child_nodes(tree):
        yield from variables(child, context)


class Body:
    def __init__(self) -> None:
        self._statements: list[_Statement] = []
        self._count = 0

    def variable(self) -> str:
        self._count += 1
        return f"{PREFIX}{self._count}"

    def assign(self, targets: Sequence[str], code: str, may_inline: bool = True) -> ast.expr:
        """Add an assignment, and give its right side."""
        (tree,) = ast.parse(f"{', '.join(targets)} = {code}").body
        assert isinstance(tree, ast.Assign)
        self._statements.append(_Statement(tree, may_inline and len(targets) == 1))
        return tree.value

    def add(self, code: str) -> list[ast.stmt]:
        """Add any statements."""
        trees = ast.parse(code).body
        self._statements += [_Statement(tree, False) for tree in trees]
        return trees

    def finish(self, parameters: Mapping[str, str]) -> list[ast.stmt]:
        """`parameters` gives the names of the variables that are not assigned."""
        trees = self._inlined()
        _name_variables(trees, parameters)
        return trees

    def _inlined(self) -> list[ast.stmt]:
        reads, stores = (
            collections.Counter(
                name.id for s in self._statements for name in variables(s.tree, kind)
            )
            for kind in (ast.Load, ast.Store)
        )
        kept: list[_Statement] = []
        for statement in self._statements:
            while (
                kept and kept[-1].may_inline and isinstance(statement.tree, ast.Assign | ast.Return)
            ):
                earlier = kept[-1].tree
                assert isinstance(earlier, ast.Assign)
                name = next(variables(earlier, ast.Store)).id
                if (
                    reads[name] != 1
                    or stores[name] != 1
                    or not _inline(statement.tree, name, earlier.value)
                ):
                    break
                kept.pop()
            kept.append(statement)
        return [statement.tree for statement in kept]


def _inline(tree: ast.stmt, name: str, value: ast.expr) -> bool:
    if all(read.id != name for read in variables(tree)) or _is_conditional(tree):
        return False
    if len(ast.unparse(tree)) + len(ast.unparse(value)) > LONGEST_LINE:
        return False
    if _call_depth(tree, {name: _call_depth(value, {})}) > DEEPEST_CALL:
        return False

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return value if node.id == name else node

    Substitute().visit(tree)
    return True


def _is_conditional(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.IfExp) for node in ast.walk(tree))


def _call_depth(tree: ast.AST, inlined: Mapping[str, int]) -> int:
    if isinstance(tree, ast.Name):
        return inlined.get(tree.id, 0)
    below = max((_call_depth(child, inlined) for child in ast.iter_child_nodes(tree)), default=0)
    return below + isinstance(tree, ast.Call)


def _name_variables(trees: Sequence[ast.stmt], parameters: Mapping[str, str]) -> None:
    """A result takes the name of an operand that is not needed again, else the first free one."""
    last_read = {name.id: i for i, tree in enumerate(trees) for name in variables(tree)}
    names, slots = dict(parameters), dict[str, int]()
    spare = _spare_names(set(parameters.values()) - {"x"})
    pool = [next(spare)]
    free = [] if "x" in parameters.values() else [0]
    slots |= {variable: 0 for variable, name in parameters.items() if name == "x"}
    for index, tree in enumerate(trees):
        read, stored = list(variables(tree)), list(variables(tree, ast.Store))
        ending = [v for v in dict.fromkeys(n.id for n in read) if last_read[v] == index]
        reusable = [v for v in ending if v in slots] if isinstance(tree, ast.Assign) else []
        reusable.sort(key=slots.__getitem__)
        for variable in dict.fromkeys(name.id for name in stored):
            if variable in names:
                continue
            if variable not in last_read:
                names[variable] = "_"
                continue
            if reusable:
                slots[variable] = slots.pop(reusable.pop(0))
            elif free:
                slots[variable] = heapq.heappop(free)
            else:
                slots[variable] = len(pool)
                pool.append(next(spare))
            names[variable] = pool[slots[variable]]
        for variable in ending:
            if variable in slots:
                heapq.heappush(free, slots.pop(variable))
        for name in (*read, *stored):
            name.id = names[name.id]


def _spare_names(taken: set[str]) -> Iterator[str]:
    yield from (name for name in "xyz" if name not in taken)
    number = 0
    while True:
        number += 1
        if f"x{number}" not in taken:
            yield f"x{number}"
