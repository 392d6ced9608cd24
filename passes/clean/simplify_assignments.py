"""Turn assignments to slices into Concat. Exporters list the index of every element that is set.

x[:] = y                ->  y
x[:, 2:5] = y           ->  Concat(x[:, :2], y, x[:, 5:])
x[..., -1] = 5.0        ->  Pad(x[..., :-1], 5.0)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import END, Builder
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    is_ranked,
    made_by,
    present,
    rank,
    required,
    scalar,
    slice_steps,
    transpose_perm,
)
from irconv.core.rewriting import Rules
from irconv.passes.clean.simplify_indexing import index_columns
from irconv.passes.idioms import positions
from irconv.passes.idioms.masks import uniform_value

rules = Rules()


@rules.on("ScatterND")
def fixed_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    """The indices count along each axis, and leave out a part of at most one, of fixed size."""
    x, indices, updates = present(node)
    columns, grid = index_columns(indices), dims(indices)[:-1]
    if attribute(node, "reduction", "none") != "none" or not columns or len(columns) != len(grid):
        return None
    cut = [axis for axis, size in enumerate(grid) if size != dims(x)[axis]]
    if len(cut) > 1 or dims(updates) != (*grid, *dims(x)[len(grid) :]):
        return None
    for own, column in enumerate(columns):
        slopes = [int(i == own and grid[i] != 1) for i in range(len(grid))]
        if column is None or column.sides or list(column.slopes[: len(grid)]) != slopes:
            return None
        if own not in cut and column.offset:
            return None
    if not cut:
        return updates
    axis, size, length = cut[0], dims(x)[cut[0]], grid[cut[0]]
    start = int(columns[axis].offset)  # type: ignore[union-attr]
    if not (isinstance(size, int) and isinstance(length, int) and 0 <= start <= size - length):
        return None
    return replaced(b, x, updates, axis, start, start + length)


@rules.on("ScatterND")
def free_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    """The indices are a slice of the numbers of all the rows."""
    x, indices, updates = present(node)
    unit = made_by(indices, "Unsqueeze") if dims(indices)[1:] == (1,) else None
    cut = made_by(unit.inputs[0], "Slice") if unit else None
    if cut is None or not is_ranked(cut) or attribute(node, "reduction", "none") != "none":
        return None
    rows, start, end = present(cut)[:3]
    if dims(rows) != dims(x)[:1] or positions.formula(rows) != positions.Formula((1,), 0):
        return None
    if slice_steps(cut) != [1] or dims(updates) != (*dims(cut.outputs[0]), *dims(x)[1:]):
        return None
    first, last = (b.cast(i, np.int64) if scalar(i) is None else scalar(i) for i in (start, end))
    return replaced(b, x, updates, 0, first, last)


def replaced(
    b: Builder, x: ir.Value, part: ir.Value, axis: int, start: ir.Value | int, end: ir.Value | int
) -> ir.Value:
    """`x` with another part from `start` to `end`, which mean what they do in a slice."""
    swap = made_by(x, "Transpose")  # exporters move the axis to the front, and back afterwards
    if swap and is_ranked(swap) and (is_constant(part) or made_by(part, "Transpose")):
        perm = transpose_perm(swap)
        part = b.transpose(part, axes.inverse(perm))
        return b.transpose(replaced(b, required(swap), part, perm[axis], start, end), perm)
    before = [] if start == 0 else [b.slice(x, axis, 0, start)]
    after = [] if end in (END, dims(x)[axis]) else [_after(b, x, part, axis, start, end)]
    fill = uniform_value(part) if is_float(x) and len(before + after) == 1 else None
    length = dims(part)[axis]
    if fill is not None and isinstance(length, int):
        pairs = [(0, length) if before else (length, 0), *[(0, 0)] * (rank(x) - 1 - axis)]
        return b.pad((before + after)[0], pairs, fill)
    return b.Concat(*before, part, *after, axis=axis)


def _after(
    b: Builder, x: ir.Value, part: ir.Value, axis: int, start: ir.Value | int, end: ir.Value | int
) -> ir.Value:
    """What follows the part. That is not `x[end:]` where `end` lies before `start`."""
    are_fixed = isinstance(start, int) and isinstance(end, int)
    if start == 0 or (are_fixed and (0 <= start <= end or start <= end < 0)):  # type: ignore[operator]
        return b.slice(x, axis, end)
    is_from_end = isinstance(end, int) and end < 0
    return b.slice(b.slice(x, axis, start), axis, end if is_from_end else b.size(part, axis))
