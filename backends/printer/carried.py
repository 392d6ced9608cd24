"""Lets a loop update its variables where the new values are made, and not at the end of a step."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from irconv.backends.printer.statements import variables


def updated_early(steps: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Turn `new = f(h); ...; h, y = new, g(new)` into `h = f(h); ...; y = g(h)`.

    That needs the old `h` to be read no more.
    """
    match steps[-1]:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) as last:
            pairs = list(zip(targets, values, strict=True))
        case _:
            return list(steps)
    waiting = [pair for pair in pairs if not _take_over(steps, *pair)]
    if len(waiting) > 1:
        targets[:], values[:] = zip(*waiting, strict=True)
    elif waiting:
        last.targets[0], last.value = waiting[0]
    return list(steps if waiting else steps[:-1])


def _take_over(steps: Sequence[ast.stmt], target: ast.expr, value: ast.expr) -> bool:
    """Rename `value` to `target`, if one plain statement makes it and that changes nothing."""
    if not (isinstance(target, ast.Name) and isinstance(value, ast.Name)):
        return False
    stored = [[name.id for name in variables(step, ast.Store)] for step in steps]
    made = [index for index, names in enumerate(stored) if value.id in names]
    if len(made) != 1 or steps[made[0]] is steps[-1] or not isinstance(steps[made[0]], ast.Assign):
        return False
    if any(name.id == target.id for step in steps[made[0] + 1 :] for name in variables(step)):
        return False
    old = value.id
    for name in [x for step in steps for x in (*variables(step), *variables(step, ast.Store))]:
        name.id = target.id if name.id == old else name.id
    return True
