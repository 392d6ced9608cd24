"""Converts a module or a program to an ONNX graph that is right at every size it claims."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import nn
from torch.export import ExportedProgram

from irconv.core.constraints import Constraints
from irconv.core.errors import SourceError, UsageError
from irconv.frontends.pytorch.calls import Call, Shape, Sizes, Tensors
from irconv.frontends.pytorch.loops import tracer as loops
from irconv.frontends.pytorch.sizes import (
    input_sizes,
    recompiling,
    saved_conditions,
    squeezes,
    tied_sizes,
)
from irconv.frontends.pytorch.sizes.comparison import Comparison
from irconv.frontends.pytorch.sizes.guard_checks import GuardChecker
from irconv.frontends.pytorch.sizes.guards import Guard, Trace
from irconv.frontends.pytorch.tracing import capture, hidden_state, programs
from irconv.frontends.pytorch.tracing.retries import Attempt, Retries


class Translation(NamedTuple):
    """An ONNX graph, with the trace that it was made from."""

    model: ir.Model
    decomposed: ExportedProgram
    module: nn.Module
    at: Sizes  # of the trace


class Tracer:
    """Turns a module into a program that can be translated. Training overrides both steps."""

    may_rewrite = True  # False if the module is traced again later, with its own code

    def capture(
        self, module: nn.Module, call: Call, examples: Tensors, pinned: Sizes
    ) -> ExportedProgram:
        """Trace the module with `torch.export`."""
        return _capture(module, call, examples, pinned)

    def decompose(self, program: ExportedProgram, guards: Sequence[Guard]) -> ExportedProgram:
        """Decompose the traced program, whose guards are given, into translatable operators."""
        return program if loops.has_loops(program) else programs.decompose(program)


def _capture(module: nn.Module, call: Call, examples: Tensors, pinned: Sizes) -> ExportedProgram:
    return loops.capture(lambda: capture.capture(module, call, examples, pinned))


def module_to_onnx(
    module: nn.Module, call: Call, at: Sizes, constraints: Constraints, tracer: Tracer
) -> Translation:
    """Trace the module at the sizes `at`, and add what its guards show to `constraints`."""
    return Retries(
        lambda attempt: _checked(module, call, attempt, constraints, tracer),
        constraints,
        lambda: call.example_sizes(module, constraints),
    ).run(at, tracer.may_rewrite)


def _checked(
    module: nn.Module, call: Call, attempt: Attempt, constraints: Constraints, tracer: Tracer
) -> Translation:
    """Trace once and check the guards."""
    at = attempt.at
    examples = call.examples(at)
    try:
        trace, guards, translation = _translated(module, call, attempt, constraints, tracer)
    except SourceError as error:
        # PyTorch cannot trace some ways to fill a cache, but it can trace the use of a full one.
        has_cache = False
        with contextlib.suppress(Exception):  # an untraceable script may not be interpretable
            has_cache = hidden_state.keeps_cache(module, call, examples)
        if not has_cache:
            raise error
        call.apply_and_keep(module, examples)
        trace, guards, translation = _translated(module, call, attempt, constraints, tracer)
    else:
        hidden_state.keeps_cache(module, call, examples)

    def retrace(other: Sizes) -> Trace | None:
        try:
            program = _capture(module, call, call.examples(other), constraints.pinned())
            return Trace(program, call.shapes)
        except SourceError:
            return None

    comparison = Comparison.of(lambda feed: call.apply(module, feed), trace, call, at)
    checker = GuardChecker(trace, comparison, constraints, retrace)
    added = trace.new_guards()
    checker.check([*trace.squeeze_guards(), *guards])
    if attempt.usual is not None:
        checker.check_at(attempt.usual)
    checker.check_in_onnx(added, translation.model)
    attempt.excluded = checker.excluded
    checker.refuse_if_needed()
    constraints.tied |= tied_sizes.tied_sizes(trace.program, comparison)
    return translation


def _translated(
    module: nn.Module, call: Call, attempt: Attempt, constraints: Constraints, tracer: Tracer
) -> tuple[Trace, list[Guard], Translation]:
    """Return the trace, the guards that it had before translation, and the ONNX graph."""
    at = attempt.at
    program = tracer.capture(module, call, call.examples(at), constraints.pinned())
    attempt.guard_lines |= recompiling.guard_lines(program)
    advice = "Give a number there, or let forward compute with that size without branching."
    if objection := loops.objection(program):
        advice = f"{objection}\nGive a number there."
    for name, own in zip(call.shapes, input_sizes.own_shapes(program).values(), strict=True):
        input_sizes.check_free(name, call.shapes[name], own, constraints, advice)
    trace = Trace(program, call.shapes)
    if attempt.usual is not None:  # seen before the translation, which can take minutes
        comparison = Comparison.of(lambda feed: call.apply(module, feed), trace, call, at)
        attempt.is_dead_end = comparison.fails_at(attempt.usual)
        if attempt.is_dead_end:
            raise UsageError("The exported graph does not run at the usual sizes.")
    guards = trace.new_guards()
    decomposed = tracer.decompose(squeezes.without_free_axes(program), guards)
    return trace, guards, Translation(programs.translate(decomposed), decomposed, module, at)


def program_to_onnx(
    program: ExportedProgram,
    forward: Callable[[Tensors], Any],
    shapes: Mapping[str, Shape],
    constraints: Constraints,
) -> ir.Model:
    """Translate a saved program. It is its own reference, so only squeezes need checking."""
    trace, resolved = Trace(program, shapes), squeezes.without_free_axes(program)
    dtypes = {name: tensor.dtype for name, tensor in capture.inputs(program).items()}
    at = saved_conditions.traced_sizes(program, shapes)
    comparison = Comparison(forward, resolved, shapes, dtypes, {}, at)
    constraints.require(saved_conditions.conditions(comparison))
    model = programs.translate(programs.decompose(resolved))
    if guards := trace.squeeze_guards():
        comparison.traced_at = constraints.nearest(at) or at
        checker = GuardChecker(trace, comparison, constraints, lambda sizes: None)
        checker.check(guards)
        checker.refuse_if_needed()
    return model
