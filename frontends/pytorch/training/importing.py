"""Imports a module, a script or a program as an inference graph with the marks of training."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import nn
from torch.export import ExportedProgram

from irconv.core.constraints import Constraints
from irconv.core.training import Kind, Training
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.calls import Call, class_name
from irconv.frontends.pytorch.sizes import squeezes
from irconv.frontends.pytorch.tracing import convert, programs
from irconv.frontends.pytorch.training import layers, markers, script_modes, weights
from irconv.frontends.pytorch.training.inference_trace import InferenceTracer
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Modes
from irconv.frontends.pytorch.training.training_trace import TrainingTrace

FIXED_MODE = (
    "The source was traced in one mode, so it does not say what it does in training. Its BatchNorm "
    "and dropout layers train in the built model. It lacks code under `if self.training`, dropout "
    "inside attention, custom backward passes and, in TorchScript, `no_grad`. To keep those, give "
    "the model's class."
)
_UNTRACED = (
    "The script cannot be traced, so its training mode is not known. Its BatchNorm and plain "
    "dropout layers train in the built model."
)


class ModuleTraining:
    """Imports a module's training. Create it before tracing, as it removes hooks and overlaps."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._findings = Findings(class_name(module))
        self.notes: list[str] = []
        self.modes: Modes | None = None  # None if the module's training mode is not known
        self.tracer = convert.Tracer()
        self._losses = self._findings.copy()
        if isinstance(module, torch.jit.ScriptModule):
            script_modes.record_losses(module, self._losses)  # before an export inlines its methods
        else:
            weights.remove_hooks(module, self._findings)
            weights.separate_overlaps(module, self._findings)
            self.modes = Modes(module)
            self.tracer = InferenceTracer(self.modes, self._findings.copy())

    def imported(
        self,
        model: ir.Model,
        traced: convert.Translation | None,
        call: Call,
        constraints: Constraints,
    ) -> ir.Model:
        """Return the marked graph. `model` is the inference graph, made from `traced`."""
        module, findings = self._module, self._findings
        if traced is None:
            Training.of(model).behaviours += self._losses.others.values()
            weights.declare(model, module, weights.frozen(module), findings)
            self.notes.append(_UNTRACED)
            return model
        if isinstance(self.tracer, InferenceTracer) and self.tracer.is_enough:
            markers.mark_onnx(model, self.tracer.findings, Kind.FIXED_STATISTICS)
            weights.declare(model, module, weights.frozen(module), findings)
            return model
        self.modes = self.modes or Modes(traced.module)
        trace = TrainingTrace(self.modes, call, traced.at, constraints, traced.decomposed, findings)
        if isinstance(module, torch.jit.ScriptModule):
            trace.is_mode_lost = script_modes.lost_modes(module)
            if script_modes.has_traced_part(module):
                self.notes.append(FIXED_MODE)
                self.modes = None
        model = trace.run()
        weights.declare(model, module, trace.frozen, findings)
        return model


def of_program(program: ExportedProgram) -> ir.Model:
    """A program has one mode. Its inactive dropouts and its BatchNorms are assumed to train."""
    findings, editable = Findings("Model"), graphs.editable(squeezes.without_free_axes(program))
    active = layers.dropping_sites(editable.graph)
    rewriter = layers.Rewriter(findings, active, is_mode_lost=lambda node: True)
    model = programs.translate(layers.with_markers(editable, rewriter))
    markers.mark_onnx(model, findings, Kind.BATCH_STATISTICS)
    weights.declare(model, program, weights.frozen(program), findings)
    return model
