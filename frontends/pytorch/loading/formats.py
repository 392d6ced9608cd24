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


class Form(enum.Enum):
    SCRIPT = "a TorchScript file"
    PROGRAM = "a torch.export archive"
    PICKLE = "a pickle"
    SAFETENSORS = "a safetensors file"


def class_spec(path: Path) -> tuple[Path | str, str] | None:
    """The file or module, and the name in it, of `net.py:Net` or `package.module:factory`."""
    place, _, name = str(path).rpartition(":")
    if os.path.lexists(path) or not re.fullmatch(_DOTTED, name):
        return None
    if place.endswith(".py"):
        return Path(place), name
    return (place, name) if re.fullmatch(_DOTTED, place) else None


def form_of(path: Path) -> Form | None:
    try:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                return _form_of_archive(archive.namelist())
        header_bytes = int.from_bytes(start[:8], "little")
        if start[8:10] == b'{"' and header_bytes < path.stat().st_size:
            return Form.SAFETENSORS
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    return Form.PICKLE if re.match(rb"\x80[\x02-\x05]", start) else None


def _form_of_archive(names: list[str]) -> Form | None:
    inside = {name.split("/", 1)[-1] for name in names}  # all lie in one folder, of any name
    if inside & {"archive_format", "serialized_exported_program.json"}:
        return Form.PROGRAM
    if "constants.pkl" in inside:
        return Form.SCRIPT
    return Form.PICKLE if "data.pkl" in inside else None


def with_legal_names(script: IO[bytes]) -> IO[bytes]:
    """The TorchScript archive, or a mended copy in memory.

    A class from a module without a name, as `runpy` makes, is saved under one in angle brackets,
    which PyTorch cannot read back. The new name is as long, so the pickles stay valid.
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
