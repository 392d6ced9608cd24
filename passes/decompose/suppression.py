"""NonMaxSuppression as a loop that picks the best remaining box of every class at once."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.passes.decompose.registry import decomposition


@decomposition("NonMaxSuppression")
def suppress(
    b: Builder,
    node: ir.Node,
    boxes: ir.Value,
    scores: ir.Value,
    most: ir.Value | None = None,
    overlap: ir.Value | None = None,
    least: ir.Value | None = None,
    *,
    center_point_box: int,
) -> ir.Value:
    # One more box, which is never alive, so that there is always a best one.
    boxes, scores = b.pad(boxes, [(0, 1), (0, 0)]), b.pad(scores, [(0, 1)], -np.inf)
    first, second = b.slice(boxes, 2, 0, 2), b.slice(boxes, 2, 2)
    if center_point_box:
        low, high = b.Sub(first, b.Div(second, 2)), b.Add(first, b.Div(second, 2))
    else:
        low, high = b.Min(first, second), b.Max(first, second)
    areas = b.Unsqueeze(b.ReduceProd(b.Sub(high, low), [2], keepdims=0), [1])
    numbers = b.Range(0, b.Squeeze(b.size(scores, 2), [0]), 1)
    threshold = b.constant(0.0) if overlap is None else b.Reshape(overlap, [])

    def step(b: Builder, count: ir.Value, going: ir.Value, alive: ir.Value) -> list[ir.Value]:
        best = b.ArgMax(b.Where(alive, scores, -np.inf), axis=2)
        twice = b.Concat(best, best, axis=2)
        own_low, own_high = (
            b.Unsqueeze(b.GatherElements(c, twice, axis=1), [2]) for c in (low, high)
        )
        sides = b.Sub(
            b.Min(own_high, b.Unsqueeze(high, [1])), b.Max(own_low, b.Unsqueeze(low, [1]))
        )
        shared = b.ReduceProd(b.Max(sides, 0), [3], keepdims=0)
        own = b.ReduceProd(b.Sub(own_high, own_low), [3], keepdims=0)
        covered = b.Greater(b.Div(shared, b.Sub(b.Add(own, areas), shared)), threshold)
        left = b.And(alive, b.Not(b.Or(covered, b.Equal(numbers, best))))
        picked = b.Where(b.GatherElements(alive, best, axis=2), best, -1)
        return [b.ReduceMax(left, keepdims=0), left, b.Squeeze(picked, [2])]

    alive = b.Greater(scores, -np.inf if least is None else b.Reshape(least, []))
    flags = ir.TensorType(ir.DataType.BOOL)
    state = [
        ir.val(None, ir.DataType.INT64, []),
        *(ir.Value(type=flags, shape=s) for s in (ir.Shape([]), alive.shape)),
    ]
    most = b.constant(0) if most is None else b.Reshape(most, [])
    _, picks = b.multi("Loop", 2, b.Max(most, 1), True, alive, body=b.subgraph(state, step))
    picks = b.Transpose(picks, perm=[1, 2, 0])
    found = b.Transpose(b.NonZero(b.And(b.GreaterOrEqual(picks, 0), b.Greater(most, 0))))
    return b.Concat(b.slice(found, 1, 0, 2), b.Unsqueeze(b.GatherND(picks, found), [1]), axis=1)
