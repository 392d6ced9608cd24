"""Fold BatchNorm, and Mul and Add by per-channel constants, into the layer before.

    y = BatchNormalization(Conv(x, w), ...)         ->  y = Conv(x, w', b')
    y = Add(Mul(BatchNormalization(x, ...), s), t)  ->  y = BatchNormalization(x, ...')

The layer is a Conv, ConvTranspose, Linear or BatchNormalization that nothing else reads. Its
weights are replaced, never changed, since other layers may share them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import (
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    is_used,
    kind,
    made_only_for,
    operand,
    present,
    rank,
    required,
)
from irconv.core.operators import LINEAR
from irconv.core.rewriting import Rules

rules = Rules()
_NORM = "BatchNormalization"


def run(model: ir.Model) -> bool:
    return rules.apply(model)


def _is_frozen(node: ir.Node) -> bool:
    return (
        all(map(is_constant, present(node)[1:]))
        and not attribute(node, "training_mode")
        and not any(map(is_used, node.outputs[1:]))
    )


def _layer(value: ir.Value) -> ir.Node | None:
    node = made_only_for(value, "Conv", "ConvTranspose", LINEAR, _NORM)
    return node if node and is_float(value) and _is_frozen(node) else None


def _channel_axis(layer: ir.Node) -> int:
    return rank(layer.outputs[0]) - 1 if kind(layer) == LINEAR else 1


@rules.on(_NORM)
def batch_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    layer = _layer(required(node))
    if layer is None or _channel_axis(layer) != 1 or not _is_frozen(node):
        return None
    statistics = present(node)[1:]
    gain, shift, mean, variance = (array(value).astype(np.float64) for value in statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return _absorb(b, layer, scale, shift - mean * scale, statistics)


@rules.on("Add", "Sub", "Mul", "Div")
def arithmetic(b: Builder, node: ir.Node) -> ir.Value | None:
    index = 1 if is_constant(node.inputs[0]) and kind(node) in ("Add", "Mul") else 0
    x, other = required(node, index), required(node, 1 - index)
    if (layer := _layer(x)) is None or not is_constant(other) or rank(x) < max(rank(other), 2):
        return None
    axis, shape = _channel_axis(layer), (*[1] * (rank(x) - rank(other)), *dims(other))
    channels = dims(x)[axis]
    if not isinstance(channels, int):
        return None
    if any(size != 1 and (i != axis or size != channels) for i, size in enumerate(shape)):
        return None
    amount = array(other).astype(np.float64).reshape(-1)
    with np.errstate(all="ignore"):
        effects = {
            "Add": (1, amount),
            "Sub": (1, -amount),
            "Mul": (amount, 0),
            "Div": (1 / amount, 0),
        }
    scale, offset = (np.broadcast_to(part, [channels]) for part in effects[kind(node)])  # type: ignore[call-overload]
    return _absorb(b, layer, scale, offset, [other])


def _absorb(
    b: Builder, layer: ir.Node, scale: np.ndarray, offset: np.ndarray, used: Sequence[ir.Value]
) -> ir.Value | None:
    """The layer, changed to give `its result * scale + offset`."""
    weight, bias = required(layer, 1), operand(layer, 2)
    largest = np.finfo(dtype(weight)).max
    if not (np.abs([scale, offset]) < np.sqrt(largest)).all():
        return None  # the products could overflow, or are not numbers
    if (scale != 1).any():
        weight = weights.combine(weight, used, _scaling(layer, scale))
    if bias is not None:
        bias = weights.combine(bias, used, lambda own: own * scale + offset)
    elif offset.any():
        bias = b.constant(offset, weight)
        origin = provenance.weight_origin(used[min(1, len(used) - 1)])
        provenance.set_weight_origin(bias, origin and origin.then("compute", ()))
    return b.like(layer, layer.inputs[0], weight, bias, *layer.inputs[3:])


def _scaling(layer: ir.Node, scale: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    shape, groups = weights.shape_of(required(layer, 1)), attribute(layer, "group", 1)
    ones = [1] * (len(shape) - 1)
    if kind(layer) == "ConvTranspose":  # its kernel is (inputs, outputs per group, ...)
        factor = scale.reshape(groups, -1, *ones[1:]).repeat(shape[0] // groups, axis=0)
    else:
        factor = scale.reshape(-1, *ones)
    return lambda kernel: kernel * factor.astype(kernel.dtype)
