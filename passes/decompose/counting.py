"""Operators that count how often elements, or runs of them, occur."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import END, Builder
from irconv.core.graph import dims, dtype, rank
from irconv.core.ops import limits
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition


def _sorting_order(b: Builder, vector: ir.Value) -> ir.Value:
    """A stable argsort, since TopK keeps equal elements in their order."""
    return b.multi("TopK", 2, vector, b.size(vector, 0), largest=0)[1]


def _lexical_order(b: Builder, rows: ir.Value) -> ir.Value:
    """Sort by each column in turn, the last one first."""
    if dims(rows)[1] == 1:
        return _sorting_order(b, b.Squeeze(rows, [1]))

    def by_column(b: Builder, index: ir.Value, order: ir.Value) -> list[ir.Value]:
        column = b.Gather(rows, b.Sub(-1, index), axis=1)
        return [b.Gather(order, _sorting_order(b, b.Gather(column, order)))]

    return common.loop(b, b.size(rows, 1), [common.arange(b, b.size(rows, 0))], by_column)[0]


@decomposition("Unique", unless=[common.UNRANKED_INPUTS], outputs=None, needs_ranks=False)
def unique(
    b: Builder, node: ir.Node, x: ir.Value, *, sorted: int, axis: int | None = None
) -> list[ir.Value]:
    x, axis = (b.Reshape(x, [-1]), 0) if axis is None else (x, axis)
    rows = b.Flatten(common.move_axis(b, x, axis, 0), axis=1)
    rows = (
        b.cast(rows, np.int32) if not dtypes.is_float(dtype(x)) and dtype(x).itemsize < 4 else rows
    )
    order, places = _lexical_order(b, rows), common.arange(b, b.size(x, axis))
    ordered = b.Gather(rows, order)
    previous = b.Gather(ordered, b.Max(b.Sub(places, 1), 0))
    changes = b.ReduceSum(b.cast(b.Not(b.Equal(ordered, previous)), np.int64), [1], keepdims=0)
    is_first = b.Or(b.Greater(changes, 0), b.Equal(places, 0))
    starts = common.true_indices(b, is_first)
    firsts = b.Gather(order, starts)
    groups = b.Sub(b.CumSum(b.cast(is_first, np.int64), 0), 1)
    inverse = b.Gather(groups, _sorting_order(b, order))
    counts = b.Sub(b.slice(b.vector(starts, b.size(x, axis)), 0, 1), starts)
    if not sorted:
        arrival = _sorting_order(b, firsts)
        firsts, counts = b.Gather(firsts, arrival), b.Gather(counts, arrival)
        inverse = b.Gather(_sorting_order(b, arrival), inverse)
    return [b.Gather(x, firsts, axis=axis), firsts, inverse, counts]


@decomposition("TfIdfVectorizer", unless=[limits.attribute_outside("mode", "TF", "IDF", "TFIDF")])
def count_ngrams(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> ir.Value:
    tokens = b.cast(x if rank(x) == 2 else b.Unsqueeze(x, [0]), np.int64)
    counts = common.full(b, b.vector(max(ngram_indexes) + 1, b.size(tokens, 0)), 0, np.float32)
    slots = np.array(ngram_indexes, np.int64)[:, None]
    for length, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        own, slots = np.split(slots, [len(grams)])
        if len(grams) and min_gram_length <= length <= max_gram_length:
            gaps = range(1, max_skip_count + 2) if length > 1 else [1]
            found = functools.reduce(b.Add, (_occurrences(b, tokens, grams, gap) for gap in gaps))
            counts = b.ScatterND(counts, own, found, reduction="add")
    counts = b.transpose(counts, [1, 0]) if rank(x) == 2 else b.Squeeze(counts, [1])
    counts = b.Min(counts, 1) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return counts
    factors = np.ones(max(ngram_indexes) + 1)
    factors[ngram_indexes] = weights
    return b.Mul(counts, factors)


def _occurrences(b: Builder, tokens: ir.Value, grams: np.ndarray, gap: int) -> ir.Value:
    """How often each n-gram occurs in each row, with its tokens `gap` apart."""
    last = grams.shape[1] - 1
    matches = (
        b.Equal(b.slice(tokens, 1, i * gap, (i - last) * gap or END), grams[:, i, None, None])
        for i in range(last + 1)
    )
    return b.ReduceSum(b.cast(functools.reduce(b.And, matches), np.float32), [2], keepdims=0)
