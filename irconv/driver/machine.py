"""Tells what the machine lacks, such as a framework or disk space, from a fault of the model."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from irconv.core.errors import NO_ROOM, IrconvError, SetupError

if TYPE_CHECKING:
    from irconv.core.interfaces.target import Target

# What the front ends import as they need it, and the extra that installs each.
_EXTRAS = {
    **dict.fromkeys(("torch", "onnxscript"), "torch"),
    **dict.fromkeys(("transformers", "huggingface_hub"), "transformers"),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras", "tf2onnx", "h5py"), "tensorflow"),
}


@contextlib.contextmanager
def shortages() -> Iterator[None]:
    """Turn the lack of a framework, of memory or of disk space into a `SetupError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in _EXTRAS:
            raise
        raise SetupError(_lacking("This source", [missing], _EXTRAS[missing])) from error
    except MemoryError as error:
        raise SetupError("The machine ran out of memory.") from error
    except (OSError, IrconvError):
        raise
    except Exception as error:  # frameworks have exceptions of their own for it
        if cause := next((x for x in map(os.strerror, NO_ROOM) if x in str(error)), None):
            raise SetupError(f"{cause}.\nFree some space, or write to another disk.") from error
        raise


@contextlib.contextmanager
def writing(advice: str) -> Iterator[None]:
    """Turn an `OSError` into a `SetupError`. Front ends have turned theirs into `SourceError`s."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        cause = error.strerror or f"Writing failed: {error}"
        raise SetupError(f"{place}{cause}.\n{advice}") from error


def require(user: str, modules: Sequence[str], extra: str) -> None:
    """Refuse before the work starts if a module is not installed."""
    if missing := _missing(modules):
        raise SetupError(_lacking(user, missing, extra))


def require_frameworks(target: Target, build: bool, verify: bool) -> None:
    """Refuse before the work starts if the target cannot be written or run here."""
    to_build = _missing(target.build_modules) if build else []
    to_run = _missing(target.run_modules) if verify else []
    if missing := list(dict.fromkeys([*to_build, *to_run])):
        message = _lacking(f"The {target.name} target", missing, target.extra or "all")
        if build and not to_build:
            message += "\nOr build unchecked, with --no-verify."
        raise SetupError(message)
    target.check_machine(verify)


def _missing(modules: Sequence[str]) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def _lacking(user: str, missing: Sequence[str], extra: str) -> str:
    return (
        f"{user} needs {' and '.join(missing)}, which this Python lacks.\n"
        f'In a clone of irconv, run: pip install -e ".[{extra}]"'
    )
