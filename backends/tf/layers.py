"""Operators with weights, other than convolutions."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, lowering, tf
from irconv.core import weights
from irconv.core.graph import dtype, rank
from irconv.core.ops import limits
from irconv.core.ops.operators import LINEAR


@lowering(LINEAR, unless=[limits.COMPUTED_WEIGHTS, limits.HALVES])
def linear(
    g: Graph, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> Tensor:
    y = tf.matmul(g[x], g[weights.transpose(weight, (1, 0))])
    return y if bias is None else tf.nn.bias_add(y, g[bias])


@lowering(
    "BatchNormalization",
    unless=[limits.COMPUTED_WEIGHTS, limits.MIXED_DTYPES, limits.HALVES],
    reads=["momentum"],
)
def batch_norm(
    g: Graph, node: ir.Node, x: ir.Value, *statistics: ir.Value, epsilon: float
) -> Tensor:
    gain, shift, mean, variance = (g[value] for value in statistics)
    if rank(x) == 4 and dtype(x) == np.float32:
        # The fused kernel's wrapper would raise an epsilon below 1.001e-5.
        names = {"scale": gain, "offset": shift, "mean": mean, "variance": variance}
        return tf.raw_ops.FusedBatchNormV3(x=g[x], **names, epsilon=epsilon, is_training=False).y
    return tf.nn.batch_normalization(g[x], mean, variance, shift, gain, epsilon)
