"""Fold BatchNorm, and Mul and Add by per-channel constants, into the layer before.

    y = BatchNormalization(Conv(x, w), ...)         ->  y = Conv(x, w', b')
    y = Add(Mul(BatchNormalization(x, ...), s), t)  ->  y = BatchNormalization(x, ...')
    y = Conv(Add(Mul(HardSwish(x), s), t), w)       ->  y = Conv(HardSwish(x), w', b')

The layer is a Conv, ConvTranspose, Linear or BatchNormalization that nothing else reads. Its
weights are replaced, never changed, since other layers may share them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, provenance, weights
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
    made_by,
    made_only_for,
    operand,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops import families, windows
from irconv.core.ops.operators import LINEAR, SILU
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "fold-batchnorm",
    "Fold BatchNorm and per-channel Mul and Add into the layer before",
    applies=lambda goal: not goal.trainable,
)
_ACTIVATIONS = "Clip", "Gelu", "HardSwish", "LeakyRelu", "Mish", "Relu", SILU
_NORM = "BatchNormalization"


def _has_constant_weights(node: ir.Node) -> bool:
    return (
        all(map(is_constant, present(node)[1:]))
        and not attribute(node, "training_mode")
        and not any(map(is_used, node.outputs[1:]))
    )


def _layer(value: ir.Value) -> ir.Node | None:
    """The layer that makes the value. TensorFlow puts a Squeeze after its 1D convolutions."""
    node = made_only_for(value, "Conv", "ConvTranspose", LINEAR, _NORM)
    if view := made_only_for(value, *families.RESHAPES):
        node = made_only_for(view.inputs[0], "Conv", "ConvTranspose")
        node = node if node and dims(node.outputs[0])[:2] == dims(value)[:2] else None
    return node if node and is_float(value) and _has_constant_weights(node) else None


def _channel_axis(layer: ir.Node) -> int:
    return rank(layer.outputs[0]) - 1 if kind(layer) == LINEAR else 1


@rules.on(_NORM)
def batch_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    layer = _layer(required(node))
    if layer is None or _channel_axis(layer) != 1 or not _has_constant_weights(node):
        return None
    statistics = present(node)[1:]
    gain, shift, mean, variance = (array(value).astype(np.float64) for value in statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return _absorb(b, layer, required(node), scale, shift - mean * scale, statistics)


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
        factor = {"Mul": amount, "Div": 1 / amount}.get(kind(node), 1)
    addend = {"Add": amount, "Sub": -amount}.get(kind(node), 0)
    scale, offset = np.broadcast_to(factor, [channels]), np.broadcast_to(addend, [channels])
    return _absorb(b, layer, x, scale, offset, [other])


def _absorb(
    b: Builder,
    layer: ir.Node,
    x: ir.Value,
    scale: np.ndarray,
    offset: np.ndarray,
    used: Sequence[ir.Value],
) -> ir.Value | None:
    """Compute `x * scale + offset` by changing the weights of the layer that makes `x`."""
    weight, bias = required(layer, 1), operand(layer, 2)
    largest = dtypes.finfo(dtype(weight)).max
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
    y = b.like(layer, layer.inputs[0], weight, bias, *layer.inputs[3:])
    view = made_by(x, *families.RESHAPES)
    return b.like(view, y, *view.inputs[1:]) if view else y


def _scaling(layer: ir.Node, scale: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    shape, groups = weights.shape_of(required(layer, 1)), attribute(layer, "group", 1)
    ones = [1] * (len(shape) - 1)
    if kind(layer) == "ConvTranspose":  # its kernel is (inputs, outputs per group, ...)
        factor = scale.reshape(groups, -1, *ones[1:]).repeat(shape[0] // groups, axis=0)
    else:
        factor = scale.reshape(-1, *ones)
    return lambda kernel: kernel * factor.astype(kernel.dtype)


def _with_scalar(value: ir.Value | None, operator: str) -> tuple[ir.Value, ir.Value] | None:
    """Split `value = operator(x, scalar)` into `x` and the scalar, if it has that form."""
    node = made_only_for(value, operator)
    if node is None or value is None:
        return None
    x, amount = sorted(present(node), key=is_constant)
    return (x, amount) if scalar(amount) is not None and x.shape == value.shape else None


@rules.on("Conv", LINEAR)
def affine_before(b: Builder, node: ir.Node) -> ir.Value | None:
    """Fold only after an activation. Other data may be far from 0, and would lose precision."""
    x, offset = _with_scalar(node.inputs[0], "Add") or (required(node), None)
    x, factor = _with_scalar(x, "Mul") or (x, None)
    if not (offset or factor) or not made_by(x, *_ACTIVATIONS) or not _has_constant_weights(node):
        return None
    scale, shift = scalar(factor) if factor else 1.0, scalar(offset) if offset else 0.0
    weight, bias = required(node, 1), operand(node, 2)
    if dtypes.is_half(dtype(weight)) or not (1e-4 < abs(scale) < 1e4 and abs(shift) < 100):
        return None
    if offset and kind(node) == "Conv" and windows.Window.of(node).is_padded:
        if not factor:
            return None
        x = b.Add(x, shift / scale)  # the padding must not get it
    elif offset:
        sums = array(weight).reshape(weights.shape_of(weight)[0], -1).sum(1, np.float64) * shift
        if bias is None:
            bias = b.constant(sums, weight)
        else:
            bias = weights.combine(bias, [offset], lambda own: own + sums)
    if factor:
        weight = weights.combine(weight, [factor], lambda own: own * scale)
    return b.like(node, x, weight, bias)
