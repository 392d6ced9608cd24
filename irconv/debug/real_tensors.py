"""The values that a model really computes, from onnxruntime in a child."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from irconv.debug.excerpts import Feed
from irconv.definitions import Definitions
from irconv.importing import Importer
from irconv.options import SourceOptions
from irconv.verification import data, pool, reference, roles, workers
from irconv.verification.reference import Reference
from irconv.verification.result import Undecided
from irconv.verification.survey import survey
from irconv.verification.trials import Search
from irconv.verification.verifier import RUN_SECONDS


class RealTensors:
    def __init__(self, folder: Path, timeout: float | None) -> None:
        """`folder` holds the models' weights, and is for scratch."""
        self._path, self._seconds = folder / "reference.onnx", timeout or RUN_SECONDS

    def feeds(self, whole: onnx.ModelProto, given: Path | None) -> list[Feed]:
        """The inputs that verification tries."""
        model = self._runnable(whole, ())
        inputs, surveyed = roles.describe(model), survey(model.graph)
        own = None if given is None else data.read(given, inputs)
        try:
            with self._loaded(model, surveyed.names) as runner:
                search = Search(runner, inputs, surveyed)
                trials = search.with_data(*own) if own else search.without_data()
        except Undecided:
            return []
        names = [item.name for item in inputs]
        return [dict(zip(names, trial.feed, strict=True)) for trial in trials.runs]

    def of(self, model: onnx.ModelProto, feed: Feed, names: Sequence[str]) -> Feed | None:
        """None unless all of them are arrays of the main graph."""
        tensors, lacking = dict(feed), [name for name in names if name not in feed]
        if not set(lacking) <= {name for node in model.graph.node for name in node.output}:
            return None
        if lacking:
            part = self._runnable(model, lacking)
            try:
                with self._loaded(part, lacking) as runner:
                    tensors |= runner.run(
                        {str(x.name): feed[str(x.name)] for x in part.graph.inputs}
                    )
            except (Undecided, workers.ChildError):
                return None
        found = {name: tensors[name] for name in names}
        return found if all(isinstance(x, np.ndarray) for x in found.values()) else None

    def _runnable(self, model: onnx.ModelProto, outputs: Sequence[str]) -> ir.Model:
        path = self._path.with_name("probed.onnx")
        path.write_bytes(model.SerializeToString())
        return Definitions(Importer(path, SourceOptions(output_tensors=outputs)).enter()).reference

    @contextlib.contextmanager
    def _loaded(self, model: ir.Model, names: Sequence[str]) -> Iterator[Reference]:
        reference.save(model, self._path, names)
        worker = pool.acquire(reference.PROFILE)
        try:
            runner = Reference(worker, "cpu", self._seconds)
            runner.prepare(model)
            runner.load(self._path, names)
            yield runner
        finally:
            pool.release(worker)
