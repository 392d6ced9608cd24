"""Runs onnxruntime without logs or telemetry. Some graphs abort it, so use a child process."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from irconv.core.onnx_io import emulation, unsigned_products
from irconv.core.onnx_io.providers import CPU, CUDA

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


class Session:
    """Runs a file with no graph optimisation, on `provider` or not at all."""

    def __init__(
        self,
        path: Path,
        extra_outputs: Sequence[str] = (),
        provider: str = CPU,
        data_folder: Path | None = None,
    ) -> None:
        """The file names its external data from `data_folder`, or else from its own folder."""
        if provider not in onnxruntime.get_available_providers():
            raise RuntimeError(f"the installed onnxruntime has no {provider}")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Idle threads that spin take the cores from the process that runs the other model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A packed copy of each weight doubles the memory, and a dozen runs do not repay its time.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(data_folder or path.parent)
        )
        providers: list[Any] = [CPU]
        if provider == CUDA:
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
            providers.insert(0, (CUDA, {"use_tf32": "0"}))  # TF32 alone errs by 1e-3
        model, self._stand_ins = _prepared(path, extra_outputs, data_folder is not None)
        self._session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        self.provider: str = self._session.get_providers()[0]
        if self.provider != provider:  # onnxruntime only warns
            raise RuntimeError(f"onnxruntime could not start its {provider}")

    def run(self, names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Compute the named outputs."""
        ports, given = self._stand_ins, dict(feed)
        for name in ports.keys() & given.keys():
            given[ports[name].name] = emulation.converted(given.pop(name), np.float32)
        results = self._session.run([ports[x].name if x in ports else x for x in names], given)
        return [
            emulation.converted(y, ports[name].dtype) if name in ports else y
            for name, y in zip(names, results, strict=True)
        ]


def _prepared(
    path: Path, names: Sequence[str], as_bytes: bool
) -> tuple[str | bytes, dict[str, emulation.StandIn]]:
    """The model with these outputs too, with exact integer products and with emulated dtypes."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    returned = {value.name for value in model.graph.output}
    added = [name for name in dict.fromkeys(names) if name not in returned]
    for name in added:
        model.graph.output.add(name=name)
    stand_ins = emulation.rewrite(model)
    is_changed = unsigned_products.rewrite(model) or added or stand_ins is not None
    return model.SerializeToString() if is_changed or as_bytes else str(path), stand_ins or {}
