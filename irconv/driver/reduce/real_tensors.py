"""The values that a model really computes, from onnxruntime in a child."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core.files.user_data import Data
from irconv.driver.load import Importer
from irconv.driver.plugin_operators import Definitions
from irconv.driver.reduce.excerpts import Feed
from irconv.options import SourceOptions
from irconv.verification import Settings, Verifier
from irconv.verification.graph_runtime import Program
from irconv.verification.result import Inconclusive
from irconv.verification.workers import ChildError


class RealTensors:
    """Runs a model or a part of it. `folder` is where the model's external weights are."""

    def __init__(self, folder: Path, timeout: float | None) -> None:
        self._path, self._timeout = folder / "probed.onnx", timeout

    def feeds(self, whole: onnx.ModelProto, data: Data | None) -> list[Feed]:
        """The inputs that verification tries."""
        with self._verifier(data) as verifier:
            verifier.set_reference(self._runnable(whole, ()))
            try:
                return [verifier.reference.named(trial.feed) for trial in verifier.trials()]
            except Inconclusive:
                return []

    def of(self, model: onnx.ModelProto, feed: Feed, names: Sequence[str]) -> Feed | None:
        """The named tensors, or None unless all of them are arrays of the main graph."""
        tensors, lacking = dict(feed), [name for name in names if name not in feed]
        if not set(lacking) <= {name for node in model.graph.node for name in node.output}:
            return None
        if lacking:
            part = self._runnable(model, lacking)
            given = {str(x.name): feed[str(x.name)] for x in part.graph.inputs}
            try:
                with self._verifier() as verifier:
                    path = verifier.runtime.save(part, "part.onnx", lacking)
                    tensors |= verifier.runtime.run(Program(path, lacking), given)
            except (Inconclusive, ChildError):
                return None
        found = {name: tensors[name] for name in names}
        return found if all(isinstance(x, np.ndarray) for x in found.values()) else None

    def _runnable(self, model: onnx.ModelProto, outputs: Sequence[str]) -> ir.Model:
        self._path.write_bytes(model.SerializeToString())
        importer = Importer(self._path, SourceOptions(output_tensors=outputs))
        return Definitions(importer.enter()).reference

    def _verifier(self, data: Data | None = None) -> Verifier:
        return Verifier(None, Settings(data, device="cpu", timeout=self._timeout))
