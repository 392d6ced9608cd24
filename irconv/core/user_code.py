"""Imports the Python code that a user names in an option."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from irconv.core.errors import SetupError, SourceError, UsageError


@contextlib.contextmanager
def searching(folder: Path) -> Iterator[None]:
    """Let imports find the modules in a folder, as they do beside a script, and write no cache."""
    entry, was_off = str(folder.resolve()), sys.dont_write_bytecode
    sys.path.insert(0, entry)
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = was_off
        with contextlib.suppress(ValueError):
            sys.path.remove(entry)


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
    with searching(root), searching(path.parent), _reporting(str(path)):
        spec.loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    """An installed module, or one under the working directory."""
    with searching(Path()), _reporting(name):
        return importlib.import_module(name)


def find(code: ModuleType, name: str) -> Any:
    """The class, function or other callable of that dotted name."""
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
