"""Captures a module, and tries again with loops if the trace would unroll one over a free size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import failures, graphs
from irconv.frontends.pytorch.loops import rolling
from irconv.frontends.pytorch.loops.operators import BOUNDARY, IrregularLoop, repeat
from irconv.frontends.pytorch.loops.ranges import FoundLoop, LoopMode, Style
from irconv.frontends.pytorch.tracing import paths, programs

_OBJECTION = "irconv.loop_objection"


def capture(trace: Callable[[], ExportedProgram]) -> ExportedProgram:
    """The program that `trace` gives. One with loops is decomposed already.

    If the iterations may differ, the loops are unrolled after all, and `objection` says why.
    """
    found: list[FoundLoop] = []
    modes: list[LoopMode] = []
    for style in Style:
        if style is Style.PLAIN and not modes[-1].has_fixed_loops:
            continue  # it would give the same trace again
        try:
            return _rolled(trace, found, style, modes)
        except (IrregularLoop, SourceError) as error:
            if not found:
                raise
            cause = failures.root_cause(error)
            is_own = isinstance(cause, IrregularLoop)
            reason = cause if is_own else f"cannot be traced for any index: {failures.cause(error)}"
    program = trace()
    text = f"The loop at {found[-1].place} cannot stay a loop, as it {reason}."
    program.graph_module.meta[_OBJECTION] = text
    return program


def has_loops(program: ExportedProgram) -> bool:
    """Whether `capture` kept a loop in this program."""
    return any(node.target is repeat for node in graphs.calls(program.graph_module))


def objection(program: ExportedProgram) -> str | None:
    """Why `capture` unrolled a loop over a free size, if it did."""
    return program.graph_module.meta.get(_OBJECTION)


def _rolled(
    trace: Callable[[], Any], found: list[FoundLoop], style: Style, modes: list[LoopMode]
) -> ExportedProgram:
    while True:
        modes.append(LoopMode(found, style))
        try:
            with modes[-1].tracing():
                program = trace()
            break
        except FoundLoop as loop:
            found.append(loop.with_traceback(None))
    if any(node.target is BOUNDARY for node in graphs.calls(program.graph_module)):
        if paths.are_in(program):
            raise IrregularLoop("is in a model that also branches on a tensor's values")
        rolling.roll(program := programs.decompose(program))
    return program
