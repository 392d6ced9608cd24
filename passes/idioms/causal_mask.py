"""Recognise a causal mask that stays a tensor, because it has a cache, a window or padding.

Range(P + L) <= Unsqueeze(Range(L) + P, 1)      ->  CausalMask(input_ids, attention_mask)
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    dims,
    is_ranked,
    is_tensor,
    kind,
    made_by,
    present,
    rank,
    required,
    scalar,
)
from irconv.core.ops import families
from irconv.core.ops.operators import CAUSAL_MASK
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import Symbols, expression
from irconv.passes.registry import Position, rule_pass, target_has

rules = rule_pass(
    "raise-causal-mask",
    "Recognise causal masks and sliding windows, for targets that print them",
    applies=target_has(CAUSAL_MASK),
    position=Position.ANYWHERE,
)
_ORDERINGS = families.COMPARISONS - {"Equal"}


class _Band(NamedTuple):
    """The keys that are at least `nearest` and at most `farthest` tokens before a query."""

    nearest: float
    farthest: float


def _start(value: ir.Value) -> sympy.Expr | None:
    """The first element, if the others count up from it."""
    node = made_by(value, "Add", "Range", "Sub", *families.RESHAPES)
    if node is None or value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    if kind(node) == "Range":
        first = as_dims(node.inputs[0])
        return expression(first[0]) if first and scalar(node.inputs[2]) == 1 else None
    if (start := _start(required(node))) is None or kind(node) in families.RESHAPES:
        return start
    if (amount := as_dims(node.inputs[1])) is None or len(amount) != 1:
        return None
    return start + expression(amount[0]) * (1 if kind(node) == "Add" else -1)


def _band(symbols: Symbols, value: ir.Value) -> _Band | None:
    node = made_by(value, "And", *_ORDERINGS)
    if node is None or not is_ranked(node) or rank(value) < 2 or set(dims(value)[:-2]) - {1}:
        return None
    if kind(node) == "And":
        left, right = (_band(symbols, x) if dims(x) == dims(value) else None for x in present(node))
        return left and right and _Band(max(left[0], right[0]), min(left[1], right[1]))
    larger, smaller = present(node)[:: 1 if kind(node).startswith("Greater") else -1]
    *_, rows, columns = dims(value)
    forms = [(1, 1, *dims(x))[-2:] for x in (larger, smaller)]
    is_query_larger = forms == [(rows, 1), (1, columns)]
    if 1 in (rows, columns) or not (is_query_larger or forms == [(1, columns), (rows, 1)]):
        return None
    query, key = map(_start, (larger, smaller) if is_query_larger else (smaller, larger))
    if query is None or key is None:
        return None
    # At this distance, the two sides are equal.
    tie = sympy.expand(expression(columns) - expression(rows) + key - query)
    if not (tie := symbols.assumptions.simplified(tie)).is_Integer:
        return None
    gap = 0 if kind(node).endswith("OrEqual") else 1
    return _Band(int(tie) + gap, np.inf) if is_query_larger else _Band(-np.inf, int(tie) - gap)


def _input_of_length(b: Builder, length: Dim) -> ir.Value | None:
    simplified = Symbols.of(b.model).simplified
    matrices = (x for x in b.model.graph.inputs if is_tensor(x) and rank(x) == 2)
    return next((x for x in matrices if simplified(dims(x)[1]) == simplified(length)), None)


@rules.on("And", *_ORDERINGS)
def band(b: Builder, node: ir.Node) -> ir.Value | None:
    """A window's And comes later than its comparisons, so they wait for it."""
    y, symbols = node.outputs[0], Symbols.of(b.model)
    found = _band(symbols, y) if node.graph is b.model.graph else None
    if found is None or found.nearest != 0 or found.farthest < 0:
        return None
    if any(kind(reader) == "And" and _band(symbols, reader.outputs[0]) for reader in y.consumers()):
        return None
    if not all(lengths := [_input_of_length(b, size) for size in dims(y)[-2:]]):
        return None
    window = None if found.farthest == np.inf else int(found.farthest) + 1
    mask = b.op(CAUSAL_MASK, *lengths, window=window)
    return b.Unsqueeze(mask, list(range(rank(y) - 2))) if rank(y) > 2 else mask


@rules.on("And")
def leading_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    """Broadcasting adds the axes in front of the mask."""
    for x, other in (present(node), present(node)[::-1]):
        unit = made_by(x, "Unsqueeze")
        is_mask = unit and made_by(unit.inputs[0], CAUSAL_MASK) and rank(other) >= rank(x)
        if unit and is_mask and dims(x)[-2:] == dims(required(unit)):
            return b.like(node, unit.inputs[0], other)
    return None
