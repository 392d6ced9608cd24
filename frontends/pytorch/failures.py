"""Turns what PyTorch or the model's own code raises into short messages."""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from irconv.core.errors import IrconvError, SourceError
from irconv.core.host import process

_LIBRARIES = ("torch", "onnxscript", "onnx_ir", "sympy", "irconv", "irconv.frontends")
_TYPED_IN = ("<ipython-input", "<python-input", "<stdin>")


@contextlib.contextmanager
def refusing(what: str, advice: str = "") -> Iterator[None]:
    """Raise any exception from inside as a `SourceError`, since the model caused it."""
    process.note_libraries()
    try:
        yield
    except (IrconvError, MemoryError):
        raise
    except Exception as error:
        raise SourceError(f"{what}: {cause(error)}\n{advice}".strip()) from error


def root_cause(error: BaseException) -> BaseException:
    """The first error of a chain of `raise ... from`."""
    return error if error.__cause__ is None else root_cause(error.__cause__)


def cause(error: BaseException) -> str:
    """Describe the root cause in one line, with its location in the model's own code."""
    error = root_cause(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    is_script = "TorchScript interpreter" in lines[0]  # a traceback follows, then the cause
    shown = lines[-1:] if is_script else lines[: 1 + lines[0].endswith(":")]
    text = f"{type(error).__name__}: {' '.join(shown)[:400]}"
    places = [
        at for frame in traceback.extract_tb(error.__traceback__) if (at := model_line(frame))
    ]
    return f"{text} (at {places[-1]})" if places else text


def model_line(frame: traceback.FrameSummary) -> str | None:
    """The frame's `file:line` if it is in the model's own code, or None if it is in a library."""
    path = Path(frame.filename)
    folders = [
        place for name in _LIBRARIES for place in getattr(sys.modules.get(name), "__path__", ())
    ]
    if "site-packages" not in path.parts:  # which may lie within the standard library
        folders.append(sysconfig.get_path("stdlib"))
    is_generated = frame.filename.startswith("<") and not frame.filename.startswith(_TYPED_IN)
    if is_generated or any(map(path.is_relative_to, folders)):
        return None
    return f"{path.name}:{frame.lineno}"
