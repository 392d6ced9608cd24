"""Operators that pick, place and mask elements by their positions."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import dims, dtype, is_float, rank
from irconv.core.indices import is_nonnegative
from irconv.core.ops import limits
from irconv.passes.clean.simplify_assignments import replaced
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition
from irconv.passes.idioms.masks import uniform_value
from irconv.passes.idioms.slices import sets_one_entry


@decomposition("Size")
def size(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return common.as_scalar(b, common.volume(b, x, range(rank(x))))


@decomposition("Split", outputs=None, reads=["num_outputs"])
def split(
    b: Builder, node: ir.Node, x: ir.Value, lengths: ir.Value | None = None, *, axis: int
) -> list[ir.Value]:
    count, start, parts = len(node.outputs), b.constant([0]), []
    even = b.Div(b.Add(b.size(x, axis), count - 1), count)
    for index in range(count):
        end = b.Add(start, even if lengths is None else common.element(b, lengths, index))
        parts.append(b.slice(x, axis, start, end))
        start = end
    return parts


@decomposition("GatherND", unless=[limits.FREE_DEPTH])
def gather_in_batches(
    b: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, *, batch_dims: int
) -> ir.Value | None:
    """Prefix each index tuple with its position in the batch."""
    if not batch_dims:
        return None
    shape = b.vector(common.sizes(b, indices, range(rank(indices) - 1)), 1)
    batch = [b.Expand(common.positions(b, indices, axis), shape) for axis in range(batch_dims)]
    return b.GatherND(x, b.Concat(*batch, b.cast(indices, np.int64), axis=-1))


@decomposition("ScatterElements")
def scatter_elements(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    indices: ir.Value,
    updates: ir.Value,
    *,
    axis: int,
    reduction: str,
) -> ir.Value:
    axis, size = axis % rank(x), dims(x)[axis]
    index = uniform_value(indices) if sets_one_entry(node) else None
    if index is not None and isinstance(size, int) and -size <= index < size:
        start = int(index) % size
        return replaced(b, x, updates, axis, start, start + 1)
    places = b.cast(indices, np.int64)
    if not is_nonnegative(indices):
        places = common.wrapped(b, places, b.size(x, axis))
    coordinates = [
        places if other == axis else b.Expand(common.positions(b, indices, other), b.Shape(indices))
        for other in range(rank(x))
    ]
    tuples = common.stack(b, coordinates, -1)
    if reduction == "mean":
        return _scatter_mean(b, x, tuples, updates)
    return b.ScatterND(x, tuples, updates, reduction=reduction)


@decomposition("ScatterND")
def scatter_nd(
    b: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> ir.Value | None:
    return _scatter_mean(b, x, indices, updates) if reduction == "mean" else None


def _scatter_mean(b: Builder, x: ir.Value, tuples: ir.Value, updates: ir.Value) -> ir.Value:
    wide = np.float64 if is_float(x) else np.int64
    totals = b.ScatterND(b.cast(x, wide), tuples, b.cast(updates, wide), reduction="add")
    ones = [common.full(b, b.Shape(value), 1, wide) for value in (x, updates)]
    counts = b.ScatterND(ones[0], tuples, ones[1], reduction="add")
    if not is_float(x):
        totals = b.Sub(totals, b.Mod(totals, counts))  # the mean rounds down, and Div towards 0
    return b.cast(b.Div(totals, counts), x)


@decomposition("TensorScatter", unless=[limits.attribute_outside("mode", "linear", "circular")])
def tensor_scatter(
    b: Builder,
    node: ir.Node,
    cache: ir.Value,
    update: ir.Value,
    offsets: ir.Value | None = None,
    *,
    axis: int,
    mode: str,
) -> ir.Value:
    places = common.positions(b, update, axis)
    if offsets is not None:
        places = b.Add(places, common.along(b, offsets, 0, rank(update)))
    if mode == "circular":
        places = b.Mod(places, b.size(cache, axis))
    return b.ScatterElements(cache, b.Expand(places, b.Shape(update)), update, axis=axis)


@decomposition("OneHot")
def one_hot(
    b: Builder, node: ir.Node, indices: ir.Value, depth: ir.Value, values: ir.Value, *, axis: int
) -> ir.Value:
    count = common.as_scalar(b, b.cast(depth, np.int64))
    hot = b.Unsqueeze(common.wrapped(b, b.cast(indices, np.int64), count), [axis])
    classes = common.along(b, common.arange(b, count), axis, rank(hot))
    return b.Where(b.Equal(hot, classes), b.Gather(values, 1), b.Gather(values, 0))


def _diagonals(b: Builder, x: ir.Value) -> ir.Value:
    """For each element of a matrix, how far it is above the main diagonal."""
    return b.Sub(common.positions(b, x, -1), common.positions(b, x, -2))


@decomposition("Trilu")
def triangle(
    b: Builder, node: ir.Node, x: ir.Value, k: ir.Value | None = None, *, upper: int
) -> ir.Value:
    kept = b.op("GreaterOrEqual" if upper else "LessOrEqual", _diagonals(b, x), k or 0)
    return b.And(kept, x) if dtypes.is_bool(dtype(x)) else b.Where(kept, x, 0)


@decomposition("EyeLike", reads=["dtype"])
def eye_like(b: Builder, node: ir.Node, x: ir.Value, *, k: int) -> ir.Value:
    return b.cast(b.Equal(_diagonals(b, x), k), node.outputs[0])


@decomposition("Compress", unless=[common.UNRANKED_INPUTS], needs_ranks=False)
def compress(
    b: Builder, node: ir.Node, x: ir.Value, condition: ir.Value, *, axis: int | None = None
) -> ir.Value:
    x = b.Reshape(x, [-1]) if axis is None else x
    within = b.slice(condition, 0, 0, b.size(x, axis or 0))
    return b.Gather(x, common.true_indices(b, within), axis=axis)


@decomposition("ReverseSequence")
def reverse_sequence(
    b: Builder, node: ir.Node, x: ir.Value, lengths: ir.Value, *, batch_axis: int, time_axis: int
) -> ir.Value:
    time = common.positions(b, x, time_axis)
    mirrored = b.Sub(b.Sub(common.along(b, lengths, batch_axis, rank(x)), 1), time)
    source = b.Where(b.Less(mirrored, 0), time, mirrored)
    return b.GatherElements(x, b.Expand(source, b.Shape(x)), axis=time_axis)


@decomposition("Col2Im", unless=[common.UNRANKED_INPUTS], needs_ranks=False)
def columns_to_image(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    image: ir.Value,
    block: ir.Value,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> ir.Value | None:
    """Add each element of each block to its place in the padded image, then crop."""
    if not isinstance(count := dims(image)[0], int):
        return None
    pads = pads or [0] * 2 * count
    padded = b.Add(image, np.add(pads[:count], pads[count:]))
    places = b.constant([[0]])  # by element of the block, and by block
    area = pixels = b.constant([1])
    for axis in range(count):
        dilation, stride = (dilations or [1] * count)[axis], (strides or [1] * count)[axis]
        length, taps = common.element(b, padded, axis), common.element(b, block, axis)
        blocks = b.Add(b.Div(b.Sub(b.Sub(length, 1), b.Mul(b.Sub(taps, 1), dilation)), stride), 1)
        offsets = b.Add(
            common.along(b, b.Mul(common.arange(b, taps), dilation), 1, 4),
            b.Mul(common.arange(b, blocks), stride),
        )
        area, pixels = b.Mul(area, taps), b.Mul(pixels, length)
        places = b.Add(b.Unsqueeze(b.Mul(places, length), [1, 3]), offsets)
        places = b.Reshape(places, b.vector(area, -1))
    batch, channels = b.size(x, 0), b.Div(b.size(x, 1), area)
    planes = b.Mul(batch, channels)
    updates = b.transpose(common.reshape(b, x, planes, area, b.size(x, 2)), [1, 2, 0])
    blank = common.full(b, b.vector(pixels, planes), 0, x)
    summed = b.ScatterND(blank, b.Unsqueeze(places, [2]), updates, reduction="add")
    result = common.reshape(b, b.transpose(summed, [1, 0]), batch, channels, padded)
    return b.Slice(result, pads[:count], b.Add(image, pads[:count]), list(range(2, count + 2)))
