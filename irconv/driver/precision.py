"""What `--precision` does to an imported graph, and which targets can hold the result."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import dtypes, precision
from irconv.core.errors import UnsupportedError, UsageError
from irconv.core.graph import kind, walk
from irconv.core.interfaces.source import Source
from irconv.core.interfaces.target import Target
from irconv.options import SourceOptions


def needs_widening(model: ir.Model, asked: str | None) -> bool:
    """Whether the graph goes to float32 first. One that has the asked dtype stays as it is."""
    if asked is None or not precision.halves(model.graph):
        return False
    return asked == "float32" or precision.main_float(model) != precision.element_type(asked)


def widen(model: ir.Model) -> None:
    """Make the tidy graph's 16-bit floats float32."""
    if any(kind(node) == "BitCast" for node in walk(model.graph)):
        raise UnsupportedError(
            "--precision cannot change this model's dtypes, because a BitCast reads their bits.\n"
            "Build it without --precision.",
            option="precision",
        )
    precision.widen(model)


def check_before_import(target: Target, source: Source, asked: str | None) -> None:
    """Refuse a dtype that the target lacks, as far as that is known before the slow steps."""
    if asked is not None and dtypes.is_half(asked) and not _holds(target, asked):
        raise _refusal(f"--precision {asked}", target, asked)
    if asked is None and not all(_holds(target, name) for name in dtypes.HALVES):
        _check_own(target, source.float_dtype())


def check_graph(target: Target, model: ir.Model, options: SourceOptions) -> None:
    """Refuse what the entered graph's dtype rules out."""
    own = precision.main_float(model)
    _check_own(target, own.numpy().name if own else None)
    if options.trainable and precision.narrowed_to(model, options.precision):
        raise UsageError(
            f"--trainable keeps every weight as it is, and --precision {options.precision} would "
            "round them.\nLeave out --precision, and train with your framework's mixed precision.",
            option="precision",
        )


def _check_own(target: Target, name: str | None) -> None:
    if name is not None and dtypes.is_half(name) and not _holds(target, name):
        raise _refusal(f"The model computes in {name}", target, name)


def _holds(target: Target, name: str) -> bool:
    return precision.element_type(name) in target.dtypes


def _refusal(cause: str, target: Target, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}: the {target.name} target cannot compute in {name}.\n"
        "Build it with --precision float32.",
        option="precision",
        suggestions=[("--precision", "float32")],
    )
