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
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.sizes import input_sizes, squeezes
from irconv.frontends.pytorch.sizes.comparison import Comparison
from irconv.frontends.pytorch.sizes.guard_checks import Settler
from irconv.frontends.pytorch.sizes.guards import Trace
from irconv.frontends.pytorch.tracing import capture, programs, seeding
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


class _Blocked(Exception):
    """Its arguments are the obstacles that a trace met."""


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
                try:
                    model = self._attempt(usual, findings)
                    break
                except _Blocked as blocked:
                    found = list(blocked.args)
            if not self.modes.rest(found):
                raise SourceError(
                    f"PyTorch cannot export the model for training: it has {found[0].detail}. "
                    f"{found[0].cause}\nBuild it without --trainable."
                )
        for item in self.modes.obstacles:
            findings.other(item.path, item.detail)
        markers.carry_over(model, findings, Kind.FIXED_STATISTICS)
        return model

    def _attempt(self, usual: rehearsal.Rehearsal, findings: Findings) -> ir.Model:
        seen = rehearsal.rehearse(self._module, self.call, self._examples)
        if found := rehearsal.obstacles(self._module, seen, usual):
            raise _Blocked(*found)
        if seen.forms.get("") != usual.forms.get(""):
            raise _Blocked(Obstacle(self._changer(seen, usual), _OTHER_OUTPUTS))
        try:
            program = self._capture(self.at, findings)
            if (axis := self._held_axis(program)) is not None:
                raise _Blocked(Obstacle("", f"training code that holds the size {axis} fixed"))
            trace = Trace(program, self.call.shapes)
            guards = [*trace.squeeze_guards(), *trace.new_guards()]
            self._check_writes(program)
            model = self._merged(program, findings, seen.forms.keys() & usual.forms.keys())
        except merging.OutputsDiffer:
            raise _Blocked(Obstacle("", _OTHER_OUTPUTS)) from None
        except SourceError as error:
            what = "training code that cannot be exported"
            raise _Blocked(rehearsal.failure(self._module, error, what)) from None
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
        shapes = zip(
            self.call.shapes.values(), input_sizes.own_shapes(program).values(), strict=True
        )
        pairs = (pair for wanted, own in shapes for pair in zip(wanted, own, strict=False))
        held = (word for word, size in pairs if isinstance(word, str) and isinstance(size, int))
        return next((word for word in held if word not in self.constraints.pinned()), None)

    def _check_writes(self, program: ExportedProgram) -> None:
        """For those that left the numbers as they were in the rehearsal."""
        usual = self.inference.graph_signature.parameters_to_mutate.values()
        names = gradients.written_weights(graphs.editable(program))
        parts = (name.rpartition(".") for name in names if name not in usual)
        if found := [Obstacle(path, f"updates of {name}") for path, _, name in parts]:
            raise _Blocked(*found)

    def _merged(self, program: ExportedProgram, findings: Findings, called: set[str]) -> ir.Model:
        program = graphs.editable(squeezes.without_free_axes(program))
        watching.explain_unwatched(program.graph)
        always = noise.sites(self.inference.graph)
        rewriter = layers.Rewriter(findings, always, self.modes.cumulative, self.is_mode_lost)
        decomposed = layers.with_markers(program, rewriter)
        drawing = sorted(noise.sites(decomposed.graph) - always)
        if drawing and seeding.is_seeded(lambda: self._forward(self._examples)):
            raise _Blocked(Obstacle(drawing[0][0], "random numbers from a seed of its own"))
        noise.raise_idioms(decomposed.graph, findings, always)
        merging.merge(decomposed, self.inference, findings, called)
        return programs.translate(decomposed)

    def _forward(self, feed: Tensors) -> object:
        with watching.Running(self._module, self.findings.copy()):
            return self.call.apply(self._module, feed)

    def _settler(self, trace: Trace, findings: Findings) -> Settler:
        """For the guards of training. Results cannot show a gradient that depends on a size."""

        def retrace(at: Sizes) -> Trace | None:
            try:
                other = self._capture(at, findings)
            except SourceError:
                return None
            for path in _stoppers(other) ^ _stoppers(trace.program):
                findings.other(path, "a stopped gradient that depends on a size")
            for node in graphs.editable(other).graph.nodes:
                if (function := graphs.annotation(node, gradients.FUNCTION)) is not None:
                    findings.other(*function)
            return Trace(other, self.call.shapes)

        program, call = squeezes.without_free_axes(trace.program), self.call
        comparison = Comparison(
            self._forward, program, call.shapes, call.dtypes, call.fixed, self.at
        )
        return Settler(trace, comparison, self.constraints, retrace)


def _stoppers(program: ExportedProgram) -> set[str]:
    nodes = graphs.editable(program).graph.nodes
    return {graphs.module_path(x) for x in nodes if graphs.is_float(x) and gradients.stops(x)}
