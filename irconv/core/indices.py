"""What the operators before an integer tensor prove about its values."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import (
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    kind,
    made_by,
    present,
    required,
)
from irconv.core.ops import families

_DEEPEST = 12  # nodes
_LARGEST_PLACE = 2**20  # the size to reckon with, where the question is whether a result wraps

# These give non-negative results if their first N inputs are non-negative. None means all inputs.
_KEEPING_SIGNS: dict[str, int | None] = {
    **dict.fromkeys([*families.RESHAPES, "Cast", "CumSum", "Expand", "Gather", "Identity"], 1),
    **dict.fromkeys(["GatherElements", "Slice", "Split", "Tile", "TopK", "Transpose"], 1),
    **dict.fromkeys(["Add", "Concat", "Div", "Mul", "Range", "Where"]),
}


def is_nonnegative(indices: ir.Value, trusts_inputs: bool = False) -> bool:
    """Whether the indices are never negative. `trusts_inputs` assumes so of the model's inputs."""
    return _bound(indices, trusts_inputs, _DEEPEST) is not None


def _bound(x: ir.Value, trusts_inputs: bool, depth: int) -> float | None:
    """An upper bound, or None if the value may be negative, as it is after it wraps around."""
    node, element = x.producer(), dtype(x)
    if dtypes.is_bool(element) or dtypes.is_unsigned(element):
        return 1 if dtypes.is_bool(element) else dtypes.iinfo(element).max
    if is_constant(x) or made_by(x, "ConstantOfShape"):
        held = np.asarray(attribute(node, "value", 0)) if node else array(x)
        return float(held.max(initial=0)) if (held >= 0).all() else None
    if node is None:
        return _LARGEST_PLACE if trusts_inputs else None
    if kind(node) in ("ArgMax", "ArgMin", "NonZero", "Shape") or _are_top_places(x):
        return _LARGEST_PLACE
    if not depth or kind(node) not in _KEEPING_SIGNS:
        return None
    sources = present(node)[: _KEEPING_SIGNS[kind(node)]]
    found = [_bound(y, trusts_inputs, depth - 1) if y.dtype else None for y in sources]
    if len(bounds := [bound for bound in found if bound is not None]) < len(found):
        return None
    bound = {
        "Add": sum(bounds),
        "CumSum": bounds[0] * _LARGEST_PLACE,
        "Div": math.inf if dtypes.is_float(element) else bounds[0],
        "Mul": math.prod(bounds),
    }.get(kind(node), max(bounds))
    return bound if dtypes.is_float(element) or bound <= dtypes.iinfo(element).max else None


def are_places(indices: ir.Value, count: int) -> bool:
    """Whether the indices are all from 0 to `count - 1`, because a TopK chose them."""
    while not _are_top_places(indices):
        if (node := made_by(indices, *families.RESHAPES, "Gather", "TopK", "Transpose")) is None:
            return False
        indices = required(node)
    chooser = made_by(indices, "TopK")
    assert chooser is not None
    size = required(chooser).shape and dims(required(chooser))[attribute(chooser, "axis", -1)]
    return isinstance(size, int) and size <= count


def _are_top_places(indices: ir.Value) -> bool:
    return bool(made_by(indices, "TopK")) and indices.index() == 1
