"""Keeps PyTorch quiet, and shortens what it raises."""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from irconv.core.errors import IrconvError, SourceError
from irconv.core.host import process, silence

_LIBRARIES = ("torch", "onnxscript", "onnx_ir", "sympy", "irconv", "irconv.frontends")
_TYPED_IN = ("<ipython-input", "<python-input", "<stdin>")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns, logs and prints whole graphs, even when all goes well."""
    with silence.this_thread():
        yield


@contextlib.contextmanager
def refusing(what: str, advice: str = "") -> Iterator[None]:
    """What PyTorch or the model's own code raises is about the source, and no bug of irconv's."""
    process.note_libraries()
    try:
        yield
    except (IrconvError, MemoryError):
        raise
    except Exception as error:
        raise SourceError(f"{what}: {cause(error)}\n{advice}".strip()) from error


def cause(error: BaseException) -> str:
    """The first error of a chain in one line, and where in the model's own code it arose."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    is_script = "TorchScript interpreter" in lines[0]  # a traceback follows, then the cause
    text = f"{type(error).__name__}: {lines[-1 if is_script else 0][:400]}"
    places = [at for frame in traceback.extract_tb(error.__traceback__) if (at := own_line(frame))]
    return f"{text} (at {places[-1]})" if places else text


def own_line(frame: traceback.FrameSummary) -> str | None:
    """The file and line of a frame in the model's own code."""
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
