"""onnxruntime, quiet and without telemetry. Some graphs abort it, so it belongs in a child."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


class Session:
    """Runs a file as it stands, with no graph optimisation."""

    def __init__(self, path: Path, extra_outputs: Sequence[str] = ()) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        model = onnx.load(path, format="protobuf", load_external_data=False)
        returned = {value.name for value in model.graph.output}
        for name in dict.fromkeys(extra_outputs):
            if name not in returned:
                model.graph.output.add(name=name)
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def run(self, names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(list(names), dict(feed))
