"""A single file that a command writes: whole or not at all, and never over one of its inputs."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from irconv.core.errors import UsageError


def check(path: Path, spared: Mapping[Path, str]) -> None:
    """`spared` has the files and folders that the transfer reads, each with its role."""
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} is no plain file. --output names the file for the weights.")
    for other, role in spared.items():
        is_same = path.exists() and other.exists() and path.samefile(other)
        if is_same or (path.exists() and path.resolve().is_relative_to(other.resolve())):
            raise UsageError(
                f"{path} is {role}, which is never written to.\nChoose another --output."
            )
    if not path.resolve().parent.is_dir():
        raise UsageError(f"--output {path}: there is no folder {path.resolve().parent}.")


@contextlib.contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A place for a file of the same name, on the same file system."""
    with tempfile.TemporaryDirectory(".irconv-scratch", ".", path.resolve().parent) as folder:
        yield Path(folder, path.name)


def publish(written: Path, path: Path) -> None:
    with written.open("rb") as file:
        os.fsync(file.fileno())
    written.replace(path.resolve())
