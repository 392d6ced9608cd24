"""Code for dtypes, and for the constants that are short enough to stand in the source."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import literals
from irconv.backends.printer.literals import call, unless
from irconv.core import weights
from irconv.core.graph import array, dtype, rank

MOST_SPELLED_OUT = 8  # elements


def torch_dtype(value: ir.Value) -> str:
    return f"torch.{dtype(value).name}"


def unusual_dtype(value: ir.Value) -> object:
    return unless(torch_dtype(value), "torch.float32")


def spelled_out(value: ir.Value) -> str | None:
    """The code that makes a constant, if that is short."""
    shape = weights.shape_of(value)
    count = int(np.prod(shape))
    if 0 < count <= MOST_SPELLED_OUT:
        plain = dtype(value).name in ("bool", "float32", "int64")
        element = None if plain else torch_dtype(value)
        is_column = rank(value) > 1 and count > 1 and shape[-1] == 1
        numbers = array(value).ravel() if is_column else array(value)
        code = call("torch.tensor", literals.nested(numbers), dtype=element)
        return f"{code}.reshape{shape}" if is_column else code
    if dtype(value).name == "int64" and _counts_up(value):
        return f"torch.arange({count})" + (f".reshape{shape}" if len(shape) > 1 else "")
    return None


def filled(value: ir.Value) -> str | None:
    """The code that makes a constant of only zeros or only ones."""
    for name, fill in (("torch.zeros", 0), ("torch.ones", 1)):
        if (array(value) == fill).all():
            return call(name, *weights.shape_of(value), dtype=unusual_dtype(value))
    return None


def _counts_up(value: ir.Value) -> bool:
    numbers = array(value).ravel()
    return numbers.size > 0 and bool((numbers == np.arange(numbers.size)).all())
