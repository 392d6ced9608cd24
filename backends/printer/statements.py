"""Statements with numbered variables, and the allocation of readable names to those."""

from __future__ import annotations

import ast
import collections
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

PREFIX = "_v"  # the prefix of a variable until it is named


@dataclass(eq=False)
class Statement:
    """A statement's tree, with what inlining and naming need to know about it."""

    tree: ast.stmt
    may_inline: bool
    calls_layer: bool = False
    calls_block: bool = False  # it calls a block, whose calls must keep their order
    hints: dict[int, str] = field(default_factory=dict)  # names for its results, by position
    branches: Sequence[list[Statement]] = ()  # for an `if`; its tree contains them too


def variables(tree: ast.AST, context: type = ast.Load) -> Iterator[ast.Name]:
    """The numbered variables that a tree loads, or those that it stores, from left to right."""
    if isinstance(tree, ast.Name) and tree.id.startswith(PREFIX) and isinstance(tree.ctx, context):
        yield tree
    for child in ast.iter_child_nodes(tree):
        yield from variables(child, context)


def name_variables(
    statements: Sequence[Statement], parameters: Mapping[str, str], taken: Iterable[str] = ()
) -> None:
    """Name the variables in place. A result reuses the name of a dead operand if it can."""
    read_by = [list(variables(statement.tree)) for statement in statements]
    last_read = {name.id: index for index, read in enumerate(read_by) for name in read}
    names, hints = dict(parameters), _hints(statements, read_by)
    busy_until = dict.fromkeys([*parameters.values(), *taken], len(statements))
    slots = {variable: 0 for variable, name in parameters.items() if name == "x"}
    spare = _spare_names(set(busy_until) - {"x"})
    pool, free = [next(spare)], [] if slots else [0]
    for index, (statement, read) in enumerate(zip(statements, read_by, strict=True)):
        stored = list(variables(statement.tree, ast.Store))
        ending = [v for v in dict.fromkeys(n.id for n in read) if last_read[v] == index]
        is_plain = isinstance(statement.tree, ast.Assign)
        reusable = sorted((v for v in ending if v in slots and is_plain), key=slots.__getitem__)
        for variable in dict.fromkeys(name.id for name in stored):
            if variable in names:
                continue
            if variable not in last_read:
                names[variable] = "_"
                continue
            if is_plain and variable in hints and busy_until.get(hints[variable], 0) <= index:
                names[variable], busy_until[hints[variable]] = hints[variable], last_read[variable]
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


def _hints(statements: Sequence[Statement], read_by: Sequence[list[ast.Name]]) -> dict[str, str]:
    """The suggested name of each variable. One that only feeds another shares its hint."""
    counts = collections.Counter(name.id for read in read_by for name in read)
    hints: dict[str, str] = {}
    for statement, read in zip(statements[::-1], read_by[::-1], strict=True):
        if isinstance(statement.tree, ast.Assign):
            stored = [name.id for name in variables(statement.tree, ast.Store)]
            hints |= {stored[position]: hint for position, hint in statement.hints.items()}
            if len(stored) == len(read) == 1 and stored[0] in hints and counts[read[0].id] == 1:
                hints[read[0].id] = hints[stored[0]]
    return hints


def _spare_names(taken: set[str]) -> Iterator[str]:
    numbered = (f"x{number}" for number in itertools.count(1))
    return (name for name in itertools.chain("xyz", numbered) if name not in taken)
