"""Recognise the GroupNorm that exporters spell out, whose Reshapes pin the layout.

y = Reshape(InstanceNormalization(Reshape(x, [0, groups, -1]), 1, 0), Shape(x)) * gain + shift
    ->  y = GroupNormalization(x, gain, shift)

TensorFlow splits the last axis instead, and takes the moments itself. Moments over each channel's
own pixels are an InstanceNorm.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import axes, provenance, weights, work_limits
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    constant,
    dims,
    is_constant,
    kind,
    made_by,
    made_only_for,
    rank,
    required,
)
from irconv.passes.idioms.moments import spans, standardised
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "raise-group-norm",
    "Recognise a spelled-out GroupNorm, for targets that have the layer",
    applies=lambda goal: (
        goal.target.layout is not None and "GroupNormalization" in goal.target.table.entries
    ),
)


def _is_all(value: ir.Value | None, number: int) -> bool:
    """Whether every element equals the number, and training cannot change that."""
    known = None if provenance.is_trained(value) else constant(value)
    return known is not None and bool((known == number).all())


@rules.on("Reshape")
def groups(b: Builder, node: ir.Node) -> ir.Value | None:
    norm = made_only_for(node.inputs[0], "InstanceNormalization")
    if norm is None or not (_is_all(norm.inputs[1], 1) and _is_all(norm.inputs[2], 0)):
        return None
    split, shape = made_by(norm.inputs[0], "Reshape"), dims(node.outputs[0])
    if split is None or (x := required(split)).shape is None or dims(x) != shape or len(shape) < 3:
        return None
    (batch, count), channels = dims(norm.outputs[0])[:2], shape[1]
    if not (isinstance(count, int) and isinstance(channels, int)):
        return None
    if batch != shape[0] or channels % count or channels > work_limits.LONGEST_TABLE:
        return None
    gain, shift = (b.constant(np.full(channels, number), x) for number in (1, 0))
    epsilon = attribute(norm, "epsilon")
    return b.GroupNormalization(x, gain, shift, num_groups=count, epsilon=epsilon)


@rules.on("Add", "Sub", "Mul", "Div")
def by_moments(b: Builder, node: ir.Node) -> ir.Value | None:
    found = standardised(node.outputs[0])
    if found is None or found[0].mean is None or len(found[0].over) < 2:
        return None
    std, *held = found
    x, last, split = std.x, rank(std.x) - 1, made_by(std.x, "Reshape")
    kept = [axis for axis in range(1, last + 1) if axis not in std.over]
    if 0 in std.over or len(kept) != 1:
        return None
    same_lead = split and dims(x)[:-2] == tuple(required(split).shape or ())[:-1]
    if split and same_lead and kept == [last - 1] and rank(required(split)) == last:
        data, perm, channel_axes = required(split), axes.to_first(last), [last - 1, last]
    elif kept in ([1], [last]):
        data, perm, channel_axes = x, axes.moving(last + 1, kept[0], 1), kept
    else:
        return None
    channels, count = dims(data)[perm[1]], dims(x)[kept[0]]
    if not (isinstance(channels, int) and isinstance(count, int) and 3 <= rank(data) <= 5):
        return None
    if not all(spans(weight, x, channel_axes) for weight in held if weight):
        return None
    gain, shift = (
        weights.reshape(weight, [-1]) if weight else b.constant(np.full(channels, number), x)
        for weight, number in zip(held, (1, 0), strict=True)
    )
    b.origin = provenance.node_origin(std.root)
    operator = "InstanceNormalization" if data is x else "GroupNormalization"
    groups = None if data is x else count
    inputs = b.transpose(data, perm), gain, shift
    y = b.op(operator, *inputs, num_groups=groups, epsilon=float(std.epsilon))
    y = b.transpose(y, axes.inverse(perm))
    return b.like(split, y, split.inputs[1]) if split and data is not x else y


@rules.on("Mul", "Add")
def affine(b: Builder, node: ir.Node) -> ir.Value | None:
    index = int(is_constant(node.inputs[0]))
    norm = made_only_for(node.inputs[index], "GroupNormalization", "InstanceNormalization")
    weight = required(node, 1 - index)
    if norm is None or not is_constant(weight):
        return None
    x, gain, shift = (required(norm, i) for i in range(3))
    per_channel = (1, dims(x)[1], *[1] * (rank(x) - 2))
    if dims(weight) not in (per_channel, per_channel[1:]) or not _is_all(shift, 0):
        return None
    if kind(node) == "Add":
        return b.like(norm, x, gain, weights.reshape(weight, [-1]))
    return b.like(norm, x, weights.reshape(weight, [-1]), shift) if _is_all(gain, 1) else None
