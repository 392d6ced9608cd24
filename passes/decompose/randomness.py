"""Random operators, from uniform and normal noise in the shape of another tensor."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attributes, kind
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition


@decomposition("RandomNormal", reads=["dtype", "mean", "scale", "seed"])
@decomposition("RandomUniform", reads=["dtype", "high", "low", "seed"])
def noise(b: Builder, node: ir.Node, *, shape: list[int]) -> ir.Value:
    settings = attributes(node) | {"shape": None, "dtype": None}
    return b.op(f"{kind(node)}Like", common.full(b, shape, 0, node.outputs[0]), **settings)


@decomposition("Bernoulli", reads=["dtype"])
def bernoulli(b: Builder, node: ir.Node, x: ir.Value, *, seed: float | None = None) -> ir.Value:
    chance = common.upcast_half(b, x)
    return b.cast(b.Less(b.RandomUniformLike(chance, seed=seed), chance), node.outputs[0])


@decomposition("Multinomial", reads=["dtype"])
def multinomial(
    b: Builder, node: ir.Node, logits: ir.Value, *, sample_size: int, seed: float | None = None
) -> ir.Value:
    """A draw's class is the number of cumulative probabilities that it reaches."""
    bounds = b.Unsqueeze(b.CumSum(b.Softmax(common.upcast_half(b, logits), axis=1), 1), [1])
    blank = common.full(b, b.vector(b.size(logits, 0), sample_size, 1), 0, bounds)
    draws = b.Mul(b.RandomUniformLike(blank, seed=seed), b.slice(bounds, 2, -1))
    reached = b.cast(b.GreaterOrEqual(draws, b.slice(bounds, 2, 0, -1)), np.int64)
    return b.cast(b.ReduceSum(reached, [2], keepdims=0), node.outputs[0])


@decomposition("Dropout", outputs=2)
def dropout(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    ratio: ir.Value | None = None,
    training: ir.Value | None = None,
    *,
    seed: int | None = None,
) -> list[ir.Value]:
    if training is None:
        return [x, b.Expand(True, b.Shape(x))]
    wide = common.upcast_half(b, x)
    rate = b.Where(training, b.cast(ratio or b.constant(0.5), wide), 0)
    draws = b.RandomUniformLike(wide, seed=None if seed is None else float(seed))
    kept = b.GreaterOrEqual(draws, rate)
    return [b.cast(b.Where(kept, b.Div(wide, b.Sub(1, rate)), 0), x), kept]
