"""The fused activations, normalisations and products that onnxruntime's optimiser writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import Builder
from irconv.core.graph import attributes, is_used, rank
from irconv.core.ops import limits, operators, windows
from irconv.core.ops.support import limit
from irconv.passes.decompose import common, quantisation
from irconv.passes.decompose.registry import contrib_op, decomposition

# The activations that can be fused, and the names of their parameters.
_PARAMETERS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def biased(b: Builder, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    """Add an optional bias."""
    return x if bias is None else b.Add(x, bias)


@contrib_op("Gelu", "BiasGelu", "FastGelu")
def gelu(b: Builder, node: ir.Node, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return b.Gelu(biased(b, x, bias), approximate="tanh" if node.op_type == "FastGelu" else None)


@contrib_op("QuickGelu")
def quick_gelu(b: Builder, node: ir.Node, x: ir.Value, *, alpha: float = 1.702) -> ir.Value:
    return b.op(operators.SILU, x) if alpha == 1 else b.Mul(x, b.Sigmoid(b.Mul(x, alpha)))


@contrib_op("BiasAdd")
def bias_add(b: Builder, node: ir.Node, x: ir.Value, bias: ir.Value, skip: ir.Value) -> ir.Value:
    return b.Add(b.Add(x, bias), skip)


def _by_root_mean_square(
    b: Builder, x: ir.Value, scale: ir.Value, axis: int, epsilon: float
) -> list[ir.Value]:
    """The normalised tensor, and the inverse RMS that it was multiplied by."""
    wide = common.upcast_half(b, x)
    mean = b.ReduceMean(b.Mul(wide, wide), list(range(axis % rank(x), rank(x))))
    factor = b.Reciprocal(b.Sqrt(b.Add(mean, epsilon)))
    return [b.Mul(b.cast(b.Mul(wide, factor), scale), scale), b.cast(factor, np.float32)]


@decomposition(
    "SimplifiedLayerNormalization",  # onnxruntime puts this one in the standard domain
    unless=[common.UNRANKED_INPUTS],
    reads=["stash_type"],
    outputs=2,
    needs_ranks=False,
)
def simplified_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    scale: ir.Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[ir.Value]:
    return _by_root_mean_square(b, x, scale, axis, epsilon)


@limit("its statistics as outputs")
def STATISTICS(node: ir.Node) -> bool:
    return any(map(is_used, node.outputs[1:3]))


@contrib_op("SkipLayerNormalization", unless=[STATISTICS], outputs=4)
def skip_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    shift: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[ir.Value | None]:
    total = b.Add(biased(b, x, bias), skip)
    return [b.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total]


@contrib_op("SkipSimplifiedLayerNormalization", unless=[STATISTICS], outputs=4)
def skip_simplified_norm(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[ir.Value | None]:
    total = b.Add(biased(b, x, bias), skip)
    return [_by_root_mean_square(b, total, scale, -1, epsilon)[0], None, None, total]


@contrib_op("EmbedLayerNormalization", reads=["mask_index_type"], outputs=3)
def embed_and_norm(
    b: Builder,
    node: ir.Node,
    ids: ir.Value,
    segment_ids: ir.Value | None,
    words: ir.Value,
    positions: ir.Value,
    segments: ir.Value | None,
    scale: ir.Value,
    shift: ir.Value,
    mask: ir.Value | None = None,
    position_ids: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[ir.Value]:
    places = position_ids or common.arange(b, b.size(ids, 1))
    total = b.Add(b.Gather(words, ids), b.Gather(positions, places))
    if segment_ids and segments:
        total = b.Add(total, b.Gather(segments, segment_ids))
    if mask is None:
        lengths = common.full(b, b.size(ids, 0), 0, np.int32)
    else:
        lengths = b.ReduceSum(b.cast(b.Equal(mask, 1), np.int32), [1], keepdims=0)
    return [b.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total]


def _activate(b: Builder, x: ir.Value, name: str | None, given: Sequence[float | None]) -> ir.Value:
    if name is None:
        return x
    if name == "Clip":
        return b.Clip(x, *given)
    return b.op(name, x, **dict(zip(_PARAMETERS[name], given, strict=False)))


@contrib_op(
    "FusedConv",
    unless=[limits.attribute_outside("activation", None, "Clip", *_PARAMETERS)],
    reads=[*windows.ATTRIBUTES, "group"],
)
def fused_conv(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
) -> ir.Value:
    settings = attributes(node) | {"activation": None, "activation_params": None}
    y = biased(b, b.Conv(x, w, bias, **settings), residual)
    return _activate(b, y, activation, activation_params)


@contrib_op(
    "FusedGemm",
    unless=[limits.attribute_outside("activation", None, *_PARAMETERS)],
    reads=["alpha", "beta", "transA", "transB"],
)
def fused_gemm(
    b: Builder,
    node: ir.Node,
    *inputs: ir.Value | None,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> ir.Value:
    settings = {k: v for k, v in attributes(node).items() if not k.startswith("activation")}
    y = b.Gemm(*inputs, **settings)
    return _activate(b, y, activation, (activation_alpha, activation_beta))


@contrib_op("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> ir.Value:
    def arranged(x: ir.Value, rows_first: int, transposed: int) -> ir.Value:
        if rank(x) < 2:
            return x
        *batch, row, column = axes.moving(rank(x), 0, -2) if rows_first else range(rank(x))
        return b.transpose(x, [*batch, column, row] if transposed else [*batch, row, column])

    y = quantisation.matmul(b, arranged(x, transBatchA, transA), arranged(w, transBatchB, transB))
    return y if alpha == 1 else b.Mul(y, alpha)
