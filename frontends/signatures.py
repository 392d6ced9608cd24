"""Recognises files that people get by mistake in place of a model, by their first bytes."""

from __future__ import annotations

import re
from pathlib import Path

from irconv.core.errors import SourceError

_SUFFIXES = {".onnx", ".keras", ".h5", ".hdf5", ".pb", ".tflite", ".pt", ".pt2"}
_OTHERS = {
    rb"\Z": "is empty (0 bytes). Export or download it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not a model. Fetch it with `git lfs pull`.",
    rb"/annex/objects/": "is a git-annex pointer, not a model. Fetch it with `git annex get`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "is a web page (HTML or XML), not a model. Download the raw file."
    ),
    rb"\s*\{\s*\"": "is JSON, not a model. If it was downloaded, it may be the server's error.",
    rb"PK\x03\x04": (
        "is a zip archive, but not a complete Keras or PyTorch file. If it holds a model, unpack "
        "it. If it is one, it is truncated: fetch it again."
    ),
    rb"\x89HDF": "is an HDF5 file, but holds no Keras model, or is truncated.",
    rb"\x93NUMPY": "is a NumPy array, not a model.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"BZh[1-9]": "is compressed with bzip2. Unpack it first.",
    rb"\xfd7zXZ": "is compressed with xz. Unpack it first.",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first.",
    rb"7z\xbc\xaf|Rar!": "is a 7z or RAR archive. Unpack it first.",
    rb"(?s).{257}ustar(\x0000|  \x00)": "is a tar archive. Unpack it first.",
    rb"GGUF": "is a GGUF file, which irconv does not read. Give the model that it was made from.",
    rb"\x00{64}": "starts with zeros, like an unfinished download. Fetch it again.",
}


def refuse_stream(path: Path) -> None:
    """Refuse a pipe or a device, since reading its first bytes would consume them."""
    try:
        is_stream = path.exists() and not (path.is_file() or path.is_dir())
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    if is_stream:
        raise SourceError(f"{path} is a pipe or a device. Save the model to a file first.")


def head(path: Path) -> bytes:
    """The first bytes of a file. A folder is refused."""
    if path.is_dir():
        inside = sorted(item for item in path.glob("*") if item.suffix.lower() in _SUFFIXES)
        hint = f" Did you mean {inside[0]}?" if inside else ""
        raise SourceError(
            f"{path} is a folder, but not a SavedModel, a checkpoint or a Hugging Face model.{hint}"
        )
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def refuse_known_others(path: Path, start: bytes) -> None:
    """Raise a `SourceError` that says what the file is, if it is a known non-model."""
    for pattern, verdict in _OTHERS.items():
        if re.match(pattern, start):
            raise SourceError(f"{path} {verdict}")
