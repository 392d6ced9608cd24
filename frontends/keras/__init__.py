"""Keras as a source: a `.keras` or HDF5 file, or a live model, of Keras 2 or 3."""

from __future__ import annotations

import os
from pathlib import Path

from irconv.core.source import Reading, Source
from irconv.frontends.keras import files, versions
from irconv.frontends.keras.source import KerasFile, KerasObject


def identify(given: object, reading: Reading) -> Source | None:
    """None for what is not Keras's. No framework is imported."""
    if isinstance(given, str | os.PathLike):
        suffix = files.proper_suffix(Path(given))
        return None if suffix is None else KerasFile(Path(given), suffix, reading)
    return KerasObject(given, reading) if versions.derives_from(given, "Model") else None
