"""The folder that a build replaces: whole or not at all, and never over a user's files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from irconv import plugins
from irconv.core.errors import UsageError
from irconv.core.files import permissions
from irconv.core.interfaces.source import Source
from irconv.driver.report import user_files
from irconv.options import Options

_SCRATCH = ".irconv-scratch"


class OutputFolder:
    """The place of a build. Files are written to `scratch`, and `publish` swaps them in."""

    def __init__(self, path: Path, force: bool, spared: Mapping[Path, str]) -> None:
        """Not even `force` replaces a folder that holds one of `spared`, each with its role."""
        self.path, self._real = path, path.resolve()
        self._force, self._spared = force, spared
        self._like = self._real  # whose permissions it takes, if it does not exist yet

    @staticmethod
    def of(source: Source, options: Options) -> OutputFolder:
        """The folder of a build, which spares every file that the build reads or also writes."""
        spared = dict.fromkeys(source.files, "the source")
        spared |= dict.fromkeys(source.weight_files, "the --weights file")
        spared |= dict.fromkeys(plugins.current().files, "a plugin")
        for path, role in (
            (options.data, "the --data file"),
            (options.weights, "the --weights file"),
            (options.custom_objects, "the --custom-objects file"),
            (options.dump_passes, "the dumps"),
            (options.html, "the --html page"),
        ):
            if isinstance(path, Path):
                spared[path] = role
        path = options.output or Path(f"{Path(source.title).stem}_{options.target}")
        return OutputFolder(path, options.force, spared)

    def failed(self) -> OutputFolder:
        """Where a build goes that does not pass verification."""
        beside = self.path if self.path.name not in ("", "..") else self._real
        failed = OutputFolder(beside.with_name(f"{beside.name}.failed"), self._force, self._spared)
        failed._like = self._real
        return failed

    def check(self) -> None:
        """Refuse a folder whose replacement would lose something."""
        for path, role in {**self._spared, Path.cwd(): "the working directory"}.items():
            places = path.resolve(), path.absolute().parent.resolve() / path.name  # of a link too
            if any(Path(os.path.normpath(place)).is_relative_to(self._real) for place in places):
                raise UsageError(
                    f"{self.path} holds {role}, and a build replaces its folder whole.\n"
                    "Choose another with --output."
                )
        if not self._real.exists():
            return
        if not self._real.is_dir():
            raise UsageError(f"{self.path} is a file. --output names a folder.")
        if not self._force and (names := user_files(self._real)):
            listed = ", ".join(names[:5])
            if len(names) > 5:
                listed += f" and {len(names) - 5} more"
            raise UsageError(
                f"{self.path} holds files that were edited, or that irconv did not write: "
                f"{listed}.\nMove them, choose another --output, or lose them with --force."
            )

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty, private folder on the same file system, gone afterwards unless published."""
        parent, prefix = self._real.parent, f".{self._real.name[:48]}."
        missing = [folder for folder in self._real.parents if not folder.exists()]
        with contextlib.ExitStack() as stack:
            for folder in reversed(missing):
                stack.callback(_remove_if_empty, folder)
            parent.mkdir(parents=True, exist_ok=True)
            for stale in parent.glob(f"{glob.escape(prefix)}*{_SCRATCH}"):
                _remove_if_abandoned(stale)
            root = Path(tempfile.mkdtemp(_SCRATCH, prefix, parent))
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            lock = stack.enter_context((root / "unlocked").open("w"))
            with contextlib.suppress(OSError):  # some file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                (root / "unlocked").rename(root / "lock")
            (root / "new").mkdir()
            yield root / "new"

    def publish(self, scratch: Path) -> None:
        """Swap the scratch folder in, with the permissions of what it replaces."""
        self.check()  # again, as the user may have edited the folder during the build
        for cache in list(scratch.rglob("__pycache__")):
            shutil.rmtree(cache)
        permissions.carry_over(self._real if self._real.exists() else self._like, scratch)
        if not self._real.exists():
            scratch.rename(self._real)
        elif not _exchange(scratch, self._real):
            earlier = scratch.with_name("earlier")
            try:
                self._real.rename(earlier)
                scratch.rename(self._real)
            finally:
                if not self._real.exists():
                    earlier.rename(self._real)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_if_abandoned(root: Path) -> None:
    """A killed build leaves its scratch folder, but the system releases its lock."""
    with contextlib.suppress(OSError), (root / "lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (root / "earlier").exists():  # killed between two renames: this is the only copy
            shutil.rmtree(root)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    libc, swap, current_folder = ctypes.CDLL(None), 2, -100
    a, b = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return libc.renamex_np(a, b, swap) == 0
    rename = getattr(libc, "renameat2", None)
    return rename is not None and rename(current_folder, a, current_folder, b, swap) == 0
