"""Keras as a source: a `.keras`, HDF5 or JSON file, or a live model, of Keras 2 or 3."""

from __future__ import annotations

import os
from pathlib import Path

from irconv.core.interfaces.source import Reading, Source
from irconv.frontends.keras import versions
from irconv.frontends.keras.files import loading


def identify(given: object, reading: Reading) -> Source | None:
    """A source for a Keras file or model, or None for anything else. It imports no framework."""
    if isinstance(given, str | os.PathLike):
        if (suffix := loading.detect_suffix(Path(given))) is None:
            return None
        from irconv.frontends.keras.source import KerasFile

        return KerasFile(Path(given), suffix, reading)
    if not versions.derives_from(given, "Model"):
        return None
    from irconv.frontends.keras.source import KerasObject

    return KerasObject(given, reading)
