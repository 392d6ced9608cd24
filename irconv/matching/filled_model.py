"""The user's model with the written weights, as a runner for the checks of verification."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from irconv.core import dtypes
from irconv.core.interfaces.receiver import DoesNotRun
from irconv.matching.lowering import Lowered
from irconv.matching.port_adapter import PortAdapter
from irconv.verification.graph_runtime import GraphRuntime, Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.inputs.values import Feed
from irconv.verification.runner import OwnGraph, Results, Runner
from irconv.verification.workers import ChildError


class FilledModel(Runner):
    """Runs in the user's framework, and returns no inner tensors."""

    noun = label = "model"
    takes_fewer_sizes = True

    def __init__(self, adapter: PortAdapter, lowered: Lowered, runtime: GraphRuntime) -> None:
        self._adapter, self._lowered, self._runtime = adapter, lowered, runtime
        self._results: dict[int, tuple[list[np.ndarray] | DoesNotRun, list[np.ndarray]]] = {}
        self.computes_in_half = False

    def run_all(self, weights: Path, trials: Sequence[Trial], outputs: Sequence[str]) -> None:
        """Run every trial now, so that the file is loaded once. `run` looks the results up."""
        feeds = [self._adapter.feed(trial.feed) for trial in trials]
        results = self._adapter.receiver.run_saved(weights, feeds)
        for trial, got in zip(trials, results, strict=True):
            self._results[id(trial.feed)] = got, [trial.expected[name] for name in outputs]
            if not isinstance(got, DoesNotRun):
                self.computes_in_half |= any(dtypes.is_half(item.dtype) for item in got)

    def run(self, feed: Feed) -> Results:
        got, wanted = self._results[id(feed)]
        if isinstance(got, DoesNotRun):
            raise ChildError(str(got))
        if len(got) == len(wanted):
            got = [self._adapter.restored(i, y, wanted[i]) for i, y in enumerate(got)]
        return Results(got, {})

    def graph(self) -> OwnGraph:
        graph = self._lowered.model.graph

        def tensors(feed: Feed, names: Sequence[str]) -> Tensors:
            values = {y.name: y for node in graph for y in node.outputs}
            given = self._adapter.feed(feed)
            found = self._lowered.run(self._runtime, given, [values[name] for name in names])
            return {str(value.name): array for value, array in found.items()}

        inputs = [self._lowered.inputs[port.name][1] for port in self._adapter.ports]
        return OwnGraph(self._lowered.model, inputs, tensors)
