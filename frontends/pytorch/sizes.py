"""Whether a program leaves free the sizes that the user wants free, and on what conditions."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from irconv.core.errors import UsageError
from irconv.core.names import Namespace
from irconv.frontends.pytorch import capture
from irconv.frontends.pytorch.calls import Shape
from irconv.frontends.pytorch.failures import own_line

MOST_CONDITIONS = 4


def own_shapes(program: ExportedProgram) -> dict[str, Shape]:
    """The shapes of its inputs, with one word for each free size."""
    names = Namespace()
    words: dict[sympy.Expr, str] = {}

    def shown(axis: int, size: int | torch.SymInt) -> int | str:
        if (formula := _formula(size)).is_Integer:
            return int(formula)
        if formula not in words:
            words[formula] = names.claim(f"d{axis}" if axis else "N")
        return words[formula]

    return {
        name: [shown(*pair) for pair in enumerate(tensor.shape)]
        for name, tensor in capture.inputs(program).items()
    }


def _formula(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def check_free(name: str, wanted: Shape, own: Shape, advice: str) -> None:
    for axis, (size, held) in enumerate(zip(wanted, own, strict=False)):
        if isinstance(held, int) and size != held:
            raise UsageError(
                f"--input {name}: PyTorch's export of this model holds axis {axis} at {held}, so "
                f"it cannot be {size if isinstance(size, int) else 'left free'}.\n{advice}"
            )


def conditions(program: ExportedProgram, shapes: Mapping[str, Shape]) -> list[str]:
    """Notes of what the trace assumed of the free sizes, which the graph does not check."""
    words: dict[sympy.Expr, sympy.Symbol] = {}
    found: list[str] = []
    guards: list[Any] = []
    for (name, shape), tensor in zip(shapes.items(), capture.inputs(program).values(), strict=True):
        for axis, (word, size) in enumerate(zip(shape, tensor.shape, strict=False)):
            if isinstance(size, torch.SymInt):
                guards = size.node.shape_env.guards
                words[size.node._expr] = sympy.Symbol(str(word or f"{name}[{axis}]"))
    # PyTorch's kernels add many conditions of their own, which choose between equal results.
    for guard in guards:
        frame = guard.sloc.framework_loc
        if isinstance(frame, traceback.FrameSummary) and (line := own_line(frame)):
            found.append(f"{_spelled(guard.expr.xreplace(words))} ({line})")
    for symbol, bounds in program.range_constraints.items():
        if symbol in words and not found and isinstance(bounds.upper, sympy.Integer):
            found.append(f"{words[symbol]} <= {bounds.upper}")
    found = list(dict.fromkeys(found))
    listed = ", ".join(found[:MOST_CONDITIONS]) + ", ..." * (len(found) > MOST_CONDITIONS)
    return [f"The graph follows the source only where {listed}."] if found else []


def _spelled(condition: sympy.Basic) -> str:
    if isinstance(condition, sympy.Rel):
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
