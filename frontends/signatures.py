"""What a file's first bytes tell: above all, the things that people get in place of a model."""

from __future__ import annotations

import re
from pathlib import Path

from irconv.core.errors import SourceError

_EXPORT = "irconv reads ONNX: export the model to that first."
_OTHERS = {
    rb"\Z": "is empty (0 bytes). Export or download it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not a model. Fetch it with `git lfs pull`.",
    rb"/annex/objects/": "is a git-annex pointer, not a model. Fetch it with `git annex get`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "is a web page (HTML or XML), not a model. Download the raw file."
    ),
    rb"\s*\{\s*\"": "is JSON, not a model. If it was downloaded, it may be the server's error.",
    rb"PK\x03\x04": f"is a zip archive, as Keras and PyTorch files are. {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 file, as Keras 2 files are. {_EXPORT}",
    rb"(?s).{4}TFL3": f"is a TFLite model. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle, as older PyTorch files are. {_EXPORT}",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
}


def head(path: Path) -> bytes:
    if path.is_dir():
        inside = sorted(path.glob("*.onnx"))
        hint = f" Did you mean {inside[0]}?" if inside else f" {_EXPORT}"
        raise SourceError(f"{path} is a folder.{hint}")
    try:
        if path.exists() and not path.is_file():
            raise SourceError(f"{path} is a pipe or a device. Save the model to a file first.")
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def refuse_known_others(path: Path, start: bytes) -> None:
    for pattern, verdict in _OTHERS.items():
        if re.match(pattern, start):
            raise SourceError(f"{path} {verdict}")
