"""Runs onnxruntime without logs or telemetry. Some graphs abort it, so use a child process."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from irconv.core.onnx_io import unsigned_products

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """Runs a file with no graph optimisation, on `provider` or not at all."""

    def __init__(self, path: Path, extra_outputs: Sequence[str] = (), provider: str = CPU) -> None:
        if provider not in onnxruntime.get_available_providers():
            raise RuntimeError(f"the installed onnxruntime has no {provider}")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Idle threads that spin take the cores from the process that runs the other model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        providers: list[Any] = [CPU]
        if provider == CUDA:
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
            providers.insert(0, (CUDA, {"use_tf32": "0"}))  # TF32 alone errs by 1e-3
        self._session = onnxruntime.InferenceSession(
            _prepared(path, extra_outputs), options, providers, enable_fallback=0
        )
        self.provider: str = self._session.get_providers()[0]
        if self.provider != provider:  # onnxruntime only warns
            raise RuntimeError(f"onnxruntime could not start its {provider}")

    def run(self, names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Compute the named outputs."""
        return self._session.run(list(names), dict(feed))


def _prepared(path: Path, names: Sequence[str]) -> str | bytes:
    """The model with these outputs too, and with exact integer products."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    returned = {value.name for value in model.graph.output}
    added = [name for name in dict.fromkeys(names) if name not in returned]
    for name in added:
        model.graph.output.add(name=name)
    return model.SerializeToString() if unsigned_products.rewrite(model) or added else str(path)
