"""The `savedmodel` target: the `tf` target's graph, with a signature keyed by the ports' names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.backends.tf.graph import tf
from irconv.backends.tf.target import TensorFlowTarget, frozen_graph
from irconv.core.host import silence
from irconv.core.interfaces.target import Emitted, Place, Runner
from irconv.core.names import identifier

FOLDER, SIGNATURE = "saved_model", "serving_default"


class SavedModelTarget(TensorFlowTarget):
    """Writes the frozen graph as a SavedModel with one signature."""

    name = "savedmodel"

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        # The signature's keys are keyword arguments, so they must be identifiers.
        graph, emitted = frozen_graph(model, identifier)
        inputs, outputs = (
            {port.name.removesuffix(":0"): graph.get_tensor_by_name(port.name) for port in side}
            for side in (emitted.inputs, emitted.outputs)
        )
        with silence.this_thread(), tf.compat.v1.Session(graph=graph) as session:
            tf.compat.v1.saved_model.simple_save(session, str(folder / FOLDER), inputs, outputs)
        for side, keys in ((emitted.inputs, inputs), (emitted.outputs, outputs)):
            side[:] = [
                dataclasses.replace(port, name=key) for port, key in zip(side, keys, strict=True)
            ]
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        loaded = tf.saved_model.load(str(folder / FOLDER))
        watched = loaded.prune([f"{name}:0" for name in inputs], dict(inner)) if inner else None

        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            tensors = [tf.constant(x) for x in arrays]
            results = loaded.signatures[SIGNATURE](**dict(zip(inputs, tensors, strict=True)))
            seen = watched(*tensors) if watched else {}
            return [np.asarray(results[name]) for name in outputs], {
                key: np.asarray(x) for key, x in seen.items()
            }

        return run

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"net = tf.saved_model.load({str(folder / FOLDER)!r}).signatures[{SIGNATURE!r}]"


TARGET = SavedModelTarget()
