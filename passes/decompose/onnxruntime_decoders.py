"""The attention and the rotary embedding of the decoders that onnxruntime-genai writes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, dims, dtype, operand, rank, required
from irconv.core.ops import limits, operators
from irconv.core.ops.operators import SWAP_HEADS
from irconv.core.ops.support import Limit, limit
from irconv.passes.decompose import common
from irconv.passes.decompose.onnxruntime_fused import biased
from irconv.passes.decompose.registry import contrib_op


def _fixed_width(x: ir.Value) -> int:
    width = dims(x)[-1]
    assert isinstance(width, int)
    return width


def _free_width(*indices: int) -> Limit:
    def applies(node: ir.Node) -> bool:
        given = filter(None, (operand(node, index) for index in indices))
        return not all(isinstance(dims(x)[-1], int) for x in given)

    return Limit("a free number of features", applies)


def _split_heads(b: Builder, x: ir.Value, size: int) -> ir.Value:
    """Turn (batch, tokens, features) into (batch, heads, tokens, size)."""
    return b.transpose(b.Reshape(x, [0, 0, _fixed_width(x) // size, size]), SWAP_HEADS)


def _merge_heads(b: Builder, x: ir.Value) -> ir.Value:
    return b.Reshape(b.transpose(x, SWAP_HEADS), [0, 0, dims(x)[1] * dims(x)[3]])


def _angles(b: Builder, positions: ir.Value, *tables: ir.Value) -> list[ir.Value]:
    """The rows of each table at (batch, tokens) positions, with an axis for the heads."""
    return [b.Unsqueeze(b.Gather(table, positions), [1]) for table in tables]


def _rotate(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: int) -> ir.Value:
    """Rotate as many pairs of each head's first features as there are angles."""
    pairs = _fixed_width(cos)
    if interleaved:
        real, imaginary = (b.slice(x, 3, start, 2 * pairs, 2) for start in (0, 1))
    else:
        real, imaginary = (b.slice(x, 3, start, start + pairs) for start in (0, pairs))
    parts = [
        b.Sub(b.Mul(real, cos), b.Mul(imaginary, sin)),
        b.Add(b.Mul(imaginary, cos), b.Mul(real, sin)),
    ]
    if interleaved:
        parts = [b.Reshape(common.stack(b, parts, 4), [0, 0, 0, 2 * pairs])]
    if 2 * pairs < _fixed_width(x):
        parts.append(b.slice(x, 3, 2 * pairs))
    return b.Concat(*parts, axis=3) if len(parts) > 1 else parts[0]


@limit("tables that are wider than the rotated features")
def WIDE_TABLES(node: ir.Node) -> bool:
    return attribute(node, "rotary_embedding_dim", 0) not in (0, 2 * dims(required(node, 2))[-1])


@contrib_op(
    "RotaryEmbedding",
    unless=[
        _free_width(0, 2),
        WIDE_TABLES,
        limits.attribute_outside("is_packed_batching", 0),
        limits.attribute_outside("scale", 1.0),
    ],
    reads=["is_packed_batching", "rotary_embedding_dim", "scale"],
)
def rotary_embedding(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    positions: ir.Value,
    cos: ir.Value,
    sin: ir.Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
) -> ir.Value:
    heads = x
    if rank(x) == 3:
        size = _fixed_width(x) // num_heads if num_heads else 2 * _fixed_width(cos)
        heads = _split_heads(b, x, size)
    if rank(positions) < 2:  # that of the first token
        positions = b.Add(b.Reshape(positions, [1, 1]), common.arange(b, b.size(heads, 2)))
    cos, sin = _angles(b, positions, cos, sin)
    y = _rotate(b, heads, cos, sin, interleaved)
    return _merge_heads(b, y) if rank(x) == 3 else y


def _append(
    b: Builder, past: ir.Value | None, new: ir.Value, slots: ir.Value, start: ir.Value
) -> ir.Value:
    """A cache whose rows keep their `past` up to `start`, then hold `new`, and then zeros."""
    if past is None:
        return new
    joined = b.pad(b.Concat(past, new, axis=2), [(0, 1), (0, 0)])
    in_new = b.Min(b.Sub(slots, start), b.size(new, 2))
    index = b.Where(b.Less(slots, start), slots, b.Add(in_new, b.size(past, 2)))
    shape = b.vector(1, b.size(new, 1), 1, b.size(new, 3))
    return b.GatherElements(joined, b.Expand(b.Unsqueeze(index, [1, 3]), shape), axis=2)


def _is_plain(node: ir.Node) -> bool:
    """Whether the weights are an ordinary softmax of the scores."""
    is_smooth = attribute(node, "smooth_softmax") == 1 or operand(node, 11) is not None
    return attribute(node, "softcap", 0.0) <= 0 and not is_smooth


def _visible(
    b: Builder, node: ir.Node, slots: ir.Value, places: ir.Value, last: ir.Value
) -> ir.Value:
    """Which slots of the cache the tokens at `places` see, as (batch, 1, tokens, slots)."""
    places, last = b.Unsqueeze(places, [1, 3]), b.Unsqueeze(last, [1, 3])
    if not _is_plain(node):  # in this kernel, the window of a padding token stays at the last
        places = b.Min(places, last)
    visible = b.LessOrEqual(slots, b.Min(places, last) if attribute(node, "causal", 1) else last)
    if (window := attribute(node, "local_window_size", -1)) >= 0:
        visible = b.And(visible, b.Greater(slots, b.Sub(places, window)))
    return visible


