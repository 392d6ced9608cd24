"""Detects which TensorFlow format a path holds, from file names and first bytes."""

from __future__ import annotations

import enum
import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from irconv.core.errors import UsageError

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# A node, its name and its operator. In ONNX the first field is a number, so it never starts so.
_GRAPH = re.compile(rb"\n%b\n%b[\w./>-]+\x12[\x01-\x7f][A-Za-z_]" % (_LENGTH, _LENGTH))
# A meta graph and its header. In ONNX this field is the producer's name.
_SAVED_MODEL = re.compile(rb"(\x08\x01)?\x12%b\n%b[\n\x12\"]" % (_LENGTH, _LENGTH))
_TABLE_END = bytes.fromhex("57fb808b247547db")  # of a checkpoint's index, or an older checkpoint
_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")


class Format(enum.Enum):
    SAVED_MODEL = enum.auto()
    GRAPH = enum.auto()
    CHECKPOINT = enum.auto()
    TFLITE = enum.auto()


@dataclass(frozen=True)
class Location:
    """A detected format, and the files that belong to the model."""

    format: Format
    path: Path  # the file with the graph, or a checkpoint's prefix
    title: str
    files: list[Path]


def locate(path: Path) -> Location | None:
    """Detect the format of a file, folder or checkpoint prefix. None if it is not TensorFlow's."""
    try:
        if path.is_dir():
            return _in_folder(path)
        if path.is_file():
            return _by_content(path)
        return _checkpoint(path) if not path.exists() and _parts(path) else None
    except OSError:
        return None  # the ONNX reader will meet and report the same error


def _by_content(path: Path) -> Location | None:
    with path.open("rb") as file:
        start = file.read(4096)
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(_TABLE_END)))
        is_table = file.read() == _TABLE_END
    prefix = path.parent / _PART.sub("", path.name)
    if start[4:8] == b"TFL3":
        return Location(Format.TFLITE, path, path.name, [path])
    if is_table or (prefix != path and _is_part(path, prefix, start)):
        return _checkpoint(prefix)
    if _SAVED_MODEL.match(start) or path.name == "saved_model.pbtxt":
        return _saved_model(path)
    if _GRAPH.match(start) or path.suffix.lower() == ".pbtxt":
        return Location(Format.GRAPH, path, path.name, [path])
    return _in_folder(path.parent) if start.startswith(b"model_checkpoint_path") else None


def _is_part(path: Path, prefix: Path, start: bytes) -> bool:
    if path.suffix.startswith(".data") or start.startswith(b"\n"):
        return True
    return len(_parts(prefix)) > 1 and not start.startswith(b"\x08")


def _saved_model(path: Path) -> Location:
    others = [item for name in ("variables", "assets") for item in (path.parent / name).glob("*")]
    title = path.resolve().parent.name if path.stem == "saved_model" else path.name
    return Location(Format.SAVED_MODEL, path, title or "saved_model", [path, *others])


def _in_folder(folder: Path) -> Location | None:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (folder / name).is_file():
            return _by_content(folder / name) or _saved_model(folder / name)
    names = sorted({_PART.sub("", p.name) for p in folder.iterdir() if _PART.search(p.name)})
    if (folder / "checkpoint").is_file():
        state = (folder / "checkpoint").read_text(errors="replace")
        # Only the name: the folder in it is that of the machine that trained.
        latest = re.match(r'model_checkpoint_path: "(?:.*[/\\])?(.+)"', state)
        names = [latest[1]] if latest and latest[1] in names else names
    if len(names) > 1:
        raise UsageError(
            f"{folder} holds {len(names)} checkpoints. Name one, such as {folder / names[-1]}."
        )
    return _checkpoint(folder / names[0]) if names else None


def _parts(prefix: Path) -> list[Path]:
    found = prefix.parent.glob(f"{glob.escape(prefix.name)}.*")
    return sorted(path for path in found if _PART.fullmatch(path.name.removeprefix(prefix.name)))


def _checkpoint(prefix: Path) -> Location:
    others = [path for path in (prefix, prefix.parent / "checkpoint") if path.is_file()]
    return Location(Format.CHECKPOINT, prefix, prefix.name, [*_parts(prefix), *others])
