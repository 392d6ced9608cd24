"""The contents of shape tensors, as far as inference knows them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core.graph import Dim, constant, static_shape
from irconv.core.shapes.symbols import to_dim

_LONGEST = 16  # elements
_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def is_size_like(value: ir.Value) -> bool:
    """Whether the value is a short integer or boolean tensor, as in shape arithmetic."""
    shape = static_shape(value)
    is_short = shape is not None and len(shape) < 3 and 0 < math.prod(shape) <= _LONGEST
    return is_short and value.dtype in _TYPES


def of_constant(value: ir.Value) -> np.ndarray | None:
    """The elements of a size-like constant, as Python objects."""
    known = constant(value) if is_size_like(value) else None
    return None if known is None else known.astype(object)


def elements(value: ir.Value) -> np.ndarray | None:
    """The value's elements as ints and sympy expressions, or None if they are unknown."""
    known = of_constant(value)
    return value.meta.get("elements") if known is None else known


def as_dims(value: ir.Value | None) -> list[Dim] | None:
    """The value's elements as a flat list of sizes, or None if they are unknown."""
    known = None if value is None else elements(value)
    return None if known is None else [to_dim(item) for item in known.flat]


def forget(value: ir.Value) -> None:
    """Drop what was inferred about the value's elements."""
    value.meta.pop("elements", None)
