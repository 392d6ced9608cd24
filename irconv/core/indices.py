"""What the operators before an integer tensor prove about its values."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import (
    Dim,
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    kind,
    made_by,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops import families
from irconv.core.ops.operators import LOG_BUCKETS, REPEAT

_DEEPEST = 12  # nodes
_LARGEST_PLACE = 2**20  # the size to reckon with, where the question is whether a result wraps

# These give non-negative results if their first N inputs are non-negative. None means all inputs.
_KEEPING_SIGNS: dict[str, int | None] = {
    **dict.fromkeys([*families.RESHAPES, "Cast", "CumSum", "Expand", "Gather", "Identity"], 1),
    **dict.fromkeys(["GatherElements", "Slice", "Split", "Tile", "TopK", "Transpose"], 1),
    **dict.fromkeys([LOG_BUCKETS, REPEAT], 1),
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
    if depth and dtypes.is_signed(element) and (operand := _made_nonnegative(node)):
        return _magnitude(operand, trusts_inputs, depth - 1)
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
        LOG_BUCKETS: attribute(node, "buckets"),
    }.get(kind(node), max(bounds))
    return bound if dtypes.is_float(element) or bound <= dtypes.iinfo(element).max else None


def _made_nonnegative(node: ir.Node) -> ir.Value | None:
    """The `x` of `abs(x)`, `max(x, 0)` or `-min(x, 0)`."""
    if kind(node) == "Abs":
        return required(node)
    clip = (
        made_by(node.inputs[0], "Min") if kind(node) == "Neg" else made_by(node.outputs[0], "Max")
    )
    is_at_zero = clip and len(clip.inputs) == 2 and scalar(clip.inputs[1]) == 0
    return required(clip) if clip and is_at_zero else None


def _magnitude(x: ir.Value, trusts_inputs: bool, depth: int) -> float | None:
    """An upper bound on `abs(x)`, for a difference of positions. None if it may wrap around."""
    node = made_by(x, *families.RESHAPES, "Neg", "Sub") if depth else None
    if node is None:
        return _bound(x, trusts_inputs, depth)
    total = 0.0
    for operand in present(node)[: 2 if kind(node) == "Sub" else 1]:
        if (bound := _magnitude(operand, trusts_inputs, depth - 1)) is None:
            return None
        total += bound
    return total if total <= dtypes.iinfo(dtype(x)).max else None


def is_wrapped(indices: ir.Value, size: Dim) -> bool:
    """Whether they are `where(i < 0, i + size, i)`."""
    if (choice := made_by(indices, "Where")) is None:
        return False
    test, total = made_by(choice.inputs[0], "Less"), made_by(choice.inputs[1], "Add")
    if test is None or total is None or not test.inputs[0] is total.inputs[0] is choice.inputs[2]:
        return False
    return scalar(test.inputs[1]) == 0 and scalar(total.inputs[1]) == size


def multiplies_positions(vector: ir.Value) -> bool:
    """Whether a constant vector is used only to multiply a Range."""
    for reader in vector.consumers():
        other = required(reader) if kind(reader) in ("Einsum", "Mul") else None
        while step := made_by(other, "Cast", "Unsqueeze"):
            other = required(step)
        if not made_by(other, "Range"):
            return False
    return rank(vector) == 1 and is_float(vector)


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
