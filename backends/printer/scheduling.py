"""Drops the statements that nothing reads, and moves the parts of an expression together."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from irconv.backends.printer.statements import Statement, count_variables, result_of, variables

FARTHEST = 12  # a statement that moves keeps its operands in memory for longer
_RANDOM = re.compile(r"rand|dropout")


def _is_pure(statement: Statement) -> bool:
    """Whether the statement only computes one result, so that its place does not matter."""
    if not statement.may_inline or statement.calls_layer or statement.calls_block:
        return False
    called = (node.attr for node in ast.walk(statement.tree) if isinstance(node, ast.Attribute))
    return result_of(statement) is not None and not any(map(_RANDOM.search, called))


def without_unused(statements: Sequence[Statement]) -> list[Statement]:
    """A lowering may read past its operands, which leaves their statements unused."""
    reads, kept = count_variables(statements), []
    for statement in reversed(statements):
        if reads[result_of(statement) or ""] or not _is_pure(statement):
            kept.append(statement)
        else:
            reads.subtract(name.id for name in variables(statement.tree))
    return kept[::-1]


def regrouped(statements: Sequence[Statement]) -> list[Statement]:
    """Reorder, so that an expression's parts stand together and can be inlined.

    A step on one tensor moves up to that tensor. Other statements move down to their only reader.
    """
    reads, stores = (count_variables(statements, kind) for kind in (ast.Load, ast.Store))
    readers = {name.id: i for i, item in enumerate(statements) for name in variables(item.tree)}
    waiting: dict[str, Statement] = {}

    def with_operands(statement: Statement) -> Iterator[Statement]:
        pending = [(statement, variables(statement.tree))]
        while pending:  # chains can be longer than Python's stack
            name = next((x.id for x in pending[-1][1] if x.id in waiting), None)
            if name is None:
                yield pending.pop()[0]
            else:
                pending.append((earlier := waiting.pop(name), variables(earlier.tree)))

    groups: list[list[Statement]] = []
    group_of: dict[str, list[Statement]] = {}  # by the result of its last statement
    for index, statement in enumerate(statements):
        name, operands = result_of(statement) or "", [x.id for x in variables(statement.tree)]
        can_move = _is_pure(statement) and all(stores[x] <= 1 for x in (name, *operands))
        is_near = can_move and reads[name] == 1 and 0 < readers[name] - index <= FARTHEST
        latest = result_of(groups[-1][-1]) if groups else None
        is_near = is_near and not (latest in operands and reads[latest or ""] == 1)  # it takes that
        between = statements[index : readers[name]] if is_near else ()
        if can_move and len(operands) == 1 == reads[operands[0]] and operands[0] in group_of:
            group_of[name] = group_of[operands[0]]
            group_of[name].append(statement)
        elif is_near and not statement.hints and not any(x.calls_block for x in between):
            waiting[name] = statement
        else:
            group_of[name] = list(with_operands(statement))
            groups.append(group_of[name])
    return [statement for group in groups for statement in group]
