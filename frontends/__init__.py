"""The source formats, one module or folder each, and which of them a source is."""

from __future__ import annotations

import os
from pathlib import Path
from types import ModuleType

from onnx import ModelProto

from irconv.core.errors import InapplicableOption, SourceError, UsageError
from irconv.core.files import paths
from irconv.core.interfaces.source import Reading, Source
from irconv.frontends import keras, onnx, pytorch, signatures, tensorflow

# The options that only some front ends read: the flag, those front ends, and what it is for.
_OWN_OPTIONS = {
    "weights": ("--weights", [pytorch, keras], "a PyTorch class or a Keras architecture in JSON"),
    "arguments": ("--argument", [pytorch], "a PyTorch class, given as net.py:Net"),
    "custom_objects": ("--custom-objects", [keras], "a Keras file"),
    "signature": ("--signature", [tensorflow], "a SavedModel or a TFLite file"),
}


def identify(given: object, reading: Reading) -> Source:
    """Recognise a source by its content, whatever its name. No framework is imported."""
    front_end, source = _recognise(given, reading)
    for option, (flag, readers, purpose) in _OWN_OPTIONS.items():
        if getattr(reading, option) and front_end not in readers:
            raise InapplicableOption(
                f"{flag} is for {purpose}, which {source.title} is not.", option=option
            )
    if reading.kv_cache and not source.reads_kv_cache:
        raise InapplicableOption(
            "--kv-cache is for a Hugging Face decoder, as a folder or a live model, "
            f"which {source.title} is not.",
            option="kv_cache",
        )
    return source


def _recognise(given: object, reading: Reading) -> tuple[ModuleType, Source]:
    if isinstance(given, ModelProto):
        return onnx, onnx.OnnxObject(given)
    if isinstance(given, str | os.PathLike):
        given = paths.usable(given, SourceError)
        signatures.refuse_stream(given)
    for front_end in (keras, tensorflow, pytorch):  # a pickle has the least telling first bytes
        if (source := front_end.identify(given, reading)) is not None:
            return front_end, source
    if not isinstance(given, Path):
        raise UsageError(
            "A source is a path, an onnx.ModelProto, a keras.Model or a torch.nn.Module, "
            f"not {type(given).__name__}."
        )
    signatures.refuse_known_others(given, signatures.head(given))
    return onnx, onnx.OnnxFile(given)
