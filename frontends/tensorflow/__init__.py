"""TensorFlow as a source: a SavedModel, a frozen graph, a checkpoint or a TFLite file."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core.errors import InapplicableOption, SetupError
from irconv.core.interfaces.source import Reading, Source
from irconv.frontends.tensorflow.formats.detection import Format, Location, locate


def identify(given: object, reading: Reading) -> Source | None:
    """A source for a TensorFlow or TFLite path, or None. It imports no framework."""
    location = locate(Path(given)) if isinstance(given, str | os.PathLike) else None
    return None if location is None else TensorFlowSource(location, reading)


class TensorFlowSource(Source):
    """A lazy proxy for the format's reader, which takes seconds to import."""

    def __init__(self, location: Location, reading: Reading) -> None:
        if reading.signature is not None and location.format in (Format.GRAPH, Format.CHECKPOINT):
            raise InapplicableOption(
                f"--signature is for a SavedModel or a TFLite file, which {location.title} is not.",
                option="signature",
            )
        self.title, self.files = location.title, location.files
        self.selects_ports = location.format is not Format.TFLITE
        self.framework = "tensorflow" if self.selects_ports else "tflite"
        self._location, self._reading = location, reading

    def lower(self) -> ir.Model:
        model = self._reader.lower()
        self.notes = self._reader.notes
        return model

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        return self._reader.run(feed, outputs)

    def weights(self) -> dict[str, np.ndarray]:
        found = self._reader.weights()
        self.notes = self._reader.notes
        return found

    @functools.cached_property
    def _reader(self) -> Source:
        _require("tensorflow", "tf2onnx")
        if self._location.format is Format.TFLITE:
            from irconv.frontends.tensorflow.tflite.source import TfLiteFile

            return TfLiteFile(self._location.path, self._reading)
        from irconv.frontends.tensorflow.formats.source import StoredGraph

        return StoredGraph(self._location, self._reading)


def _require(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SetupError(
            f"A TensorFlow source needs {' and '.join(missing)}, which this Python lacks.\n"
            'In a clone of irconv, run: pip install -e ".[tensorflow]"'
        )
