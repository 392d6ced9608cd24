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
from irconv.verification import pool, reference, workers
from irconv.verification.baseline import Baseline
from irconv.verification.reference import RUN_SECONDS, Program, Reference
from irconv.verification.result import Undecided


class RealTensors:
    def __init__(self, folder: Path, timeout: float | None) -> None:
        """`folder` holds the models' weights, and is for scratch."""
        self._path, self._seconds = folder / "reference.onnx", timeout or RUN_SECONDS

    def feeds(self, whole: onnx.ModelProto, given: Path | None) -> list[Feed]:
        """The inputs that verification tries."""
        with self._runtime() as runtime:
            baseline = Baseline(self._runnable(whole, ()), None, runtime, self._path, given)
            try:
                baseline.search()
            except Undecided:
                return []
        return [baseline.named(trial.feed) for trial in baseline.trials()]

    def of(self, model: onnx.ModelProto, feed: Feed, names: Sequence[str]) -> Feed | None:
        """None unless all of them are arrays of the main graph."""
        tensors, lacking = dict(feed), [name for name in names if name not in feed]
        if not set(lacking) <= {name for node in model.graph.node for name in node.output}:
            return None
        if lacking:
            part = self._runnable(model, lacking)
            given = {str(x.name): feed[str(x.name)] for x in part.graph.inputs}
            reference.save(part, self._path, lacking)
            try:
                with self._runtime() as runtime:
                    runtime.prepare(part)
                    tensors |= runtime.run(Program(self._path, lacking), given)
            except (Undecided, workers.ChildError):
                return None
        found = {name: tensors[name] for name in names}
        return found if all(isinstance(x, np.ndarray) for x in found.values()) else None

    def _runnable(self, model: onnx.ModelProto, outputs: Sequence[str]) -> ir.Model:
        path = self._path.with_name("probed.onnx")
        path.write_bytes(model.SerializeToString())
        return Definitions(Importer(path, SourceOptions(output_tensors=outputs)).enter()).reference

    @contextlib.contextmanager
    def _runtime(self) -> Iterator[Reference]:
        worker = pool.acquire(reference.PROFILE)
        try:
            yield Reference(worker, "cpu", self._seconds)
        finally:
            pool.release(worker)
