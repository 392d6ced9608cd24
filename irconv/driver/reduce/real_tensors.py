"""The values that a model really computes, from onnxruntime in a child."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from irconv.driver.load import Importer
from irconv.driver.plugin_operators import Definitions
from irconv.driver.reduce.excerpts import Feed
from irconv.options import SourceOptions
from irconv.verification import graph_runtime, pool, workers
from irconv.verification.graph_runtime import RUN_SECONDS, GraphRuntime, Program
from irconv.verification.reference import Reference
from irconv.verification.result import Inconclusive


class RealTensors:
    def __init__(self, folder: Path, timeout: float | None) -> None:
        """`folder` holds the models' weights, and is for scratch."""
        self._path, self._seconds = folder / "reference.onnx", timeout or RUN_SECONDS

    def feeds(self, whole: onnx.ModelProto, given: Path | None) -> list[Feed]:
        """The inputs that verification tries."""
        with self._runtime() as runtime:
            reference = Reference(self._runnable(whole, ()), None, runtime, self._path, given)
            try:
                reference.search()
            except Inconclusive:
                return []
        return [reference.named(trial.feed) for trial in reference.trials()]

    def of(self, model: onnx.ModelProto, feed: Feed, names: Sequence[str]) -> Feed | None:
        """None unless all of them are arrays of the main graph."""
        tensors, lacking = dict(feed), [name for name in names if name not in feed]
        if not set(lacking) <= {name for node in model.graph.node for name in node.output}:
            return None
        if lacking:
            part = self._runnable(model, lacking)
            given = {str(x.name): feed[str(x.name)] for x in part.graph.inputs}
            graph_runtime.save(part, self._path, lacking)
            try:
                with self._runtime() as runtime:
                    runtime.prepare(part)
                    tensors |= runtime.run(Program(self._path, lacking), given)
            except (Inconclusive, workers.ChildError):
                return None
        found = {name: tensors[name] for name in names}
        return found if all(isinstance(x, np.ndarray) for x in found.values()) else None

    def _runnable(self, model: onnx.ModelProto, outputs: Sequence[str]) -> ir.Model:
        path = self._path.with_name("probed.onnx")
        path.write_bytes(model.SerializeToString())
        return Definitions(Importer(path, SourceOptions(output_tensors=outputs)).enter()).reference

    @contextlib.contextmanager
    def _runtime(self) -> Iterator[GraphRuntime]:
        worker = pool.acquire(graph_runtime.PROFILE)
        try:
            yield GraphRuntime(worker, "cpu", self._seconds)
        finally:
            pool.release(worker)
