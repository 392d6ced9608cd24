"""From a module or a program to an ONNX graph that is right at every size it claims."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.export import ExportedProgram

from irconv.core.constraints import Constraints
from irconv.core.errors import SourceError
from irconv.frontends.pytorch import capture, programs, sizes, squeezes, state, ties
from irconv.frontends.pytorch.calls import Call, Shape, Sizes, Tensors, free_names
from irconv.frontends.pytorch.comparison import Comparison
from irconv.frontends.pytorch.guards import Guard, Trace
from irconv.frontends.pytorch.settling import Settler


def module_to_onnx(module: nn.Module, call: Call, at: Sizes, constraints: Constraints) -> ir.Model:
    """Trace the module at these sizes. What the guards show is added to `constraints`."""
    examples = call.zeros(at)
    try:
        trace, guards, model = _translated(module, call, examples, constraints)
    except SourceError as error:
        # PyTorch cannot trace some ways to fill a cache, but it can trace the use of a full one.
        try:
            has_cache = state.keeps_cache(module, call, examples)
        except SourceError:
            has_cache = False
        if not has_cache:
            raise error
        call.apply_and_keep(module, examples)
        trace, guards, model = _translated(module, call, examples, constraints)
    else:
        state.keeps_cache(module, call, examples)

    def retrace(other: Sizes) -> Trace | None:
        try:
            program = capture.capture(module, call, call.zeros(other), constraints.pinned())
            return Trace(program, call.shapes)
        except SourceError:
            return None

    comparison = Comparison(
        lambda feed: call.apply(module, feed),
        squeezes.without_free_axes(trace.program),
        call.shapes,
        call.dtypes,
        call.fixed,
        at,
    )
    settler = Settler(trace, comparison, constraints, retrace)
    added = trace.new_guards()
    settler.settle([*trace.squeeze_guards(), *guards])
    settler.settle_in_onnx(added, model)
    settler.refuse_if_needed()
    constraints.tied |= ties.tied_words(trace.program, comparison)
    return model


def _translated(
    module: nn.Module, call: Call, examples: Tensors, constraints: Constraints
) -> tuple[Trace, list[Guard], ir.Model]:
    """The trace, its guards before the translation, and the ONNX graph."""
    program = capture.capture(module, call, examples, constraints.pinned())
    advice = "Give a number there, or let forward compute with that size without branching."
    for name, own in zip(call.shapes, sizes.own_shapes(program).values(), strict=True):
        sizes.check_free(name, call.shapes[name], own, constraints, advice)
    trace = Trace(program, call.shapes)
    return trace, trace.new_guards(), programs.to_onnx(squeezes.without_free_axes(program))


def program_to_onnx(
    program: ExportedProgram,
    forward: Callable[[Tensors], Any],
    shapes: Mapping[str, Shape],
    constraints: Constraints,
) -> ir.Model:
    """A program is its own source, so only a squeeze can make the graph differ from it."""
    trace, resolved = Trace(program, shapes), squeezes.without_free_axes(program)
    model = programs.to_onnx(resolved)
    if guards := trace.squeeze_guards():
        inputs = capture.inputs(program)
        hints = {
            word: size.node.hint if isinstance(size, torch.SymInt) else size
            for name, shape in shapes.items()
            for word, size in zip(shape, inputs[name].shape, strict=False)
        }
        wanted = {name: hints[name] or 2 for name in free_names(shapes)}
        dtypes = {name: tensor.dtype for name, tensor in inputs.items()}
        at = constraints.nearest(wanted) or wanted
        comparison = Comparison(forward, resolved, shapes, dtypes, {}, at)
        settler = Settler(trace, comparison, constraints, lambda sizes: None)
        settler.settle(guards)
        settler.refuse_if_needed()
    return model
