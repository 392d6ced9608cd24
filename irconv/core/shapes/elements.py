"""The contents of shape tensors, as far as inference knows them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core.graph import (
    Dim,
    constant,
    element_count,
    ints,
    made_by,
    operand,
    present,
    rank,
    required,
    static_shape,
)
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


def _element(vector: ir.Value, index: int) -> Dim | None:
    """One element of a vector of sizes, which may be known where others are not."""
    if (known := as_dims(vector) or ints(vector)) is not None:
        return known[index]
    pick, join = made_by(vector, "Gather"), made_by(vector, "Concat")
    if pick and (order := ints(pick.inputs[1])) and len(static_shape(required(pick)) or ()) == 1:
        return _element(required(pick), order[index] % element_count(pick.inputs[0]))
    for part in present(join) if join and all(map(element_count, join.inputs)) else ():
        if index < element_count(part):
            return _element(part, index)
        index -= element_count(part)
    return None


def padded_axes(node: ir.Node) -> list[int]:
    """The axes that a Pad may change."""
    count, pads = rank(required(node)), required(node, 1)
    listed = [axis % count for axis in ints(operand(node, 3)) or range(count)]
    if static_shape(pads) != (2 * len(listed),) or (operand(node, 3) and not ints(node.inputs[3])):
        return listed
    ends = ((_element(pads, i), _element(pads, i + len(listed))) for i in range(len(listed)))
    return [axis for axis, pair in zip(listed, ends, strict=True) if pair != (0, 0)]


def forget(value: ir.Value) -> None:
    """Drop what was inferred about the value's elements."""
    value.meta.pop("elements", None)
