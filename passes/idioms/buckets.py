"""Recognise the buckets of relative positions that T5 and its relatives use.

Where(n < 8, n, Min(int(Log(float(n) / 8) / log(128 / 8) * 8) + 8, 15))
    ->  LogBuckets<buckets = 16, max_distance = 128>(n)
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, made_by, required
from irconv.core.ops.operators import LOG_BUCKETS
from irconv.passes.idioms.functions import match
from irconv.passes.idioms.polynomials import number
from irconv.passes.registry import Position, rule_pass, target_has

rules = rule_pass(
    "raise-buckets",
    "Recognise buckets of relative positions, for targets that have them",
    applies=target_has(LOG_BUCKETS),
    position=Position.ANYWHERE,
)

_STEPS = "Cast", ("Mul", ("Div", ("Log", ("Div", "floats", "unit")), "span"), "count")
_FORMULAS = [
    ("Where", ("Less", "n", "exact"), "n", ("Min", far, "last"))
    for far in (("Add", _STEPS, "first"), ("Add", "first", _STEPS))
]
_NUMBERS = "exact", "unit", "first", "count", "last", "span"
_WIDEST_SPAN = 12  # past this, float32 no longer tells one `max_distance` from the next


@rules.on("Where")
def log_buckets(b: Builder, node: ir.Node) -> ir.Value | None:
    y = node.outputs[0]
    found = next(filter(None, (match(formula, y, {}) for formula in _FORMULAS)), None)
    if found is None or y.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    n, cast = found["n"], made_by(found["floats"], "Cast")
    if cast is None or required(cast) is not n or found["floats"].dtype != ir.DataType.FLOAT:
        return None
    exact, unit, first, count, last, span = (number(found[name]) or 0 for name in _NUMBERS)
    if not (0 < exact == unit == first == (last + 1) // 2 and count == last + 1 - exact):
        return None
    if not 0 < span < _WIDEST_SPAN or dims(n) != dims(y):
        return None
    farthest = round(exact * math.exp(span))
    if np.float32(math.log(farthest / exact)) != np.float32(span):
        return None
    return b.op(LOG_BUCKETS, n, buckets=int(last + 1), max_distance=farthest)
