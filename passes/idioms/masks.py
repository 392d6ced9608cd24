"""Analyses and simplifies the masks that attention adds to its scores."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    is_ranked,
    kind,
    made_by,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops import families
from irconv.passes.idioms import positions

MASKED_OUT = -1e9  # a score this low gets no weight beside any that a network computes
MOST_STEPS = 200  # how many tensors are followed back from a mask
_SWAMPING = -1e4  # beside this, float32 keeps only three digits of a score
_INFINITE = 2
_MAY_BE_INFINITE = {"If", "Log", "Loop", "Scan"}
_NEVER_INFINITE = {"Conv", "Einsum", "Gemm", "MatMul", "irconv.Linear"}


@dataclass(frozen=True)
class Mask:
    """The mask arguments of an Attention node."""

    tensor: ir.Value | None = None  # floats to add, or true where a key may be seen
    causal: bool = False
    may_mask_whole_rows: bool = False  # whether a query's scores may all be -inf


def uniform_value(value: ir.Value) -> Any:
    """The number that every element equals, or None if there is no such number."""
    found = positions.formula(value)
    return None if found is None else found.uniform_value


def of(b: Builder, added: Sequence[ir.Value], shape: Sequence[Dim], causal: bool) -> Mask | None:
    """The simplest mask that has the effect of adding these tensors to scores of `shape`."""
    added = [tensor for tensor in added if uniform_value(tensor) != 0]
    if not added or (len(added) == 1 and _is_causal(added[0], shape)):
        return Mask(causal=causal or bool(added))
    if causal:
        return None
    total = functools.reduce(b.Add, (_unexpanded(b, tensor) for tensor in added))
    may_mask_whole_rows = sum(_magnitude(tensor, {}) for tensor in added) >= _INFINITE
    if is_constant(total):
        may_mask_whole_rows = bool(np.isneginf(np.atleast_1d(array(total))).all(-1).any())
    if choice := made_by(total, "Where"):
        seen, sides = required(choice), [uniform_value(x) for x in present(choice)[1:]]
        if dims(seen) == dims(total) and sides in ([0, -np.inf], [-np.inf, 0]):
            total = seen if sides[0] == 0 else b.Not(seen)
    if rank(total) < 2:
        total = b.Unsqueeze(total, list(range(2 - rank(total))))
    return Mask(total, may_mask_whole_rows=may_mask_whole_rows)


def may_absorb_rows(added: ir.Value) -> bool:
    """Whether a whole row may be finite but so low that adding it rounds the scores away."""
    if is_constant(added):
        highest = np.atleast_1d(array(added)).max(-1, initial=-np.inf)
        return bool((np.isfinite(highest) & (highest <= _SWAMPING)).any())
    pending = [added]
    seen: set[ir.Value] = set()
    while pending and len(seen) <= MOST_STEPS:
        if (value := pending.pop()) in seen or not is_float(value):
            continue
        seen.add(value)
        if is_constant(value):
            sizes = np.abs(array(value))
            if (np.isfinite(sizes) & (sizes >= -_SWAMPING)).any():
                return True
        elif (node := value.producer()) is None or kind(node) in _MAY_BE_INFINITE:
            return True  # the caller's own mask, or one that cannot be followed
        elif kind(node) == "ConstantOfShape":
            if -np.inf < attribute(node, "value", 0) <= _SWAMPING:
                return True
        elif kind(node) not in _NEVER_INFINITE:
            pending += present(node)
    return bool(pending)


def rests_on_rounding(added: ir.Value) -> bool:
    """Whether a 16-bit mask may absorb scores that a fused kernel, adding in float32, keeps."""
    if added.dtype == ir.DataType.BFLOAT16:  # its lowest number absorbs them in float32 too
        return may_absorb_rows(added) and not _magnitude(added, {})
    return added.dtype == ir.DataType.FLOAT16


def _unexpanded(b: Builder, value: ir.Value, depth: int = 8) -> ir.Value:
    """The value without its Expands, which broadcasting against the scores makes up for."""
    node = made_by(value, "Expand", *families.RESHAPES, *families.ELEMENTWISE)
    if is_constant(value) or value.shape is None:
        return value
    if (fill := uniform_value(value)) is not None:
        return b.constant(fill, value)
    if node is None or not depth or not is_ranked(node):
        return value
    if kind(node) == "Expand":
        return _unexpanded(b, required(node), depth - 1)
    if kind(node) in families.RESHAPES:
        return _reshaped(b, node, depth)
    inputs = [x and _unexpanded(b, x, depth - 1) for x in node.inputs]
    if kind(node) == "And" and True in (fills := [scalar(x) for x in inputs]):
        return inputs[1 - fills.index(True)] or value
    return value if inputs == list(node.inputs) else b.like(node, *inputs)


def _reshaped(b: Builder, node: ir.Node, depth: int) -> ir.Value:
    """Move a reshape ahead of a Where between two numbers, so that `of` can see the Where."""
    x, y = required(node), node.outputs[0]
    bare = _unexpanded(b, x, depth - 1)
    if dims(bare) != dims(x):
        if kind(node) != "Unsqueeze":
            return y
        missing = list(range(rank(x) - rank(bare)))
        bare = b.Unsqueeze(bare, missing) if missing else bare
    choice = made_by(bare, "Where")
    if choice and not any(map(rank, present(choice)[1:])):
        return b.like(choice, b.like(node, choice.inputs[0], *node.inputs[1:]), *choice.inputs[1:])
    return y if bare is x else b.like(node, bare, *node.inputs[1:])


def _is_causal(added: ir.Value, shape: Sequence[Dim]) -> bool:
    """Whether query i sees the keys up to i and no others."""
    found = positions.formula(added)
    if found is None or found.sides is None or any(found.slopes[:-2]):
        return False
    if not all(map(positions.fills, dims(added)[-2:], shape[-2:])):
        return False
    line = found.slopes[-2:], found.offset
    if line not in (((1, -1), 0), ((-1, 1), -1)):
        return False
    later, earlier = found.sides[:: found.slopes[-2]]
    return bool(earlier == 0 and later <= max(MASKED_OUT, -dtypes.largest(dtype(added))))


def _magnitude(added: ir.Value, known: dict[object, int], is_scaled: bool = False) -> int:
    """How low a mask can go: 0 is moderate, 1 is near the dtype's lowest, and 2 or more is -inf.

    The caller's own mask may hold -inf, unless it is multiplied first: then it is zeros and ones.
    """
    if not is_float(added):
        return 0
    if is_constant(added):
        return _magnitude_of_numbers(array(added), added)
    node = added.producer()
    if node is None:
        return 0 if is_scaled else _INFINITE
    if kind(node) == "ConstantOfShape":
        return _magnitude_of_numbers(attribute(node, "value", 0), added)
    if kind(node) in _MAY_BE_INFINITE or len(known) > MOST_STEPS:
        return _INFINITE
    if (key := (added, is_scaled)) not in known:
        known[key], scaled = 0, is_scaled or kind(node) == "Mul"
        sources = [] if kind(node) in _NEVER_INFINITE else present(node)
        depths = [_magnitude(x, known, scaled) for x in sources]
        known[key] = sum(depths) if kind(node) in ("Add", "Sub", "Sum") else max(depths, default=0)
    return known[key]


def _magnitude_of_numbers(numbers: np.ndarray, like: ir.Value) -> int:
    largest = np.abs(numbers).max(initial=0)
    return _INFINITE if np.isinf(largest) else int(largest > dtypes.finfo(dtype(like)).max / 4)
