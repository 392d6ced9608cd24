"""Attention layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import dtype, rank
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.registry import lowering
from irconv.frontends.keras.layers.activations import masked_softmax
from irconv.frontends.keras.layers.noise import add_dropout
from irconv.frontends.keras.versions import stock_name


def _causal(b: LayerBuilder, query: ir.Value, value: ir.Value) -> ir.Value:
    rows, columns = (b.Range(0, b.Squeeze(b.size(x, 1), [0]), 1) for x in (query, value))
    return b.GreaterOrEqual(b.Unsqueeze(rows, [0, 2]), b.Unsqueeze(columns, [0, 1]))


def _all_of(b: LayerBuilder, masks: Sequence[ir.Value | None]) -> ir.Value | None:
    given = [b.cast(mask, np.bool_) for mask in masks if mask is not None]
    return functools.reduce(b.And, given) if given else None


@lowering(
    "MultiHeadAttention",
    reads="num_heads key_dim value_dim dropout use_bias output_shape attention_axes "
    "query_shape key_shape value_shape",
    mask=lambda b, layer, query, mask: mask if b.keras.is_2 else None,
)
def multi_head(
    b: LayerBuilder,
    layer: Any,
    query: ir.Value,
    *,
    value: ir.Value,
    key: ir.Value | None = None,
    query_mask: ir.Value | None = None,
    value_mask: ir.Value | None = None,
    key_mask: ir.Value | None = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    query_mask = b.masks.get(query)  # Keras reads it there, whatever it is given
    if b.keras.is_2:
        value_mask, key_mask = b.masks.get(value), key and b.masks.get(key)
    else:  # Keras 3 takes the masks off these tensors, for their later readers too
        b.masks.update(dict.fromkeys([query, value, key or value]))
    masks = [
        query_mask and b.Unsqueeze(query_mask, [-1]),
        *(mask and b.Unsqueeze(mask, [-2]) for mask in (value_mask, key_mask)),
        _causal(b, query, value) if use_causal_mask else None,
        None if attention_mask is None else b.tensor(attention_mask),
    ]
    mask = _all_of(b, masks)
    parts, config = internals.attention_parts(layer, b.keras.is_2), layer.get_config()
    q, k = b.call(parts.query, query), b.call(parts.key, key or value)
    v, is_sequence = b.call(parts.value, value), rank(query) == 3
    if is_sequence:
        scores = b.MatMul(b.transpose(q, (0, 2, 1, 3)), b.transpose(k, (0, 2, 3, 1)))
    else:
        scores = b.Einsum(k, q, equation=parts.score_equation)
    scores = b.Mul(scores, 1 / math.sqrt(config["key_dim"]))
    while mask is not None and rank(mask) < rank(scores):
        mask = b.Unsqueeze(mask, [-2 * len(config["attention_axes"]) - 1])
    is_fused = is_sequence and not (b.keras.is_2 or config["dropout"] or return_attention_scores)
    if is_fused and mask is not None:  # the fused path treats a fully masked row otherwise
        scores, mask = b.Where(mask, scores, dtypes.finfo(dtype(scores)).min / 2), None
    probabilities = b.call(parts.softmax, scores, mask=mask)
    b.masks[probabilities] = None
    kept = b.call(parts.dropout, probabilities) if config["dropout"] else probabilities
    if is_sequence:
        mixed = b.transpose(b.MatMul(kept, b.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))
    else:
        mixed = b.Einsum(kept, v, equation=parts.combine_equation)
    y = b.call(parts.output, mixed)
    b.masks[y] = query_mask
    return (y, probabilities) if return_attention_scores else y


@lowering(
    "Attention",
    "AdditiveAttention",
    reads="use_scale score_mode dropout",
    mask=lambda b, layer, inputs, masks: masks and masks[0],
)
def single_head(
    b: LayerBuilder,
    layer: Any,
    inputs: Sequence[ir.Value],
    *,
    mask: Sequence[ir.Value | None] = (None, None),
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    query, value, key = [*inputs, inputs[1]][:3]
    if rank(query) != 3 or rank(value) != 3 or getattr(layer, "causal", False):
        raise Unhandled
    if any(part is not None and rank(part) != 2 for part in mask[:2]):
        raise Unhandled
    scores = _scores(b, layer, query, key)
    causal = _causal(b, query, key) if use_causal_mask else None
    if (kept := _all_of(b, [mask[1] and b.Unsqueeze(mask[1], [1]), causal])) is None:
        probabilities = b.Softmax(scores, axis=-1)
    else:
        probabilities = masked_softmax(b, scores, kept, -1, adds=b.keras.is_2)
    probabilities, plain = add_dropout(b, probabilities, layer.dropout), probabilities
    y = b.MatMul(probabilities, value)
    y = b.Where(b.Unsqueeze(b.cast(mask[0], np.bool_), [2]), y, 0) if mask[0] else y
    return (y, probabilities if b.modes else plain) if return_attention_scores else y


def _scores(b: LayerBuilder, layer: Any, query: ir.Value, key: ir.Value) -> ir.Value:
    def scaled(x: ir.Value) -> ir.Value:
        return b.Mul(x, b.weight(layer.scale, x)) if layer.use_scale else x

    is_additive = stock_name(layer) == "AdditiveAttention"
    if not is_additive and layer.score_mode == "dot":
        return scaled(b.MatMul(query, b.transpose(key, (0, 2, 1))))
    sums = b.Add(b.Unsqueeze(query, [2]), b.Unsqueeze(key, [1]))
    if is_additive:
        return b.ReduceSum(scaled(b.Tanh(sums)), [3], keepdims=0)
    total = b.ReduceSum(b.Tanh(scaled(sums)), [3], keepdims=0)
    return b.Mul(total, b.weight(layer.concat_score_weight, total))
