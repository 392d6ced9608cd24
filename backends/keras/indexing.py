"""Slices, gathers and scatters."""

from __future__ import annotations

import ast
import math

import onnx_ir as ir

from irconv.backends.keras.layers import embedding
from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.arguments import slice_parts, subscript
from irconv.backends.printer.calls import call, one_or_all, tuple_of, unless
from irconv.backends.printer.trees import parsed
from irconv.core.graph import (
    attribute,
    dims,
    ints,
    is_embedding,
    is_float,
    is_used,
    rank,
    required,
    slice_axes,
    slice_steps,
)
from irconv.core.indices import is_nonnegative
from irconv.core.ops import families, limits
from irconv.core.ops.operators import is_channels_last
from irconv.core.shapes.rules import FAR


def _as_tuple(brackets: str) -> str:
    """Turn `[1:]` into `[1:, ...]`, because a symbolic tensor rejects a bare slice."""
    alone = brackets and isinstance(parsed(f"x{brackets}").slice, ast.Slice)  # type: ignore[attr-defined]
    return f"{brackets[:-1]}, ...]" if alone else brackets


def _is_feature_map(node: ir.Node, depth: int = 3) -> bool:
    """Whether a convolution, a pool or the like is near, with only elementwise steps between."""
    near = [*node.predecessors(), *node.successors()] if depth else []
    steps = (item for item in near if item.op_type in (*families.ELEMENTWISE, "Concat"))
    return any(map(is_channels_last, near)) or any(_is_feature_map(x, depth - 1) for x in steps)


def _margins(node: ir.Node) -> list[tuple[int, int]] | None:
    """What a Slice takes off each spatial axis, if a Cropping layer can do that."""
    x, starts, ends = required(node), ints(node.inputs[1]), ints(node.inputs[2])
    if not (starts and ends and 3 <= rank(x) <= 5 and is_float(x)) or set(
        slice_steps(node) or [0]
    ) != {1}:
        return None
    margins = dict.fromkeys(range(1, rank(x) - 1), (0, 0))
    for axis, start, end in zip(slice_axes(node) or (), starts, ends, strict=True):
        if isinstance(size := dims(x)[axis], int):
            kept = range(size)[start:end]
            start, end = (kept.start, kept.stop - size or FAR) if kept else (-1, 0)
        if axis not in margins or start < 0 or not (end >= FAR or -FAR < end < 0):
            return None
        joins = (item for item in node.successors() if item.op_type == "Concat")
        is_joined = any(attribute(join, "axis") % rank(x) == axis for join in joins)
        if is_joined and not isinstance(size, int):  # it may be empty, which the layer rejects
            return None
        margins[axis] = start, max(-end, 0)
    return list(margins.values()) if _is_feature_map(node) else None


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def slice_(p: Printer, node: ir.Node, x: ir.Value, *bounds: ir.Value) -> str:
    if margins := _margins(node):
        amounts = {amount for pair in margins for amount in pair}
        sides = margins[0] if rank(x) == 3 else tuple(margins)
        return p.layer(x, f"Cropping{len(margins)}D", sides if len(amounts) > 1 else margins[0][0])
    flipped, brackets = slice_parts(p, node)
    return (call("ops.flip", p[x], one_or_all(flipped)) if flipped else p[x]) + _as_tuple(brackets)


@lowering("Gather")
def gather(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    if is_embedding(node) and not p.is_standalone(x):
        return call(embedding(p, node, x), p[indices])
    if rank(indices) == 0 and p.is_sizes(indices):
        return p[x] + subscript(rank(x), {axis % rank(x): p.sizes(indices)[0]})
    return call("ops.take", p[x], p.operand(indices), axis=axis)


@lowering("GatherElements")
def gather_elements(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    """Crop the other axes to the indices' sizes, as ONNX does. Keras would broadcast them."""
    others = (i for i in range(rank(x)) if i != axis % rank(x) and dims(x)[i] != dims(indices)[i])
    cut = subscript(rank(x), {i: f":{p.size(indices, i)}" for i in others})
    return call("ops.take_along_axis", p[x] + _as_tuple(cut), p[indices], axis=axis)


def _flat_places(p: Printer, x: ir.Value, indices: ir.Value) -> tuple[str, str, list[object]]:
    """`x` with its indexed axes merged into one, flat indices into that, and the other sizes."""
    depth = dims(indices)[-1]
    assert isinstance(depth, int)
    sizes, places = [p.size(x, axis) for axis in range(rank(x))], ""
    for axis in range(depth):
        own = f"ops.mod({p[indices]}[..., {axis}], {sizes[axis]})"
        places = f"ops.add(ops.multiply({places}, {sizes[axis]}), {own})" if places else own
    merged = tuple_of([math.prod(sizes[:depth]), *sizes[depth:]])
    return f"ops.reshape({p[x]}, {merged})", places, list(sizes[depth:])


@lowering("GatherND", unless=[limits.FREE_DEPTH])
def gather_nd(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value) -> str:
    merged, places, _ = _flat_places(p, x, indices)
    return call("ops.take", merged, places, axis=0)


@lowering(
    "ScatterND",
    unless=[limits.MEAN_REDUCTION, limits.FREE_DEPTH, limits.SMALL_INTEGERS, limits.BOOLEANS],
)
def scatter_nd(
    p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> str:
    how = unless(repr(reduction), "'none'")
    if rank(indices) == 2 and dims(indices)[1] == 1 and is_nonnegative(indices):
        return call("ops.scatter_update", p[x], p[indices], p[updates], reduction=how)
    merged, places, rest = _flat_places(p, x, indices)
    rows = f"ops.reshape({p[updates]}, {tuple_of([-1, *rest])})"
    column = f"ops.reshape({places}, (-1, 1))"
    scattered = call("ops.scatter_update", merged, column, rows, reduction=how)
    return f"ops.reshape({scattered}, {tuple_of(p.size(x, axis) for axis in range(rank(x)))})"


@lowering("NonZero", unless=[limits.SCALAR])
def nonzero(p: Printer, node: ir.Node, x: ir.Value) -> None:
    p.compute(node.outputs, f"ops.cast(ops.stack(ops.nonzero({p[x]})), 'int64')")


@lowering("TopK", unless=[limits.SMALL_INTEGERS], reads=["sorted"], outputs=2)
def top_k(p: Printer, node: ir.Node, x: ir.Value, k: ir.Value, *, axis: int, largest: int) -> None:
    def swapped(code: str) -> str:
        return code if axis % rank(x) == rank(x) - 1 else f"ops.swapaxes({code}, {axis}, -1)"

    values, indices = node.outputs
    mirror = "-" if is_float(x) else "-1 - "  # the lowest integer has no negative
    keys = swapped(p[x] if largest else f"{mirror}{p[x]}")
    p.bind([indices], f"ops.cast({swapped(f'ops.top_k({keys}, {p.sizes(k)[0]})[1]')}, 'int64')")
    if is_used(values):
        p.bind([values], call("ops.take_along_axis", p[x], p[indices], axis=axis))
