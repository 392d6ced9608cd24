"""Recognise how a mixture of experts counts the rows of each expert.

    ends = CumSum(histc(Cast(experts))); sizes = diff(Concat(0, ends[:-1], rows))
        ->  sizes = Bincount(experts)

The PyTorch front end spells `histc` and the offsets of a grouped product in this way.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import indices
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    constant,
    dims,
    dtype,
    made_by,
    operand,
    present,
    required,
    scalar,
)
from irconv.core.ops.operators import BINCOUNT
from irconv.core.shapes.elements import as_dims
from irconv.passes.idioms.functions import match
from irconv.passes.idioms.slices import span
from irconv.passes.registry import rule_pass

rules = rule_pass("raise-routing", "Recognise the counting of each expert's rows")
_INSIDE = "And", ("GreaterOrEqual", "x", 0), ("LessOrEqual", "x", "last")
_BIN = "Cast", ("Where", _INSIDE, ("Div", ("Mul", "x", "bins"), "width"), 0)
MOST_BINS = 2**11  # up to here, float32 puts each whole number in a bin of its own


@rules.on("Sub")
def counts(b: Builder, node: ir.Node) -> ir.Value | None:
    later, earlier = map(span, node.inputs)
    if later is None or earlier is None or later.whole is not earlier.whole:
        return None
    bins, edges = len(later.places), made_by(later.whole, "Concat")
    if edges is None or len(edges.inputs) != 3 or dims(later.whole) != (bins + 1,):
        return None
    if (earlier.places, later.places) != (range(bins), range(1, bins + 1)):
        return None
    zero, cuts, total = present(edges)
    ends = span(_uncast(cuts))
    if scalar(zero) != 0 or ends is None or ends.places != range(bins - 1):
        return None
    sums = made_by(ends.whole, "CumSum")
    if sums is None or attribute(sums, "exclusive") or attribute(sums, "reverse"):
        return None
    experts = _histogram_of(_uncast(required(sums)), bins)
    if (
        experts is None
        or dtype(node.outputs[0]) != np.int64
        or not indices.are_places(experts, bins)
    ):
        return None
    filled = made_by(total, "Expand")
    is_all = as_dims(filled.inputs[0] if filled else total) == list(dims(experts))
    return b.op(BINCOUNT, experts, bins=bins) if is_all else None


def _uncast(value: ir.Value) -> ir.Value:
    """The value before a cast that any count survives."""
    node = made_by(value, "Cast")
    return required(node) if node and dtype(value).name in ("int32", "int64") else value


def _histogram_of(value: ir.Value, bins: int) -> ir.Value | None:
    """The integers that the value counts, in a bin for each of 0 to `bins - 1`."""
    scatter = made_by(value, "ScatterElements")
    if scatter is None or attribute(scatter, "reduction") != "add" or not 1 < bins <= MOST_BINS:
        return None
    zeros, clip = constant(scatter.inputs[0]), made_by(scatter.inputs[1], "Clip")
    if zeros is None or zeros.shape != (bins,) or zeros.any() or clip is None:
        return None
    found = match(_BIN, clip.inputs[0], {})
    if not found or not match(("Cast", _INSIDE), scatter.inputs[2], found) or operand(clip, 1):
        return None
    numbers = [scalar(x) for x in (operand(clip, 2), found["last"], found["width"], found["bins"])]
    cast = made_by(found["x"], "Cast")
    if numbers != [bins - 1] * 3 + [bins] or cast is None or dtype(found["x"]) != np.float32:
        return None
    return required(cast) if required(cast).dtype == ir.DataType.INT64 else None
