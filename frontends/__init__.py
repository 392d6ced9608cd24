"""The source formats, one module or folder each, and which of them a source is."""

from __future__ import annotations

import os
from pathlib import Path

from onnx import ModelProto

from irconv.core.errors import UsageError
from irconv.core.source import Source
from irconv.frontends import signatures
from irconv.frontends.onnx import OnnxFile, OnnxObject


def identify(given: object) -> Source:
    """A file is told by its content, whatever its name."""
    if isinstance(given, ModelProto):
        return OnnxObject(given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"A source is a path or an onnx.ModelProto, not {type(given).__name__}.")
    path = Path(given)
    signatures.refuse_known_others(path, signatures.head(path))
    return OnnxFile(path)
