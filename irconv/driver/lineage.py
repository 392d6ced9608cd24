"""What went into a build, for its report: the files, the options and the libraries."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import platform
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from irconv.core.host import privacy
from irconv.driver import report
from irconv.driver.recipe import stored_fix
from irconv.options import FLAGS, Options

_LIBRARIES = """ai-edge-litert jax keras ml-dtypes numpy onnx onnx-graphsurgeon onnx-ir
    onnx-shape-inference onnxruntime onnxruntime-gpu onnxscript protobuf ruff safetensors scipy
    sympy tensorflow tensorflow-cpu tf-keras tf2onnx torch transformers"""


class Hashes:
    """Within `with`, hashes files in a thread while the build goes on."""

    def __init__(self) -> None:
        self._hashes: dict[Path, tuple[str, Future[str | None]]] = {}
        self._written: dict[Path, Future[str | None]] = {}
        self._thread, self._stop = ThreadPoolExecutor(1), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._stop.set()
        self._thread.shutdown(cancel_futures=True)

    def add(self, roles: Mapping[Path, str]) -> None:
        """Start hashing these files. Each comes with its role in the build."""
        for path, role in roles.items():
            if path not in self._hashes and path.is_file():
                self._hashes[path] = role, self._thread.submit(self._hash, path)

    def add_written(self, folder: Path) -> None:
        """Start hashing the files in the folder. None of them may change from now on."""
        for path in filter(Path.is_file, folder.iterdir()):
            self._written[path] = self._thread.submit(self._hash, path)

    def written(self, folder: Path) -> dict[str, str]:
        """The SHA-256 of every file in the folder, by its relative path."""
        known = {path: digest.result() for path, digest in self._written.items()}
        names = report.file_names(folder)
        return {name: known.get(folder / name) or report.sha256(folder / name) for name in names}

    def _hash(self, path: Path) -> str | None:
        try:
            return report.sha256(path, self._stop.is_set)
        except OSError:  # such as an asset of a SavedModel, which the build does not need
            return None

    def sources(self) -> list[dict[str, Any]]:
        """A model's files are named from the folder of its first one, and others by their name."""
        models = [path for path, (role, _) in self._hashes.items() if role == "model"]
        found = []
        for path, (role, digest) in self._hashes.items():
            is_part = role == "model" and path.is_relative_to(models[0].parent)
            name = path.relative_to(models[0].parent).as_posix() if is_part else path.name
            found.append({"role": role, "name": name, "sha256": digest.result()})
        return sorted(found, key=lambda item: (item["role"], item["name"]))


def report_fields(options: Options, folder: Path, hashes: Hashes) -> dict[str, Any]:
    """The fields of a `Report` that say what was built from what."""
    return {
        "irconv_version": importlib.metadata.version("irconv"),
        "target": options.target,
        "options": _recorded(options),
        "libraries": _libraries(),
        "files": hashes.written(folder),
        "sources": hashes.sources(),  # last, so that the thread has had the most time
    }


def _recorded(options: Options) -> dict[str, Any]:
    """By the keywords of `irconv.build`, without secrets and without this machine's folders."""
    given = {name: getattr(options, name) for name, flag in FLAGS.items() if flag.is_recorded}
    if isinstance(options.edit, str):
        given["edit"] = Path(options.edit)
    scrub = privacy.Scrubber(privacy.secrets_in(options.arguments, options.fix))
    given["arguments"] = _scrubbed(_plain(privacy.withhold(options.arguments)), scrub)
    given["fix"] = stored_fix(options.fix)
    if isinstance(options.data, Mapping):
        given["data"] = privacy.WITHHELD
    return {name: _plain(item) for name, item in given.items()}


def _scrubbed(item: Any, scrub: privacy.Scrubber) -> Any:
    """A secret may come again under a harmless name, and a path within a longer text."""
    if isinstance(item, dict):
        return {_scrubbed(key, scrub): _scrubbed(value, scrub) for key, value in item.items()}
    if isinstance(item, list):
        return [_scrubbed(value, scrub) for value in item]
    return scrub(privacy.without_folder(item)) if isinstance(item, str) else item


def _plain(item: Any) -> Any:
    """As JSON, with no folder of this machine and no address in its memory."""
    if hasattr(item, "tolist") and not isinstance(item, type):  # arrays and tensors have it
        item = item.tolist()
    if isinstance(item, float) and not math.isfinite(item):
        return str(item)
    if item is None or isinstance(item, str | int | float):
        return item
    if isinstance(item, Mapping):
        return {str(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    if isinstance(item, Path):
        return item.name
    return getattr(item, "__name__", type(item).__name__)


def _libraries() -> dict[str, str]:
    """The versions of those that are installed. None is imported."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
