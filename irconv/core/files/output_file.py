"""Writes a command's output file atomically, and never over one of the command's inputs."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from irconv.core.errors import UsageError
from irconv.core.files import permissions

_HEAD_BYTES = 2**16


def check(path: Path, spared: Mapping[Path, str]) -> None:
    """Refuse a bad `--output` path. `spared` maps each input file or folder to its role."""
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} is not a regular file. --output names the file for the weights.")
    for other, role in spared.items():
        is_same = path.exists() and other.exists() and path.samefile(other)
        if is_same or (path.exists() and path.resolve().is_relative_to(other.resolve())):
            raise UsageError(
                f"{path} is {role}, which is never written to.\nChoose another --output."
            )
    if not path.resolve().parent.is_dir():
        raise UsageError(f"--output {path}: there is no folder {path.resolve().parent}.")


def check_new_folder(path: Path) -> None:
    """Refuse an `--output` that a folder cannot take without something being lost."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists, and is not an empty folder.\nChoose another --output.")
    if path.resolve() == Path.cwd():
        raise UsageError(f"{path} is the working directory.\nChoose another --output.")
    if not path.resolve().parent.is_dir():
        raise UsageError(f"--output {path}: there is no folder {path.resolve().parent}.")


def check_kind(path: Path, kind: str, is_of_kind: Callable[[Path], bool], force: bool) -> None:
    """Refuse to replace a file of another kind without `force`. An empty file may go."""
    if not path.exists():
        return
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file, so it cannot be replaced.")
    if not force and path.stat().st_size and not is_of_kind(path):
        raise UsageError(
            f"{path} would be replaced, and it is no {kind}.\n"
            "Move it, choose another name, or overwrite it with --force."
        )


def head(path: Path) -> bytes:
    """The start of a file, by which to tell its kind. It is empty if the file cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


@contextlib.contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A private temporary path with the same file name, on the same file system."""
    with tempfile.TemporaryDirectory(".irconv-scratch", ".", path.resolve().parent) as folder:
        yield Path(folder, path.name)


def publish(written: Path, path: Path) -> None:
    """Move a draft, a file or a folder, into place. It takes the permissions of what was there."""
    for part in filter(Path.is_file, (written, *written.rglob("*"))):
        with part.open("rb") as file:
            os.fsync(file.fileno())
    permissions.carry_over(path, written)
    written.replace(path.resolve())
