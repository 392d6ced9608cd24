"""PyTorch as a source: a class with its weights, a live module, a saved model or a hub folder."""

from __future__ import annotations

import sys
from pathlib import Path

from irconv.core.interfaces.source import Reading, Source
from irconv.frontends.pytorch.huggingface import source as huggingface
from irconv.frontends.pytorch.loading import formats
from irconv.frontends.pytorch.source import TorchClass, TorchFile, TorchObject


def identify(given: object, reading: Reading) -> Source | None:
    """Recognise a PyTorch source, or return None. This does not import PyTorch."""
    if (source := huggingface.identify(given, reading)) is not None:
        return source
    if isinstance(given, Path):
        if spec := formats.class_spec(given):
            return TorchClass(*spec, reading)
        return TorchFile(given, form, reading) if (form := formats.format_of(given)) else None
    torch = sys.modules.get("torch")  # a caller with a live module has imported it
    if torch and isinstance(given, torch.nn.Module | torch.export.ExportedProgram):
        return TorchObject(given, reading)
    return None
