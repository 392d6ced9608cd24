"""From a module, a script or a program to an inference graph with the marks of training."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import nn
from torch.export import ExportedProgram

from irconv.core.constraints import Constraints
from irconv.core.training import Kind, Training
from irconv.frontends.pytorch.calls import Call
from irconv.frontends.pytorch.sizes import squeezes
from irconv.frontends.pytorch.tracing import convert, programs
from irconv.frontends.pytorch.training import graphs, layers, markers, scripts, weights
from irconv.frontends.pytorch.training.first_trace import FirstTrace
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Modes
from irconv.frontends.pytorch.training.second_trace import SecondTrace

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
    """Make it before the module is traced, since it takes hooks and overlaps off the weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._findings = Findings(getattr(module, "original_name", type(module).__name__))
        self.notes: list[str] = []
        self.modes: Modes | None = None  # None if the module's training mode is not known
        self.tracer = convert.Tracer()
        self._unread = self._findings.copy()
        if isinstance(module, torch.jit.ScriptModule):
            scripts.note_unread(module, self._unread)  # before an export inlines its methods
        else:
            weights.remove_hooks(module, self._findings)
            weights.untangle(module, self._findings)
            self.modes = Modes(module)
            self.tracer = FirstTrace(self.modes, self._findings.copy())

    def imported(
        self,
        model: ir.Model,
        traced: convert.Translation | None,
        call: Call,
        constraints: Constraints,
    ) -> ir.Model:
        """`model` is the inference graph, and `traced` what it was made from."""
        module, findings = self._module, self._findings
        if traced is None:
            Training.of(model).behaviours += self._unread.others.values()
            weights.declare(model, module, weights.frozen(module), findings)
            self.notes.append(_UNTRACED)
            return model
        if isinstance(self.tracer, FirstTrace) and self.tracer.is_enough:
            markers.carry_over(model, self.tracer.findings, Kind.FIXED_STATISTICS)
            weights.declare(model, module, weights.frozen(module), findings)
            return model
        self.modes = self.modes or Modes(traced.module)
        second = SecondTrace(self.modes, call, traced.at, constraints, traced.decomposed, findings)
        if isinstance(module, torch.jit.ScriptModule):
            second.is_mode_lost = scripts.lost_modes(module)
            if scripts.has_traced_part(module):
                self.notes.append(FIXED_MODE)
                self.modes = None
        model = second.run()
        weights.declare(model, module, second.frozen, findings)
        return model


def of_program(program: ExportedProgram) -> ir.Model:
    """A program is fixed in one mode. Its idle dropouts and its BatchNorms are taken to train."""
    findings, editable = Findings("Model"), graphs.editable(squeezes.without_free_axes(program))
    active = layers.dropping_sites(editable.graph)
    rewriter = layers.Rewriter(findings, active, is_mode_lost=lambda node: True)
    model = programs.translate(layers.with_markers(editable, rewriter))
    markers.carry_over(model, findings, Kind.BATCH_STATISTICS)
    weights.declare(model, program, weights.frozen(program), findings)
    return model
