"""Traces a module in training mode, until nothing is in the way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from irconv.core.constraints import Constraints
from irconv.core.errors import SourceError
from irconv.core.training import Kind
from irconv.frontends.pytorch import capture, programs, sizes, squeezes
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.comparison import Comparison
from irconv.frontends.pytorch.guards import Trace
from irconv.frontends.pytorch.settling import Settler
from irconv.frontends.pytorch.training import (
    gradients,
    graphs,
    layers,
    markers,
    merging,
    noise,
    rehearsal,
    watching,
    weights,
)
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Modes, Obstacle

_OTHER_OUTPUTS = "other outputs than in inference"


@dataclass
class SecondTrace:
    """A module whose training cannot be traced rests, and the trace is made again."""

    modes: Modes
    call: Call
    at: Sizes
    constraints: Constraints
    inference: ExportedProgram  # decomposed
    findings: Findings
    is_mode_lost: Callable[[Node], bool] = lambda node: False

    def __post_init__(self) -> None:
        self._module: nn.Module = self.modes.root
        self._examples = self.call.examples(self.at)
        self.frozen: set[str] = set()

    def run(self) -> ir.Model:
        usual = rehearsal.rehearse(self._module, self.call, self._examples)
        while True:
            with self.modes.training(), rehearsal.same_draws():
                self.frozen = weights.frozen(self._module)
                findings = self.findings.copy()
                outcome = self._attempt(usual, findings)
            if isinstance(outcome, ir.Model):
                break
            if not self.modes.rest(outcome):
                raise SourceError(
                    f"PyTorch cannot export the model for training: it has {outcome[0].detail}. "
                    f"{outcome[0].cause}\nBuild it without --trainable."
                )
        for item in self.modes.obstacles:
            findings.other(item.path, item.detail)
        markers.carry_over(outcome, findings, Kind.FIXED_STATISTICS)
        return outcome

    def _attempt(self, usual: rehearsal.Rehearsal, findings: Findings) -> ir.Model | list[Obstacle]:
        seen = rehearsal.rehearse(self._module, self.call, self._examples)
        if found := rehearsal.obstacles(self._module, seen, usual):
            return found
        if seen.forms.get("") != usual.forms.get(""):
            return [Obstacle(self._changer(seen, usual), _OTHER_OUTPUTS)]
        try:
            program = self._capture(self.at, findings)
            if (axis := self._held_axis(program)) is not None:
                return [Obstacle("", f"training code that holds the size {axis} fixed")]
            trace = Trace(program, self.call.shapes)
            guards = [*trace.squeeze_guards(), *trace.new_guards()]
            if writes := self._writes(program):
                return writes
            model = self._merged(program, findings, seen.forms.keys() & usual.forms.keys())
        except merging.OutputsDiffer:
            return [Obstacle("", _OTHER_OUTPUTS)]
        except SourceError as error:
            return [rehearsal.failure(self._module, error, "training code that cannot be exported")]
        settler = self._settler(trace, findings)
        settler.settle(guards)
        settler.refuse_if_needed()
        return model

    def _changer(self, seen: rehearsal.Rehearsal, usual: rehearsal.Rehearsal) -> str:
        """The innermost module whose flag alone gives the outputs of inference back."""
        for path, form in seen.forms.items():
            part = self._module.get_submodule(path)
            if path and part.training and usual.forms.get(path, form) != form:
                part.training = False
                forms = rehearsal.rehearse(self._module, self.call, self._examples).forms
                part.training = True
                if forms.get("") == usual.forms.get(""):
                    return path
        return ""

    def _capture(self, at: Sizes, findings: Findings) -> ExportedProgram:
        examples, pinned = self.call.examples(at), self.constraints.pinned()
        with watching.tracing(self._module, findings):
            return capture.capture(self._module, self.call, examples, pinned)

    def _held_axis(self, program: ExportedProgram) -> str | None:
        shapes = zip(self.call.shapes.values(), sizes.own_shapes(program).values(), strict=True)
        pairs = (pair for wanted, own in shapes for pair in zip(wanted, own, strict=False))
        held = (word for word, size in pairs if isinstance(word, str) and isinstance(size, int))
        return next((word for word in held if word not in self.constraints.pinned()), None)

    def _writes(self, program: ExportedProgram) -> list[Obstacle]:
        """Those that left the numbers as they were in the rehearsal."""
        usual = self.inference.graph_signature.parameters_to_mutate.values()
        names = gradients.written_weights(graphs.editable(program))
        parts = (name.rpartition(".") for name in names if name not in usual)
        return [Obstacle(path, f"updates of {name}") for path, _, name in parts]

    def _merged(self, program: ExportedProgram, findings: Findings, called: set[str]) -> ir.Model:
        program = graphs.editable(squeezes.without_free_axes(program))
        watching.explain_unwatched(program.graph)
        always = noise.sites(self.inference.graph)
        rewriter = layers.Rewriter(findings, always, self.modes.cumulative, self.is_mode_lost)
        decomposed = layers.with_markers(program, rewriter)
        noise.raise_idioms(decomposed.graph, findings, always)
        merging.merge(decomposed, self.inference, findings, called)
        return programs.translate(decomposed)

    def _settler(self, trace: Trace, findings: Findings) -> Settler:
        """For the guards of training. Results cannot show a gradient that depends on a size."""

        def forward(feed: Tensors) -> object:
            with watching.Running(self._module, findings):
                return self.call.apply(self._module, feed)

        def retrace(at: Sizes) -> Trace | None:
            try:
                other = self._capture(at, findings)
            except SourceError:
                return None
            for path in _stoppers(other) ^ _stoppers(trace.program):
                findings.other(path, "a stopped gradient that depends on a size")
            return Trace(other, self.call.shapes)

        program, call = squeezes.without_free_axes(trace.program), self.call
        comparison = Comparison(forward, program, call.shapes, call.dtypes, call.fixed, self.at)
        return Settler(trace, comparison, self.constraints, retrace)


def _stoppers(program: ExportedProgram) -> set[str]:
    nodes = graphs.editable(program).graph.nodes
    return {graphs.module_path(x) for x in nodes if graphs.is_float(x) and gradients.stops(x)}
