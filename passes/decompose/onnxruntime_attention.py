"""The attention operators that onnxruntime's optimiser writes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, dims, operand, rank, required
from irconv.core.ops import limits, operators
from irconv.core.ops.support import Limit, limit
from irconv.passes.decompose import common
from irconv.passes.decompose.onnxruntime_fused import biased
from irconv.passes.decompose.registry import contrib_op

SETTINGS = ("mask_filter_value", "num_heads", "scale", "unidirectional")  # what `_attend` reads


def _high_rank_mask(index: int) -> Limit:
    return Limit(
        "a mask of over three axes",
        lambda node: operand(node, index) and rank(required(node, index)) > 3,
    )


def _split_heads(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Turn (batch, tokens, features) into (batch, heads, tokens, head size)."""
    heads, width = attribute(node, "num_heads"), dims(x)[2]
    parted = b.Reshape(x, [0, 0, heads, width // heads if isinstance(width, int) else -1])
    return b.transpose(parted, (0, 2, 1, 3))


def _visible(b: Builder, mask: ir.Value, scores: ir.Value) -> ir.Value:
    """Which keys may be seen. A mask has a flag per key, or per row an end and maybe a start."""
    if rank(mask) > 1:
        return b.Unsqueeze(b.Greater(mask, 0), [1, 2] if rank(mask) == 2 else [1])
    mask, batch, keys = b.cast(mask, np.int64), b.size(scores, 0), common.positions(b, scores, 3)
    visible = b.Less(keys, common.along(b, b.slice(mask, 0, 0, batch), 0, 4))
    if dims(mask)[0] == dims(scores)[0]:
        return visible
    has_starts = b.Equal(b.size(mask, 0), b.Mul(batch, 2))
    starts = b.Where(has_starts, b.slice(mask, 0, b.Neg(batch)), 0)
    return b.And(visible, b.GreaterOrEqual(keys, common.along(b, starts, 0, 4)))


def _attend(
    b: Builder,
    node: ir.Node,
    parts: tuple[ir.Value, ir.Value, ir.Value],
    earlier: ir.Value | int,
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    """`earlier` is the number of keys that come before the first query."""
    query, key, value = parts
    scale = attribute(node, "scale") or b.Reciprocal(b.Sqrt(b.cast(b.size(query, 3), query)))
    scores = biased(b, b.Mul(b.MatMul(query, b.transpose(key, (0, 1, 3, 2))), scale), bias)
    if mask is not None:
        penalty = b.constant(attribute(node, "mask_filter_value", -10000.0), scores)
        scores = b.Add(scores, b.Where(_visible(b, mask, scores), 0, penalty))
    if attribute(node, "unidirectional"):
        asking = common.positions(b, scores, 2)
        is_past = b.LessOrEqual(common.positions(b, scores, 3), b.Add(asking, earlier))
        is_last = b.Equal(b.Add(asking, 1), b.size(query, 2))  # it sees even surplus keys
        scores = b.Where(b.Or(is_past, is_last), scores, -np.inf)
    mixed = b.transpose(b.MatMul(b.Softmax(scores, axis=-1), value), (0, 2, 1, 3))
    return b.Reshape(mixed, b.vector(0, 0, common.volume(b, mixed, (2, 3))))


@contrib_op(
    "Attention",
    unless=[
        limits.attribute_outside("do_rotary", 0),
        limits.attribute_outside("past_present_share_buffer", 0),
        _high_rank_mask(3),
    ],
    reads=[*SETTINGS, "do_rotary", "past_present_share_buffer", "rotary_embedding_dim"],
    outputs=2,
)
def attention(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    past: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    *,
    qkv_hidden_sizes: list[int] | None = None,
) -> list[ir.Value]:
    projected = b.op(operators.LINEAR, x, b.transpose(weight, (1, 0)), bias)
    widths = qkv_hidden_sizes or b.Expand(b.Div(b.size(weight, 1), 3), [3])
    parts = b.multi("Split", 3, projected, widths, axis=-1)
    query, key, value = (_split_heads(b, node, part) for part in parts)
    if past is not None:
        key = b.Concat(b.Gather(past, 0), key, axis=2)
        value = b.Concat(b.Gather(past, 1), value, axis=2)
    y = _attend(b, node, (query, key, value), b.size(past, 3) if past else 0, mask, score_bias)
    return [y, common.stack(b, [key, value], 0)]


@limit("packed queries, keys or values")
def PACKED(node: ir.Node) -> bool:
    return rank(required(node)) != 3 or operand(node, 2) is None


@contrib_op("MultiHeadAttention", unless=[PACKED, _high_rank_mask(4)], reads=SETTINGS, outputs=3)
def multi_head_attention(
    b: Builder,
    node: ir.Node,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    past_key: ir.Value | None = None,
    past_value: ir.Value | None = None,
) -> list[ir.Value]:
    def prepared(index: int, x: ir.Value, past: ir.Value | None) -> ir.Value:
        if rank(x) == 4:  # a cache, which has its heads and its bias
            return x
        start = b.Mul(b.size(query, 2), index)
        own = bias and b.slice(bias, 0, start, b.Add(start, b.size(x, 2)))
        x = _split_heads(b, node, biased(b, x, own))
        return x if past is None else b.Concat(past, x, axis=2)

    parts = prepared(0, query, None), prepared(1, key, past_key), prepared(2, value, past_value)
    y = _attend(b, node, parts, b.size(past_key, 2) if past_key else 0, mask, score_bias)
    return [y, *parts[1:]]
