"""What `--precision` does to an imported graph, and which targets can hold the result."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import dtypes, precision
from irconv.core.errors import UnsupportedError
from irconv.core.graph import kind, walk
from irconv.core.interfaces.target import Target


def needs_widening(model: ir.Model, asked: str | None) -> bool:
    """Whether the graph goes to float32 first. One that has the asked dtype stays as it is."""
    if asked is None or not precision.halves(model):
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


def check_target(target: Target, element: ir.DataType | None, is_asked: bool) -> None:
    """Refuse a 16-bit float dtype that the target lacks, before the slow steps."""
    if element is None or not dtypes.is_half(element) or element in target.dtypes:
        return
    name = element.numpy().name
    cause = f"--precision {name}" if is_asked else f"The model computes in {name}"
    raise UnsupportedError(
        f"{cause}: the {target.name} target has no {name}.\nBuild it with --precision float32.",
        option="precision",
        suggestions=[("--precision", "float32")],
    )