def _attend(
    b: Builder,
    node: ir.Node,
    parts: tuple[ir.Value, ir.Value, ir.Value],
    visible: ir.Value,
    bias: ir.Value | None,
    sink: ir.Value | None,
) -> ir.Value:
    """`sink` is each head's score for one more key, whose value is zero."""
    query, key, value = parts
    heads, softcap = attribute(node, "num_heads"), attribute(node, "softcap", 0.0)
    groups = heads // attribute(node, "kv_num_heads")
    scale = attribute(node, "scale") or _fixed_width(query) ** -0.5
    if _is_plain(node):
        has_window = attribute(node, "local_window_size", -1) >= 0  # padding may then see no key
        mask = visible if bias is None else b.Where(visible, bias, -np.inf)
        rows = "zero" if has_window or bias is not None else None
        settings = {"scale": scale, "causal": 0, "groups": groups, "fully_masked_rows": rows}
        return b.op(operators.ATTENTION, *parts, mask, **settings)
    query, key, value = (common.upcast_half(b, x) for x in parts)
    if groups > 1:
        key, value = (b.Gather(x, np.arange(heads) // groups, axis=1) for x in (key, value))
    scores = b.Mul(b.MatMul(query, b.transpose(key, (0, 1, 3, 2))), scale)
    if softcap > 0:
        scores = b.Mul(b.Tanh(b.Div(scores, softcap)), softcap)
    scores = b.Where(visible, biased(b, scores, bias and b.cast(bias, scores)), -np.inf)
    if sink is None:
        weights = b.Softmax(scores, axis=-1)
    else:
        column = b.vector(common.sizes(b, query, range(3)), 1)
        sinks = b.Expand(common.along(b, b.cast(sink, scores), 1, 4), column)
        weights = b.slice(b.Softmax(b.Concat(sinks, scores, axis=3), axis=-1), 3, 1)
    return b.cast(b.MatMul(weights, value), parts[0])


def _present(description: str, *indices: int) -> Limit:
    return Limit(description, lambda node: any(operand(node, index) for index in indices))


@limit("a quantised cache")
def QUANTISED_CACHE(node: ir.Node) -> bool:
    past = operand(node, 3)
    is_scaled = any(attribute(node, f"{x}_quant_type", "NONE") != "NONE" for x in "kv")
    return is_scaled or (past is not None and dtype(past) != dtype(required(node)))


@contrib_op(
    "GroupQueryAttention",
    unless=[
        _free_width(0, 1, 2, 7),
        QUANTISED_CACHE,
        _present("norms of queries and keys", 14, 15),
        _present("query_seqlens", 16),
        limits.attribute_outside("sliding_window_cache", 0),
        Limit("a window of 0", lambda node: attribute(node, "local_window_size") == 0),
    ],
    reads=[
        *("causal", "local_window_size", "scale", "sliding_window_cache", "softcap", "qk_output"),
        *("k_quant_type", "v_quant_type", "kv_cache_bit_width", "qk_norm_epsilon"),
    ],
    outputs=3,
)
def group_query_attention(
    b: Builder,
    node: ir.Node,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_key: ir.Value | None,
    past_value: ir.Value | None,
    last: ir.Value,
    total: ir.Value,
    cos: ir.Value | None = None,
    sin: ir.Value | None = None,
    positions: ir.Value | None = None,
    bias: ir.Value | None = None,
    sink: ir.Value | None = None,
    *refused: None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[ir.Value]:
    """`last` is the slot of each row's last token. A row's padding comes after it.

    The cache grows to `total` slots, unless it is a buffer that is longer already.
    """
    if key is None or value is None:
        size = _fixed_width(query) // (num_heads + 2 * kv_num_heads)
        widths = [size * count for count in (num_heads, kv_num_heads, kv_num_heads)]
        query, key, value = b.multi("Split", 3, query, widths, axis=2)
    size = _fixed_width(query) // num_heads
    query, key, value = (_split_heads(b, x, size) for x in (query, key, value))

    count, last = b.size(query, 2), b.Reshape(b.cast(last, np.int64), [-1, 1])
    start = b.Max(b.Sub(b.Add(last, 1), count), 0)
    places = b.Add(start, common.arange(b, count))
    if do_rotary and cos and sin:
        if positions is not None:  # of a prompt's positions, only the very first counts
            first = b.slice(b.slice(positions, 0, 0, 1), 1, 0, 1)
            is_prompt = b.Equal(common.as_size(b, total), count)
            positions = b.Where(is_prompt, b.Add(first, places), positions)
        cos, sin = _angles(b, positions or places, cos, sin)
        query, key = (_rotate(b, x, cos, sin, rotary_interleaved) for x in (query, key))

    length = b.Max(common.as_size(b, total), b.size(past_key, 2)) if past_key else b.size(key, 2)
    slots = common.arange(b, length)
    key, value = (
        _append(b, past_key, key, slots, start),
        _append(b, past_value, value, slots, start),
    )
    if bias is not None:  # it ends at `total`
        bias = b.pad(bias, [(0, b.Sub(length, b.size(bias, 3)))])
    if sink is None and smooth_softmax == 1:
        sink = b.constant([0], query)
    y = _attend(b, node, (query, key, value), _visible(b, node, slots, places, last), bias, sink)
    return [_merge_heads(b, y), key, value]
