"""Imports the Python code that a user names in an option."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from irconv.core.errors import SetupError, SourceError, UsageError
from irconv.core.host import process

# The modules that only `searching` made importable, each with the folder in which it was found.
_neighbours: dict[str, Path] = {}


@contextlib.contextmanager
def searching(folder: Path) -> Iterator[None]:
    """Let imports find the modules in a folder, as they do beside a script, and write no cache.

    Those modules are forgotten when the command ends, and when another folder has one of the same
    name. Otherwise a later model would be made from an earlier one's `layers.py`.
    """
    process.note_libraries()
    folder, was_off, known = folder.resolve(), sys.dont_write_bytecode, set(sys.modules)
    is_new = folder not in (Path(entry).resolve() for entry in sys.path)
    _forget([name for name, home in _neighbours.items() if home != folder and _has(folder, name)])
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if is_new:
            callers = known - _neighbours.keys()  # their submodules stay with them
            added = (x for x in set(sys.modules) - known if x.partition(".")[0] not in callers)
            found = [name for name in added if _is_from(folder, name)]
            _neighbours.update(dict.fromkeys(found, folder))
            process.at_end(lambda: _forget(found))
        sys.dont_write_bytecode = was_off
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))


def _has(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _is_from(folder: Path, module: str) -> bool:
    """Whether the module's top-level package lies directly in the folder."""
    top = sys.modules.get(module.partition(".")[0])
    if (spec := getattr(top, "__dict__", {}).get("__spec__")) is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(place).parent == folder for place in places)


def _forget(modules: Iterable[str]) -> None:
    for name in modules:
        sys.modules.pop(name, None)
        _neighbours.pop(name, None)


def import_file(path: Path) -> ModuleType:
    """Run the file anew, under a name that hides no other module."""
    if not path.is_file():
        raise SourceError(f"There is no file {path}.")
    path = path.resolve()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    digest = hashlib.sha256(bytes(path)).hexdigest()[:8]
    name = ".".join([*parts[:-1], f"{path.stem.replace('.', '_')}_{digest}"])
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SourceError(f"{path} is not a Python file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    process.at_end(lambda: sys.modules.pop(name, None))
    with searching(root), searching(path.parent), _reporting(str(path)):
        spec.loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    """Import an installed module, or one under the working directory."""
    with searching(Path()), _reporting(name):
        return importlib.import_module(name)


def find(code: ModuleType, name: str) -> Any:
    """Look up a class, function or other callable by its dotted name."""
    try:
        found = operator.attrgetter(name)(code)
    except AttributeError:
        found = None
    if not callable(found):
        own = [
            key
            for key, item in vars(code).items()
            if callable(item) and getattr(item, "__module__", None) == code.__name__
        ]
        raise UsageError(
            f"{code.__file__} has no class or function {name!r}. "
            f"It defines: {', '.join(own[:20]) or 'none'}."
        )
    return found


def check_arguments(factory: Any, name: str, arguments: Mapping[str, Any], flag: str) -> None:
    """Raise a `UsageError` if `factory` cannot be called with these keywords."""
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"{name}({', '.join(signature.parameters)}): {error}.\n"
            f"Give each argument as {flag} NAME=VALUE."
        ) from error


@contextlib.contextmanager
def _reporting(what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Cannot import {what}: {error}.\nInstall what is missing into the Python of irconv."
        ) from error
    except (Exception, SystemExit) as error:
        raise SourceError(f"Importing {what} failed: {type(error).__name__}: {error}") from error
