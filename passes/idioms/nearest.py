"""Recognise PyTorch's nearest resizing, which reads other pixels than ONNX's Resize.

y = Gather<axis = 3>(Gather<axis = 2>(x, rows), columns)
    where rows = Min(Cast(Range(224) * (H / 224)), H - 1), and the columns alike
    ->  y = Nearest(x, [224, 224])

Where each size grows by a power of two, both read the same pixels, and every target has a layer.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import (
    Dim,
    attribute,
    constant,
    dims,
    dtype,
    is_constant,
    kind,
    made_by,
    made_only_for,
    rank,
    required,
    scalar,
)
from irconv.core.ops.operators import NEAREST
from irconv.core.rewriting import Rules
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import Symbols, expression
from irconv.passes.idioms.functions import match
from irconv.passes.registry import Goal, graph_pass, rule_pass, target_has

whole_factors = rule_pass("raise-upsampling", "Recognise nearest resizing by a power of two")
_SOURCES = "Min", ("Cast", ("Mul", "places", ("Cast", ("Div", "before", "after")))), "last"
_FACTORS = 1, 2, 4, 8, 16, 32
_FEWEST_STORED = 8  # a shorter list of indices reads better as it is


@graph_pass(
    "raise-nearest",
    "Recognise PyTorch's nearest resizing, for targets that have it",
    applies=target_has(NEAREST),
)
def run(model: ir.Model, goal: Goal) -> bool:
    rules = Rules()
    rules.on("Gather")(functools.partial(_gathers, is_last=goal.target.layout == "last"))
    return rules.apply(model)


def _gathers(b: Builder, node: ir.Node, is_last: bool) -> ir.Value | None:
    spatial = range(2 - is_last, rank(node.outputs[0]) - is_last)
    if (chain := _chain(node, spatial)) is None:
        return None
    x, found, shift = chain
    if is_last and all(map(is_constant, found.values())):
        return None  # Keras has no such layer, and can take stored indices with a stock operation
    sizes = (_length(b, found[i]) if i in found else b.size(x, i) for i in spatial)
    return b.op(
        NEAREST, x, b.vector(*sizes), centred=int(shift > 0), channels_last=int(is_last) or None
    )


@whole_factors.on("Gather")
def upsampling(b: Builder, node: ir.Node) -> ir.Value | None:
    if (chain := _chain(node, range(2, rank(node.outputs[0])))) is None:
        return None
    simplified, x = Symbols.of(b.model).simplified, chain[0]

    def factor(before: Dim, after: Dim) -> int:
        return next((n for n in _FACTORS if simplified(before * n) == simplified(after)), 0)

    factors = np.array(list(map(factor, dims(x), dims(node.outputs[0]))), np.float32)
    if not factors.all():
        return None
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.Resize(x, None, factors, mode="nearest", **how)


def _chain(node: ir.Node, spatial: range) -> tuple[ir.Value, dict[int, ir.Value], float] | None:
    """If this is the last Gather of a resizing: its input, the indices by axis, and their shift."""
    y = node.outputs[0]
    if not 3 <= rank(y) <= 5 or dtype(y) != np.float32:
        return None
    for shift in (0, 0.5):
        if any(_is_resizing(reader, shift) for reader in y.consumers()):
            continue
        x, found = y, {}
        while step := node if x is y else made_only_for(x, "Gather"):
            if not _is_resizing(step, shift) or _axis(step) in found or _axis(step) not in spatial:
                break
            x, found[_axis(step)] = required(step), required(step, 1)
        if found:
            return x, found, shift
    return None


def _axis(gather: ir.Node) -> int:
    return attribute(gather, "axis", 0) % rank(required(gather))


def _length(b: Builder, indices: ir.Value) -> ir.Value:
    if isinstance(count := dims(indices)[0], int):
        return b.constant([count], np.int64)
    found = match(_SOURCES, indices, {})
    assert found is not None
    return b.Reshape(_integer(found["after"]), [1])


def _is_resizing(node: ir.Node, shift: float) -> bool:
    if kind(node) != "Gather" or any(x is None or x.shape is None for x in node.inputs):
        return False
    indices = required(node, 1)
    if rank(indices) != 1:
        return False
    before = dims(required(node))[_axis(node)]
    if not is_constant(indices):
        return _computes_sources(indices, before, shift)
    known = constant(indices)
    if known is None or not isinstance(before, int) or len(known) < _FEWEST_STORED:
        return False
    places = np.arange(len(known), dtype=np.float32) + np.float32(shift)
    sources = (places * np.float32(before / len(known))).astype(np.int64)
    return np.array_equal(known, np.minimum(sources, before - 1))


def _computes_sources(indices: ir.Value, before: Dim, shift: float) -> bool:
    if (found := match(_SOURCES, indices, {})) is None:
        return False
    if (dtype(found["places"]), dtype(found["before"])) != (np.float32, np.float64):
        return False
    after, last = _size(found["after"]), _size(found["last"])
    if after is None or last is None or _size(found["before"]) != before:
        return False
    return _counts(found["places"], after, shift) and expression(last) == expression(before) - 1


def _integer(value: ir.Value) -> ir.Value:
    """The integer that a float was cast from."""
    while (cast := made_by(value, "Cast")) and dtype(value).itemsize == 8:
        value = required(cast)
    return value


def _size(value: ir.Value) -> Dim | None:
    if (number := scalar(value)) is not None:
        return int(number) if float(number).is_integer() else None
    known = as_dims(_integer(value))
    return known[0] if known and len(known) == 1 else None


def _counts(places: ir.Value, count: Dim, shift: float) -> bool:
    """Whether the value is 0, 1, 2, ... plus `shift`."""
    if (known := constant(places)) is not None:
        return isinstance(count, int) and np.array_equal(known, np.arange(count) + shift)
    steps = "Cast", ("Range", "start", "end", "step")
    found = match(("Add", steps, shift) if shift else steps, places, {})
    return found is not None and [*map(_size, found.values())] == [0, count, 1]
