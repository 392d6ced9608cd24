"""Normalisations, spelled out. Statistics of float16 data are taken in float32."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import END, Builder
from irconv.core.graph import rank
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition


def _moments(b: Builder, x: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value]:
    mean = b.ReduceMean(x, axes)
    centred = b.Sub(x, mean)
    return mean, b.ReduceMean(b.Mul(centred, centred), axes)


def _standardised(b: Builder, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    wide = common.upcast_half(b, x)
    mean, variance = _moments(b, wide, axes)
    return b.cast(b.Div(b.Sub(wide, mean), b.Sqrt(b.Add(variance, epsilon))), x)


def _per_channel(b: Builder, vector: ir.Value, x: ir.Value) -> ir.Value:
    return b.Reshape(b.cast(vector, x), [-1, *[1] * (rank(x) - 2)])


def _affine(b: Builder, x: ir.Value, gain: ir.Value, shift: ir.Value) -> ir.Value:
    return b.Add(b.Mul(x, _per_channel(b, gain, x)), _per_channel(b, shift, x))


@decomposition("BatchNormalization", outputs=3)
def batch_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value,
    *running: ir.Value,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> list[ir.Value]:
    wide = common.upcast_half(b, x)
    if training_mode:
        mean, variance = _moments(b, wide, [0, *range(2, rank(x))])
    else:
        mean, variance = (_per_channel(b, value, wide) for value in running)
    y = b.Div(b.Sub(wide, mean), b.Sqrt(b.Add(variance, epsilon)))
    updated = [
        b.Add(b.Mul(old, momentum), b.Mul(b.cast(b.Reshape(new, [-1]), old), 1 - momentum))
        for old, new in zip(running, (mean, variance), strict=True)
    ]
    return [b.cast(_affine(b, y, gain, shift), x), *updated]


@decomposition("InstanceNormalization")
def instance_norm(
    b: Builder, node: ir.Node, x: ir.Value, gain: ir.Value, shift: ir.Value, *, epsilon: float
) -> ir.Value:
    return _affine(b, _standardised(b, x, list(range(2, rank(x))), epsilon), gain, shift)


@decomposition("GroupNormalization", reads=["stash_type"])
def group_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value,
    *,
    epsilon: float,
    num_groups: int,
) -> ir.Value:
    shape = b.vector(b.size(x, 0), num_groups, b.Div(b.size(x, 1), num_groups), b.Shape(x, start=2))
    y = _standardised(b, b.Reshape(x, shape), list(range(2, rank(x) + 1)), epsilon)
    return _affine(b, b.Reshape(y, b.Shape(x)), gain, shift)


@decomposition("LayerNormalization", reads=["stash_type"], outputs=3)
def layer_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value | None = None,
    *,
    axis: int,
    epsilon: float,
) -> list[ir.Value]:
    wide = common.upcast_half(b, x)
    mean, variance = _moments(b, wide, list(range(axis % rank(x), rank(x))))
    inverse = b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))
    y = b.Mul(b.cast(b.Mul(b.Sub(wide, mean), inverse), x), gain)
    y = y if shift is None else b.Add(y, shift)
    return [y, b.cast(mean, np.float32), b.cast(inverse, np.float32)]


@decomposition("LpNormalization")
def lp_norm(b: Builder, node: ir.Node, x: ir.Value, *, axis: int, p: int) -> ir.Value:
    wide = common.upcast_half(b, x)
    total = b.ReduceSum(b.Abs(wide) if p == 1 else b.Mul(wide, wide), [axis])
    norm = total if p == 1 else b.Sqrt(total)
    return b.cast(b.Div(wide, b.Where(b.Equal(norm, 0), 1, norm)), x)


@decomposition("MeanVarianceNormalization")
def mean_variance_norm(b: Builder, node: ir.Node, x: ir.Value, *, axes: list[int]) -> ir.Value:
    wide = common.upcast_half(b, x)
    mean, variance = _moments(b, wide, axes)
    return b.cast(b.Div(b.Sub(wide, mean), b.Add(b.Sqrt(variance), 1e-9)), x)


@decomposition("LRN")
def local_response(
    b: Builder, node: ir.Node, x: ir.Value, *, size: int, alpha: float, beta: float, bias: float
) -> ir.Value:
    wide = common.upcast_half(b, x)
    squares = b.pad(b.Mul(wide, wide), [((size - 1) // 2, size // 2), *[(0, 0)] * (rank(x) - 2)])
    neighbours = [b.slice(squares, 1, start, start + 1 - size or END) for start in range(size)]
    level = b.Add(b.Mul(functools.reduce(b.Add, neighbours), alpha / size), bias)
    return b.cast(b.Div(wide, b.Pow(level, b.constant(beta, wide))), x)
