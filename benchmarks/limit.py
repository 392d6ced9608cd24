"""onnxruntime with all its optimisations. Source in a framework can hardly be faster."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np


def runner(path: Path) -> Callable[..., list[np.ndarray]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Threads that spin would take the cores from the model that runs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
