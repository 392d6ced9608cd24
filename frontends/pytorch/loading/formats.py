"""Tells PyTorch's files apart by their content, without loading them."""

from __future__ import annotations

import enum
import io
import os
import re
import zipfile
from pathlib import Path
from typing import IO

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_BRACKETED = re.compile(rb"(__torch__[./])<(\w+)>")


class Format(enum.Enum):
    """A kind of file that PyTorch writes. The value describes it in messages."""

    SCRIPT = "a TorchScript file"
    PROGRAM = "a torch.export archive"
    PICKLE = "a pickle"
    SAFETENSORS = "a safetensors file"


def class_spec(path: Path) -> tuple[Path | str, str] | None:
    """Split `net.py:Net` or `package.module:factory` at the colon. Anything else gives None."""
    place, _, name = str(path).rpartition(":")
    if os.path.lexists(path) or not re.fullmatch(_DOTTED, name):
        return None
    if place.endswith(".py"):
        return Path(place), name
    return (place, name) if re.fullmatch(_DOTTED, place) else None


def format_of(path: Path) -> Format | None:
    """Detect the file's format from its content. Returns None if it is not PyTorch's."""
    try:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                return _format_of_archive(archive.namelist())
        header_bytes = int.from_bytes(start[:8], "little")
        if start[8:10] == b'{"' and header_bytes < path.stat().st_size:
            return Format.SAFETENSORS
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    return Format.PICKLE if re.match(rb"\x80[\x02-\x05]", start) else None


def _format_of_archive(names: list[str]) -> Format | None:
    inside = {name.split("/", 1)[-1] for name in names}  # all lie in one folder, of any name
    if inside & {"archive_format", "serialized_exported_program.json"}:
        return Format.PROGRAM
    if "constants.pkl" in inside:
        return Format.SCRIPT
    return Format.PICKLE if "data.pkl" in inside else None


def with_legal_names(script: IO[bytes]) -> IO[bytes]:
    """Return the TorchScript archive, or a copy in memory whose class names can be loaded.

    A class from a nameless module, such as `runpy` makes, is saved under a name in angle brackets
    that PyTorch cannot read back. The new name has the same length, so the pickles stay valid.
    """

    def mended(text: bytes) -> bytes:
        return _BRACKETED.sub(rb"\1_\2_", text)

    with zipfile.ZipFile(script) as archive:
        names = archive.namelist()
        if _BRACKETED.search("\n".join(names).encode()):
            with zipfile.ZipFile(script := io.BytesIO(), "w") as copy:
                for name in names:
                    contents, is_code = archive.read(name), name.endswith((".py", ".pkl"))
                    legal = mended(name.encode()).decode()
                    copy.writestr(legal, mended(contents) if is_code else contents)
    script.seek(0)
    return script
