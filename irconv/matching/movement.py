"""Follows elements through the operators that only move them. All shapes must be fixed."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    constant,
    ints,
    kind,
    slice_axes,
    slice_steps,
    static_shape,
    transpose_perm,
)
from irconv.core.ops import families

KEEP_ALL = families.RESHAPES | {"Cast", "Dropout", "Identity", "Transpose"}
PICK = frozenset({"Gather", "Slice", "Split"})


def moved(node: ir.Node, labels: np.ndarray) -> dict[ir.Value, np.ndarray] | None:
    """The labels of the node's results, given those of its first operand. None if it computes."""
    y, axis = node.outputs[0], attribute(node, "axis", 0)
    shapes = [static_shape(value) for value in node.outputs]
    if shapes[0] is None:
        return None
    match kind(node):
        case "Transpose":
            return {y: labels.transpose(transpose_perm(node))}
        case "Expand":
            return {y: np.broadcast_to(labels, shapes[0])}
        case "Tile" if (repeats := ints(node.inputs[1])) is not None:
            return {y: np.tile(labels, repeats)}
        case "Gather" if (indices := constant(node.inputs[1])) is not None:
            return {y: labels.take(indices, axis)}
        case "Split" if None not in shapes:
            ends = np.cumsum([shape[axis] for shape in shapes if shape])
            return dict(zip(node.outputs, np.split(labels, ends[:-1], axis), strict=True))
        case "Slice" if (window := _window(node, labels.ndim)) is not None:
            return {y: labels[window]}
    return {y: labels.reshape(shapes[0])} if kind(node) in KEEP_ALL else None


def _window(node: ir.Node, rank: int) -> tuple[slice, ...] | None:
    axes, steps = slice_axes(node), slice_steps(node)
    starts, ends = ints(node.inputs[1]), ints(node.inputs[2])
    if axes is None or starts is None or ends is None or steps is None:
        return None
    chosen = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return tuple(chosen.get(axis, slice(None)) for axis in range(rank))


def along(shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Labels that number one axis."""
    sizes = [size if index == axis % len(shape) else 1 for index, size in enumerate(shape)]
    return np.broadcast_to(np.arange(shape[axis], dtype=np.int32).reshape(sizes), shape)
