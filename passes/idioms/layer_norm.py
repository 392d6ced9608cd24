"""Recognise a spelled-out LayerNorm or RMSNorm.

    d = x - Mean(x); y = d / Sqrt(Mean(d^2) + e) * g + s    ->  y = LayerNormalization(x, g, s)
    y = x / Sqrt(Mean(x^2) + e) * g                         ->  y = RmsNorm(x, g)

A norm over an axis other than the last, such as the channels, is wrapped in two Transposes.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes, provenance, weights, work_limits
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    dtype,
    is_constant,
    is_ranked,
    kind,
    made_by,
    made_only_for,
    operand,
    present,
    rank,
    reduced_axes,
    required,
    transpose_perm,
)
from irconv.core.interfaces.target import Target
from irconv.core.ops import families
from irconv.core.ops.operators import RMS_NORM, is_placeholder
from irconv.core.rewriting import Rules
from irconv.passes.idioms.masks import uniform_value
from irconv.passes.idioms.moments import Deviation, mean_of, spans, standardised
from irconv.passes.idioms.polynomials import equals, number, term
from irconv.passes.registry import Goal, graph_pass

_LAYER_NORM = "LayerNormalization"


@graph_pass(
    "raise-layer-norm",
    "Recognise a spelled-out LayerNorm or RMSNorm, for targets that have the layer",
)
def run(model: ir.Model, goal: Goal) -> bool:
    """Raise only the layers that the target has, since others would be spelled out again."""
    rules, target = Rules(), goal.target
    rules.on("Add", "Sub", "Mul", "Div")(functools.partial(_spelled_out, target=target))
    if _has(target, _LAYER_NORM):
        rules.on("Reshape")(_from_batch_norm)
    rules.on("Add", "Mul")(_affine)
    rules.on("Cast")(_drop_upcast)
    if _has(target, RMS_NORM):
        rules.on("RMSNormalization")(_standard_rms_norm)
    return rules.apply(model)


def _spelled_out(b: Builder, node: ir.Node, target: Target) -> ir.Value | None:
    if (found := standardised(node.outputs[0])) is None:
        return None
    std, gain, shift = found
    operator = RMS_NORM if std.mean is None else _LAYER_NORM
    if not _has(target, operator):
        return None
    return _layer(b, operator, std, gain, shift, may_move=_may_move(std, target))


def _may_move(std: Deviation, target: Target) -> bool:
    """Whether the Transposes are mere views, or likely to cancel those of a convolution."""
    is_feature_map = rank(std.x) > 3 or made_by(std.x, "Conv") is not None
    return target.layout == "first" or (
        target.layout == "last" and std.over == [1] and is_feature_map
    )


def _layer(
    b: Builder,
    operator: str,
    std: Deviation,
    gain: ir.Value | None,
    shift: ir.Value | None,
    may_move: bool,
) -> ir.Value | None:
    x, over = std.x, std.over
    shape = [size for size in axes.permute(dims(x), over) if isinstance(size, int) and size]
    perm = (*(axis for axis in range(rank(x)) if axis not in over), *over)
    if len(shape) < len(over) or (over[0] == 0 and rank(x) > 1):
        return None
    if len(over) > 1 and (operator == RMS_NORM or not axes.is_identity(perm)):
        return None
    if len(over) > 1 and over[0] == 2:
        return None  # each channel on its own: an InstanceNorm
    if not (may_move or axes.is_identity(perm)):
        return None
    if not all(spans(weight, x, over) for weight in (gain, shift) if weight):
        return None
    if not gain and math.prod(shape) > work_limits.LONGEST_TABLE:
        return None  # a gain of ones would outweigh the model
    b.origin = provenance.node_origin(std.root)
    gain = weights.reshape(gain, shape) if gain else b.constant(np.ones(shape), x)
    axis = -len(over) if operator == _LAYER_NORM else None
    held = gain, shift and weights.reshape(shift, shape)
    y = b.op(operator, b.transpose(x, perm), *held, epsilon=float(std.epsilon), axis=axis)
    return b.transpose(y, axes.inverse(perm))


def _from_batch_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    """Keras 2 writes a LayerNorm as a BatchNorm of one image, with a channel for each row."""
    norm, y = made_only_for(node.inputs[0], "BatchNormalization"), node.outputs[0]
    split = made_by(norm.inputs[0], "Reshape") if norm else None
    if norm is None or split is None or not is_ranked(norm) or attribute(norm, "training_mode"):
        return None
    x, (rows, gain, shift, mean, variance) = required(split), present(norm)
    size = dims(y)[-1] if rank(y) else None
    if x.shape != y.shape or not isinstance(size, int) or rank(rows) != 4:
        return None
    if size > work_limits.LONGEST_TABLE:
        return None
    if axes.permute(dims(rows), (0, 2, 3)) != (1, size, 1) or uniform_value(gain) != 1:
        return None
    while step := made_by(mean, *families.RESHAPES):
        mean = required(step)
    quotient = made_by(variance, "Div")
    total = made_by(quotient.inputs[0], "ReduceSumSquare") if quotient else None
    if quotient is None or total is None or number(quotient.inputs[1]) != size:
        return None
    if mean_of(mean) != (rows, [0, 2, 3]) or reduced_axes(total) != [0, 2, 3]:
        return None
    if uniform_value(shift) != 0 or not equals(
        required(total), [], {term(rows): 1, term(mean): -1}
    ):
        return None
    b.origin = provenance.node_origin(norm)
    ones = b.constant(np.ones(size), x)
    return b.op(_LAYER_NORM, x, ones, epsilon=attribute(norm, "epsilon", 1e-5))


def _only_norm(value: ir.Value | None) -> ir.Node | None:
    norm = made_only_for(value, _LAYER_NORM, RMS_NORM)
    return norm if norm and value is norm.outputs[0] and is_ranked(norm) else None


def _affine(b: Builder, node: ir.Node) -> ir.Value | None:
    """Absorb a gain or a shift that follows a norm which has none."""
    y, weight = sorted((required(node), required(node, 1)), key=is_constant)
    back = made_only_for(y, "Transpose")
    norm = _only_norm(required(back) if back else y)
    if norm is None or operand(norm, 2) is not None:
        return None
    x, gain = required(norm), required(norm, 1)
    perm = transpose_perm(back) if back else axes.identity(rank(x))
    over = [perm.index(axis) for axis in range(attribute(norm, "axis", -1) % rank(x), rank(x))]
    if over != sorted(over) or not spans(weight, y, over):
        return None
    weight = weights.reshape(weight, [dims(y)[axis] for axis in over])  # type: ignore[misc]
    if kind(node) == "Mul" and is_placeholder(gain, 1):
        return b.transpose(b.like(norm, x, weight), perm)
    if kind(node) == "Add" and kind(norm) == _LAYER_NORM:
        return b.transpose(b.like(norm, x, gain, weight), perm)
    return None


def _drop_upcast(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drop the casts around a 16-bit norm. The layers compute their statistics in float32."""
    norm = _only_norm(node.inputs[0])
    widening = made_by(norm.inputs[0], "Cast") if norm else None
    if norm is None or widening is None or operand(norm, 2) is not None:
        return None
    x, gain = required(widening), required(norm, 1)
    is_half = x.dtype == node.outputs[0].dtype and dtypes.is_half(x.dtype)
    if not is_half or dtype(gain) != np.float32 or not is_placeholder(gain, 1):
        return None
    return b.like(norm, x, b.constant(np.ones(weights.shape_of(gain)), x))


def _standard_rms_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    x, gain, last = required(node), required(node, 1), rank(required(node)) - 1
    plain = attribute(node, "axis", -1) in (-1, last) and x.dtype == gain.dtype
    if not plain or not spans(gain, x, [last]):
        return None
    return b.op(RMS_NORM, x, weights.reshape(gain, [-1]), epsilon=attribute(node, "epsilon", 1e-5))


def _has(target: Target, operator: str) -> bool:
    if target.layout is None:  # it writes ONNX
        return operator == _LAYER_NORM
    return operator in target.table.entries
