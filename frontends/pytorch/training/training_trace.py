"""Traces a module in training mode, and merges that trace with the one of inference."""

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
from irconv.frontends.pytorch import eager, graphs
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.sizes import input_sizes, squeezes
from irconv.frontends.pytorch.sizes.comparison import Comparison
from irconv.frontends.pytorch.sizes.guard_checks import GuardChecker
from irconv.frontends.pytorch.sizes.guards import Trace
from irconv.frontends.pytorch.tracing import capture, programs, seeding
from irconv.frontends.pytorch.training import (
    dry_run,
    gradients,
    layers,
    markers,
    merging,
    noise,
    observers,
    weights,
)
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Modes, Obstacle

_OTHER_OUTPUTS = "other outputs than in inference"


class _Blocked(Exception):
    """A trace met obstacles, which are the exception's arguments."""


@dataclass
class TrainingTrace:
    """The trace in training mode."""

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
        """Return the merged graph. After each failure, keep the culprit in eval mode and retry."""
        usual = dry_run.observe(self._module, self.call, self._examples)
        while True:
            with self.modes.training(), eager.restoring_all_rngs():
                self.frozen = weights.frozen(self._module)
                findings = self.findings.copy()
                try:
                    model = self._attempt(usual, findings)
                    break
                except _Blocked as blocked:
                    found = list(blocked.args)
            if not self.modes.keep_in_eval(found):
                raise SourceError(
                    f"PyTorch cannot export the model for training: it has {found[0].detail}. "
                    f"{found[0].cause}\nBuild it without --trainable."
                )
        for item in self.modes.obstacles:
            findings.unsupported(item.path, item.detail)
        markers.mark_onnx(model, findings, Kind.FIXED_STATISTICS)
        return model

    def _attempt(self, usual: dry_run.Observed, findings: Findings) -> ir.Model:
        seen = dry_run.observe(self._module, self.call, self._examples)
        if found := dry_run.obstacles(self._module, seen, usual):
            raise _Blocked(*found)
        if seen.forms.get("") != usual.forms.get(""):
            raise _Blocked(Obstacle(self._output_changer(seen, usual), _OTHER_OUTPUTS))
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
            raise _Blocked(dry_run.failure(self._module, error, what)) from None
        checker = self._checker(trace, findings)
        checker.check(guards)
        checker.refuse_if_needed()
        return model

    def _output_changer(self, seen: dry_run.Observed, usual: dry_run.Observed) -> str:
        """The innermost module that restores the inference outputs when it is put in eval mode."""
        for path, form in seen.forms.items():
            part = self._module.get_submodule(path)
            if path and part.training and usual.forms.get(path, form) != form:
                part.training = False
                forms = dry_run.observe(self._module, self.call, self._examples).forms
                part.training = True
                if forms.get("") == usual.forms.get(""):
                    return path
        return ""

    def _capture(self, at: Sizes, findings: Findings) -> ExportedProgram:
        examples, pinned = self.call.examples(at), self.constraints.pinned()
        with observers.tracing(self._module, findings):
            return capture.capture(self._module, self.call, examples, pinned)

    def _held_axis(self, program: ExportedProgram) -> str | None:
        shapes = zip(
            self.call.shapes.values(), input_sizes.own_shapes(program).values(), strict=True
        )
        pairs = (pair for wanted, own in shapes for pair in zip(wanted, own, strict=False))
        held = (word for word, size in pairs if isinstance(word, str) and isinstance(size, int))
        return next((word for word in held if word not in self.constraints.pinned()), None)

    def _check_writes(self, program: ExportedProgram) -> None:
        """Catch writes to weights that the dry run missed because they changed no value."""
        usual = self.inference.graph_signature.parameters_to_mutate.values()
        names = gradients.written_weights(graphs.editable(program))
        parts = (name.rpartition(".") for name in names if name not in usual)
        if found := [Obstacle(path, f"updates of {name}") for path, _, name in parts]:
            raise _Blocked(*found)

    def _merged(self, program: ExportedProgram, findings: Findings, called: set[str]) -> ir.Model:
        program = graphs.editable(squeezes.without_free_axes(program))
        observers.annotate_autograd_nodes(program.graph)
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
        with observers.Observer(self._module, self.findings.copy()):
            return self.call.apply(self._module, feed)

    def _checker(self, trace: Trace, findings: Findings) -> GuardChecker:
        """Its retraces also compare stopped gradients, which results alone cannot show."""

        def retrace(at: Sizes) -> Trace | None:
            try:
                other = self._capture(at, findings)
            except SourceError:
                return None
            for path in _stoppers(other) ^ _stoppers(trace.program):
                findings.unsupported(path, "a stopped gradient that depends on a size")
            for node in graphs.editable(other).graph.nodes:
                if (function := graphs.annotation(node, gradients.FUNCTION)) is not None:
                    findings.unsupported(*function)
            return Trace(other, self.call.shapes)

        comparison = Comparison.of(self._forward, trace, self.call, self.at)
        return GuardChecker(trace, comparison, self.constraints, retrace)


def _stoppers(program: ExportedProgram) -> set[str]:
    nodes = graphs.editable(program).graph.nodes
    return {graphs.module_path(x) for x in nodes if graphs.is_float(x) and gradients.stops(x)}
