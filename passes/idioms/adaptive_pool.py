"""Recognise an adaptive average pool whose windows differ, spelled out one axis at a time.

y = ReduceSum(Where(inside, Gather<axis = 2>(x, places), 0), [3]) / counts, and alike on axis 3
    ->  y = AdaptiveAveragePool<sizes = [7, 7]>(x)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    attribute,
    constant,
    dims,
    is_float,
    made_by,
    made_only_for,
    rank,
    reduced_axes,
    required,
    scalar,
)
from irconv.core.ops import families
from irconv.core.ops.operators import ADAPTIVE_POOL
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import expression, to_dim
from irconv.passes.idioms.functions import match
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "raise-adaptive-pool",
    "Recognise an adaptive average pool, for targets that have it",
    applies=lambda goal: ADAPTIVE_POOL in goal.target.table.entries,
)
_PLACES = "Add", "starts", ("Range", "zero", "longest", "one")


@rules.on("Div")
def pooled_axis(b: Builder, node: ir.Node) -> ir.Value | None:
    y, total = node.outputs[0], made_only_for(node.inputs[0], "ReduceSum")
    choice = made_only_for(total.inputs[0], "Where") if total else None
    gather = made_only_for(choice.inputs[1], "Gather") if choice else None
    if not (total and choice and gather and is_float(y) and scalar(choice.inputs[2]) == 0):
        return None
    x, places = required(gather), required(gather, 1)
    if x.shape is None or places.shape is None or rank(places) != 2 or not 3 <= rank(x) <= 5:
        return None
    axis, after = attribute(gather, "axis", 0) % rank(x), dims(places)[0]
    if axis < 2 or not isinstance(after, int) or list(reduced_axes(total) or ()) != [axis + 1]:
        return None
    inside, counts, ones = required(choice), required(node, 1), (1,) * (rank(x) - 1 - axis)
    if rank(y) != rank(x) or dims(counts) != (after, *ones):
        return None
    if dims(inside) != (*dims(places), *ones):
        return None
    if not _are_windows(places, _bare(inside), _bare(counts), dims(x)[axis], after):
        return None
    sizes = [0] * (rank(x) - 2)
    if (earlier := made_only_for(x, ADAPTIVE_POOL)) and not attribute(earlier, "sizes")[axis - 2]:
        x, sizes = required(earlier), list(attribute(earlier, "sizes"))
    sizes[axis - 2] = after
    return b.op(ADAPTIVE_POOL, x, sizes=sizes)


def _bare(value: ir.Value) -> ir.Value:
    """The value before any reshapes, and before a cast to float."""
    while (node := made_by(value, *families.RESHAPES, "Cast")) and (
        node.op_type != "Cast" or is_float(value)
    ):
        value = required(node)
    return value


def _are_windows(
    places: ir.Value, inside: ir.Value, counts: ir.Value, before: Dim, after: int
) -> bool:
    size = expression(before)
    starts = [to_dim(size * i // after) for i in range(after)]
    ends = [to_dim((size * (i + 1) + after - 1) // after) for i in range(after)]
    longest = to_dim((size + after - 1) // after + 1)
    if isinstance(longest, int):
        first, last = np.array(starts)[:, None], np.array(ends)[:, None]
        steps = first + np.arange(longest)
        wanted = np.minimum(steps, last - 1), steps < last, last - first
        known = [constant(value) for value in (places, inside, counts)]
        pairs = zip(known, wanted, strict=True)
        return all(a is not None and np.array_equal(a.ravel(), b.ravel()) for a, b in pairs)
    found = match(("Min", _PLACES, ("Sub", "ends", 1)), places, {})
    found = found and match(("Less", _PLACES, "ends"), inside, found)
    found = found and match(("Sub", "ends", "starts"), counts, found)
    if not found or any(dims(found[name]) != (after, 1) for name in ("starts", "ends")):
        return False
    expected = {"starts": starts, "ends": ends, "zero": [0], "longest": [longest], "one": [1]}
    return all(as_dims(found[name]) == sizes for name, sizes in expected.items())
