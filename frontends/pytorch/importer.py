"""Imports a module, a script or a program as an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from irconv.core.interfaces.source import DATA_INPUTS, PYTHON_VALUES, Reading
from irconv.core.specs import named_sizes, parse_input
from irconv.frontends.pytorch import calls, eager
from irconv.frontends.pytorch.calls import Shape, Tensors
from irconv.frontends.pytorch.loading.modules import Runnable
from irconv.frontends.pytorch.ports import trials
from irconv.frontends.pytorch.ports.outputs import choose_in_program
from irconv.frontends.pytorch.quantised import twin
from irconv.frontends.pytorch.sizes import input_sizes
from irconv.frontends.pytorch.tensors import array, from_array
from irconv.frontends.pytorch.torchscript import export
from irconv.frontends.pytorch.tracing import capture, convert, naming, seeding
from irconv.frontends.pytorch.training import importing
from irconv.frontends.pytorch.training.modes import Modes


@dataclass
class ImportedModel:
    """The ONNX graph of a source, together with the way to run the source itself."""

    model: ir.Model
    forward: Callable[[Tensors], Any]
    inputs: list[str]
    fixed: Tensors
    notes: list[str] = field(default_factory=list)
    modes: Modes | None = None  # None if the source's training mode is not known
    call: calls.Call | None = None  # None for a program

    def __post_init__(self) -> None:
        self._outputs = [str(value.name) for value in self.model.graph.outputs]

    def output_indices(self, outputs: Sequence[str]) -> tuple[list[int], int]:
        """The indices of these outputs among the source's outputs, and the count of those."""
        return [self._outputs.index(name) for name in outputs], len(self._outputs)

    def with_fixed_inputs(self) -> ir.Model:
        """The graph, after the tensors that `--fix` names have become constants in it."""
        graph = self.model.graph
        for value in [value for value in graph.inputs if value.name in self.fixed]:
            graph.inputs.remove(value)
            value.const_value = ir.tensor(array(self.fixed[str(value.name)]), name=value.name)
            graph.register_initializer(value)
        return self.model

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        """Run the source. Returns None if the graph was cut, so that its ports are not these."""
        if {*feed, *self.fixed} != set(self.inputs) or not set(outputs) <= set(self._outputs):
            return None
        tensors = {name: from_array(item) for name, item in feed.items()}
        results = eager.output_tensors(self.forward({**self.fixed, **tensors}), len(self._outputs))
        if len(results) != len(self._outputs):
            return None
        return [array(results[self._outputs.index(name)]) for name in outputs]


def import_model(runnable: Runnable, reading: Reading) -> ImportedModel:
    """Trace the module, or take the program as it is, and translate it to ONNX."""
    if isinstance(runnable, ExportedProgram):
        return _of_program(runnable, reading)
    return _of_module(runnable, reading)


def _of_module(source: nn.Module, reading: Reading) -> ImportedModel:
    source.eval()
    call, at, constraints, inputs = trials.settle(source, reading)
    module = twin.traceable(source, reading.training)
    trainer = importing.ModuleTraining(module) if reading.training else None
    if isinstance(module, torch.jit.ScriptModule):
        model, shapes, traced = export.to_onnx(module, call, at, constraints)
    else:
        tracer = trainer.tracer if trainer else convert.Tracer()
        traced = convert.module_to_onnx(module, call, at, constraints, tracer)
        model, shapes = traced.model, call.shapes
    seeding.check(model, lambda: call.apply(module, call.examples(at)))
    if trainer:
        model = trainer.imported(model, traced, call, constraints)
    constraints.attach(model)
    naming.share_weights(model, module.state_dict())
    naming.mark_buffers(model, module)
    if reading.trainable:
        naming.record_state(model, module)
    trials.check_keywords(module, call, at, ir.convenience.create_value_mapping(model.graph))
    naming.name_ports(model, shapes, call.outputs.paths)
    naming.check_outputs(model, reading.output_tensors, call.outputs)
    model.meta[PYTHON_VALUES] = list(call.settings)
    if list(inputs) != list(reading.inputs):
        model.meta[DATA_INPUTS] = inputs
    result = ImportedModel(model, lambda x: call.apply(source, x), list(call.shapes), call.fixed)
    result.call = call
    if trainer:
        result.notes, result.modes = trainer.notes, trainer.modes
    return result


def _of_program(program: ExportedProgram, reading: Reading) -> ImportedModel:
    if any(tensor.device.type != "cpu" for tensor in capture.inputs(program).values()):
        program = move_to_device_pass(program, "cpu")
    own = input_sizes.own_shapes(program)
    shapes = _asked_for(own, reading)
    constraints = input_sizes.assumptions(reading, shapes)
    advice = "Export it again with dynamic_shapes, or give its class with --weights."
    for name, shape in shapes.items():
        input_sizes.check_free(name, shape, own[name], constraints, advice)
    specs = capture.user_inputs(program)

    def forward(tensors: Tensors) -> Any:
        flat = [tensors[arg.name].clone() if arg.name in shapes else arg.value for arg in specs]
        placed, named = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        with torch.no_grad():
            return program.module()(*placed, **named)

    model = convert.program_to_onnx(program, forward, shapes, constraints)
    if reading.training:
        model = importing.of_program(program)
    constraints.attach(model)
    naming.share_weights(model, program.state_dict)
    naming.mark_buffers(model, program)
    if reading.trainable:
        naming.record_state(model, program)
    chosen, places = choose_in_program(program, reading, shapes)
    results = list(model.graph.outputs)
    while model.graph.outputs:
        model.graph.outputs.pop()
    model.graph.outputs.extend(results[place] for place in places)
    naming.name_ports(model, shapes, chosen.paths)
    naming.check_outputs(model, reading.output_tensors, chosen)
    notes = [importing.FIXED_MODE] if reading.training else []
    return ImportedModel(model, lambda x: chosen.select(forward(x)), list(shapes), {}, notes)


def _asked_for(own: Mapping[str, Shape], reading: Reading) -> dict[str, Shape]:
    """The program's input shapes, overridden by those in `--input` that have the same rank."""
    given = {}
    for text in reading.inputs:
        if (name := text.partition(":")[0]) in own:
            shape = parse_input(text, own).shape
            given[name] = shape if shape is not None and len(shape) == len(own[name]) else own[name]
    named = dict(zip(given, named_sizes(list(given.values())), strict=True))
    shapes: dict[str, Shape] = {name: list(named.get(name, shape)) for name, shape in own.items()}
    # A fixed batch stays for now. The driver frees it, as for any other format.
    batches = {(s[0], shapes[name][0]) for name, s in own.items() if s and isinstance(s[0], int)}
    return {
        name: [
            old if (old, new) in batches else new
            for old, new in zip(shape, shapes[name], strict=True)
        ]
        for name, shape in own.items()
    }
