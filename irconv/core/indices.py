"""What the operators before an integer tensor prove about its values."""

from __future__ import annotations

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

# These give non-negative results if their first N inputs are non-negative. None means all inputs.
_KEEPING_SIGNS: dict[str, int | None] = {
    **dict.fromkeys([*families.RESHAPES, "Cast", "CumSum", "Expand", "Gather", "Identity"], 1),
    **dict.fromkeys(["GatherElements", "Slice", "Split", "Tile", "TopK", "Transpose"], 1),
    **dict.fromkeys(["Add", "Concat", "Div", "Mul", "Range", "Where"]),
}


def is_nonnegative(indices: ir.Value, trusts_inputs: bool = False, depth: int = 12) -> bool:
    """Whether the indices are never negative. `trusts_inputs` assumes so of the model's inputs."""
    node = indices.producer()
    if dtypes.is_bool(dtype(indices)) or dtypes.is_unsigned(dtype(indices)):
        return True
    if node is None:
        return bool((array(indices) >= 0).all()) if is_constant(indices) else trusts_inputs
    if kind(node) in ("ArgMax", "ArgMin", "NonZero", "Shape") or _are_top_places(indices):
        return True
    if kind(node) == "ConstantOfShape":
        return bool(attribute(node, "value", 0) >= 0)
    if not depth or kind(node) not in _KEEPING_SIGNS:
        return False
    sources = present(node)[: _KEEPING_SIGNS[kind(node)]]
    return all(x.dtype and is_nonnegative(x, trusts_inputs, depth - 1) for x in sources)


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
