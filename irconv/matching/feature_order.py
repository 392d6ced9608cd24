"""Puts flattened features in one order, channels first, whichever way a model flattens.

The layout pass does so where a Flatten meets a Linear. This finds the rest, such as a BatchNorm or
a Concat between the two, or a feature map that is read as a sequence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.graph import attribute, is_constant, kind, present, static_shape, transpose_perm
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR
from irconv.matching import movement
from irconv.matching.layers import BATCH_NORM, DENSE, RECURRENT, SCALE, Layer

Labels = dict[ir.Value, np.ndarray]

_MAPS = families.CONVOLUTIONS | families.POOLS | {"Resize"}
_MIXING = (LINEAR, "Einsum", "Gemm", "MatMul", *RECURRENT)


def normalise(graph: ir.Graph, layers: Sequence[Layer]) -> None:
    """Reorder the layers' weights, in place, for features flattened channels first."""
    after_maps, before_maps = _forwards(graph), _backwards(graph)
    for layer in layers:
        x, y, parts = layer.input, layer.outputs[0], layer.parts
        axis = 1 if layer.node and kind(layer.node) == BATCH_NORM else -1
        if layer.kind == LINEAR or layer.family in RECURRENT:
            role, count = next(iter(parts)), layer.main.array.shape[1]
            if (order := _order(after_maps, x, axis, count)) is not None:
                parts[role] = parts[role].picked(order, 1)
        if layer.family in (SCALE, "PRelu") and layer.main.array.ndim == 1:
            order = _order(after_maps, x, axis, len(layer.main.array))
        else:
            order = None
        if order is None and (layer.family in (SCALE, "PRelu") or layer.kind == LINEAR):
            order = _order(before_maps, y, axis, len(layer.main.array))
        if order is not None and (layer.family == DENSE or layer.main.array.ndim == 1):
            parts.update({role: part.picked(order) for role, part in parts.items()})


def _order(labels: Labels, value: ir.Value | None, axis: int, count: int) -> np.ndarray | None:
    """The permutation that sorts the features, or None if they are in order."""
    if value not in labels or not labels[value].size or labels[value].ndim < 2:
        return None
    row = np.moveaxis(labels[value], axis, 0).reshape(labels[value].shape[axis], -1)[:, 0]
    return (
        np.argsort(row, kind="stable") if len(row) == count and (np.diff(row) < 0).any() else None
    )


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.arange(math.prod(shape[1:])).reshape(shape[1:]), shape)


def _forwards(graph: ir.Graph) -> Labels:
    """For each element, its place in the feature map that it came from."""
    labels: Labels = {}
    for node in graph:
        y, operands = node.outputs[0], present(node)
        if not (shape := static_shape(y)) or kind(node) in _MIXING:
            continue
        known = [labels[x] for x in operands if x in labels]
        if kind(node) in _MAPS:
            labels[y] = _numbered(shape)
        elif not known:
            continue
        elif kind(node) == "Concat":
            labels |= _joined(node, labels)
        elif operands[0] in labels and (results := movement.moved(node, labels[operands[0]])):
            labels |= results
        elif alike := [item for item in known if item.shape == shape]:
            labels[y] = alike[0]
    return labels


def _joined(concat: ir.Node, labels: Labels) -> Labels:
    """Label a Concat's result so that its parts keep their order."""
    parts, start, axis = [], 0, attribute(concat, "axis")
    for value in present(concat):
        if not (shape := static_shape(value)) or 0 in shape:
            return {}
        own = labels[value] if value in labels else movement.along(shape, axis)
        parts.append(start + own.astype(np.int64))
        start = parts[-1].max() + 1
    return {concat.outputs[0]: np.concatenate(parts, axis)}


def _backwards(graph: ir.Graph) -> Labels:
    """For each element, its place in the feature map that it will become."""
    labels: Labels = {}
    for node in reversed(graph):
        y, operands = node.outputs[0], [x for x in present(node) if not is_constant(x)]
        if not operands or not (shape := static_shape(operands[0])) or kind(node) in _MIXING:
            continue
        if kind(node) in _MAPS:
            labels[operands[0]] = _numbered(shape)
        elif y not in labels:
            continue
        elif kind(node) == "Transpose":
            labels[operands[0]] = labels[y].transpose(axes.inverse(transpose_perm(node)))
        elif kind(node) in families.RESHAPES or shape == labels[y].shape:
            labels[operands[0]] = labels[y].reshape(shape)
    return labels
