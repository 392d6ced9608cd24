"""Layers that merge several tensors, and their masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype, is_float, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.registry import lowering
from irconv.frontends.keras.layers.normalisation import unit_length

_OPERATORS = {
    "Add": "Add",
    "Average": "Add",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Subtract": "Sub",
}


def _joint_mask(b: LayerBuilder, layer: Any, inputs: Any, masks: Any) -> ir.Value | None:
    """Keras 2 combines the inputs' masks with And, and Keras 3 with Or."""
    if masks is None or not (b.keras.is_2 or all(masks)):
        return None
    return functools.reduce(b.And if b.keras.is_2 else b.Or, filter(None, masks))


@lowering(*_OPERATORS, mask=_joint_mask, integers=True)
def elementwise(b: LayerBuilder, layer: Any, inputs: Sequence[Any]) -> ir.Value:
    kind, parts = type(layer).__name__, _same_dtype(b, inputs)
    masks = [b.masks.get(x) if isinstance(x, ir.Value) else None for x in inputs]
    longest = max(map(rank, parts))
    if dtype(parts[0]) == np.bool_ or (kind == "Average" and not is_float(parts[0])):
        raise Unhandled
    if not b.keras.is_2 and any(masks) and kind in ("Maximum", "Minimum", "Multiply"):
        if min(map(rank, parts)) < longest:
            raise Unhandled
        return _skipping_masked(b, _OPERATORS[kind], parts, masks)
    parts = [
        x if rank(x) == longest else b.Unsqueeze(x, list(range(1, 1 + longest - rank(x))))
        for x in parts
    ]
    y = functools.reduce(functools.partial(b.op, _OPERATORS[kind]), parts)
    return b.Div(y, len(parts)) if kind == "Average" else y


def _same_dtype(b: LayerBuilder, inputs: Sequence[Any]) -> list[ir.Value]:
    parts = [b.tensor(x) for x in inputs]
    if len({dtype(x) for x in parts}) > 1 or not all(map(rank, parts)):
        raise Unhandled
    return parts


def _skipping_masked(
    b: LayerBuilder, operator: str, parts: list[ir.Value], masks: list[ir.Value | None]
) -> ir.Value:
    """Merge as Keras 3 does: at a masked step of one input, only the others count."""
    keeps = [mask and b.Unsqueeze(mask, [-1]) for mask in masks]
    if operator == "Mul":
        factors = [b.Where(keep, x, 1) if keep else x for x, keep in zip(parts, keeps, strict=True)]
        y = functools.reduce(b.Mul, factors)
        return b.Where(functools.reduce(b.Or, filter(None, keeps)), y, 0) if all(keeps) else y
    y, kept = parts[0], keeps[0]
    for x, keep in zip(parts[1:], keeps[1:], strict=True):
        x = b.Where(keep, x, y) if keep else x
        y = b.op(operator, b.Where(kept, y, x) if kept else y, x)
        kept = kept and keep and b.Or(kept, keep)
    return y


def _joined_mask(b: LayerBuilder, layer: Any, inputs: Any, masks: Any) -> ir.Value | None:
    if masks is None:
        return None
    count = rank(inputs[0])
    if any(mask and rank(mask) != count - 1 for mask in masks):
        raise Unhandled
    if layer.axis % count == count - 1:
        return _joint_mask(b, layer, inputs, masks)
    whole = [
        mask or b.full(b.Gather(x, 0, axis=-1), True, np.dtype(bool))
        for x, mask in zip(inputs, masks, strict=True)
    ]
    return b.Concat(*whole, axis=layer.axis % count)


@lowering("Concatenate", reads="axis", mask=_joined_mask, integers=True)
def concatenate(b: LayerBuilder, layer: Any, inputs: Sequence[Any]) -> ir.Value:
    return b.Concat(*_same_dtype(b, inputs), axis=layer.axis)


@lowering("Dot", reads="axes normalize", mask=lambda *_: None)
def dot(b: LayerBuilder, layer: Any, inputs: Sequence[Any]) -> ir.Value:
    parts = _same_dtype(b, inputs)
    axes = np.broadcast_to(layer.axes, 2).tolist()
    if max(map(rank, parts)) > 3:
        raise Unhandled
    if layer.normalize:
        epsilon = b.keras.module.backend.epsilon()
        parts = [unit_length(b, x, axis, epsilon) for x, axis in zip(parts, axes, strict=True)]
    x, y = parts
    if rank(x) == rank(y) == 2:
        return b.ReduceSum(b.Mul(x, y), [1])
    rows = b.Unsqueeze(x, [1]) if rank(x) == 2 else b.move_axis(x, axes[0], 2)
    columns = b.Unsqueeze(y, [2]) if rank(y) == 2 else b.move_axis(y, axes[1], 1)
    product = b.MatMul(rows, columns)
    return product if rank(x) == rank(y) else b.Squeeze(product, [1 if rank(x) == 2 else 2])
