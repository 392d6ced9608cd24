"""Lets the inference trace serve for training too, if only stock layers read `self.training`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.modules.batchnorm import _BatchNorm

from irconv.core.host.patching import replaced
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.sizes.guards import Guard
from irconv.frontends.pytorch.tracing import capture, convert
from irconv.frontends.pytorch.training import layers, observers
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Modes, overrides_train

_EXPORTER = "torch._export.", "torch.export.", "torch.fx."


class InferenceTracer(convert.Tracer):
    """Traces inference. If that is enough for both modes, it adds the markers of training."""

    may_rewrite = False

    def __init__(self, modes: Modes, findings: Findings) -> None:
        self._modes, self.findings = modes, findings
        self._held = {id(part._parameters) for part in modes.root.modules()}
        self._is_mode_read = any(  # a script's reads cannot be observed
            overrides_train(x) or isinstance(x, torch.jit.ScriptModule)
            for x in modes.root.modules()
        )
        self.is_enough = False

    def capture(
        self, module: nn.Module, call: Call, examples: Tensors, pinned: Sizes
    ) -> ExportedProgram:
        if self._is_mode_read:
            return capture.capture(module, call, examples, pinned)
        with self._noting_reads(), observers.tracing(module, self.findings):
            return capture.capture(module, call, examples, pinned)

    def decompose(self, program: ExportedProgram, guards: Sequence[Guard]) -> ExportedProgram:
        """One trace is not enough if a guard or a branch may hide code that was not observed."""
        has_unseen_code = any(guard.place for guard in guards) or graphs.has_control_flow(program)
        self.is_enough = not (self._is_mode_read or has_unseen_code)
        if not self.is_enough:
            return super().decompose(program, guards)
        program = graphs.editable(program)
        observers.annotate_autograd_nodes(program.graph)
        rewriter = layers.Rewriter(
            self.findings,
            layers.dropping_sites(program.graph),
            self._modes.cumulative,
            is_mode_lost=lambda node: bool(graphs.annotation(node, observers.IN_STOCK_LAYER)),
        )
        return layers.with_markers(program, rewriter)

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        def read(part: nn.Module) -> bool:
            if "training" not in vars(part):
                raise AttributeError("training")  # a script keeps it elsewhere
            reader: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            is_known = reader.f_code in observers.STOCK_LAYERS and self._only_switches(part)
            if not is_known and not reader.f_globals.get("__name__", "").startswith(_EXPORTER):
                self._is_mode_read = True
            return vars(part)["training"]

        def write(part: nn.Module, mode: bool) -> None:
            # As in `self.backbone.eval()` within forward, which holds in training too.
            self._is_mode_read |= id(vars(part).get("_parameters")) in self._held
            vars(part)["training"] = mode

        with replaced(nn.Module, "training", property(read, write)):
            yield

    def _only_switches(self, layer: Any) -> bool:
        """Whether training makes the same calls as inference, with another flag."""
        if id(layer._parameters) not in self._held:
            return False
        if isinstance(layer, _BatchNorm):
            return layer.track_running_stats or layer.running_mean is None
        return isinstance(layer, nn.RNNBase) or layer.p < 1
