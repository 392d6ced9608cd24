"""Operators that write elements into a tensor: scatters, segments, bands and diagonals."""

from __future__ import annotations

import numpy as np

from irconv.core import dtypes
from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates

_REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


@translates("ScatterNd")
def scatter(b: Builder, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """Updates at the same place add up."""
    zeros = b.Expand(b.tensor(0, updates.dtype), b.vector(shape))
    require(updates.dtype != np.bool_, "It adds up booleans.")
    return b.ScatterND(zeros, b.cast(indices, np.int64), updates, reduction="add")


@translates("SparseToDense")
def densify(b: Builder, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    rows = b.cast(indices if indices.rank == 2 else b.Reshape(indices, [-1, 1]), np.int64)
    updates = b.Expand(values, b.Shape(rows, end=1))
    return b.ScatterND(b.Expand(default, b.vector(shape)), rows, updates)


@translates("DynamicStitch", "ParallelDynamicStitch")
def stitch(b: Builder, *operands: Tensor) -> Tensor:
    """The result is as long as the largest index asks, and later parts overwrite earlier ones."""
    count = len(operands) // 2
    places = [b.cast(part, np.int64) for part in operands[:count]]
    every = b.Concat(*(b.Reshape(part, [-1]) for part in places), [-1], axis=0)
    shape = b.vector(b.ReduceMax(every) + 1, b.Shape(operands[count], start=operands[0].rank))
    result = b.Expand(b.tensor(0, operands[count].dtype), shape)
    for indices, part in zip(places, operands[count:], strict=True):
        result = b.ScatterND(result, b.Unsqueeze(indices, [-1]), part)
    return result


def _combine(b: Builder, kind: str, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """Reduce the rows of `x` that share an id. Those with a negative id are left out."""
    if kind in ("Max", "Min"):
        limits = dtypes.iinfo(x.dtype) if x.is_integer else dtypes.finfo(x.dtype)
        start = limits.min if kind == "Max" else limits.max
    else:
        start = int(kind == "Prod")
    shape = b.vector(count + 1, b.Shape(x, start=ids.rank))
    rows = b.Unsqueeze(b.Where(ids < 0, count, ids), [-1])
    initial = b.Expand(b.tensor(start, x.dtype), shape)
    return b.slice(b.ScatterND(initial, rows, x, reduction=_REDUCTIONS[kind]), 0, 0, -1)


@translates(*(f"UnsortedSegment{kind}" for kind in _REDUCTIONS))
@translates(*(f"Segment{kind}V2" for kind in _REDUCTIONS))
def unsorted_segments(b: Builder, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    kind = b.operator.partition("Segment")[2].removesuffix("V2")
    total = b.Reshape(b.cast(count, np.int64), [])
    return _combine(b, kind, x, b.cast(ids, np.int64), total)


@translates(*(f"Segment{kind}" for kind in (*_REDUCTIONS, "Mean")))
def segments(b: Builder, x: Tensor, ids: Tensor, count: Tensor | None = None) -> Tensor:
    """A segment with no rows is 0, or 1 for a product."""
    kind = b.operator.partition("Segment")[2].removesuffix("WithNumSegments")
    rank, ids = b.inputs[0].rank, b.cast(ids, np.int64)
    if count is None:
        count = b.ReduceMax(b.Concat(ids, [-1], axis=0), keepdims=0) + 1
    count = b.cast(count, np.int64)
    result = _combine(b, kind if kind in _REDUCTIONS else "Sum", x, ids, count)
    if kind in ("Sum", "Prod"):
        return result
    lengths = _combine(b, "Sum", b.Expand(b.tensor(1), b.Shape(ids)), ids, count)
    lengths = b.Reshape(lengths, [-1] + [1] * (rank - 1))
    if kind in ("Max", "Min"):
        return b.where(lengths > 0, result, 0)
    divisor = b.cast(b.Max(lengths, 1), x.dtype)
    return result / (divisor if kind == "Mean" else b.Sqrt(divisor))


@translates(*(f"SparseSegment{kind}" for kind in ("Sum", "Mean", "SqrtN")))
@translates(*(f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN")))
def sparse_segments(b: Builder, x: Tensor, rows: Tensor, *rest: Tensor) -> Tensor:
    return segments(b, b.Gather(x, rows), *rest)


@translates("MatrixBandPart")
def band(b: Builder, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """tf2onnx multiplies by a mask, which turns a cleared infinity into NaN."""
    for limit, is_upper in ((lower, True), (upper, False)):
        if limit.static is None:
            width = b.cast(limit, np.int64)
            width = b.Where(width < 0, b.size(x, -1) + b.size(x, -2), width)
            x = b.Trilu(x, -width if is_upper else width, upper=int(is_upper))
        elif (known := limit.constant("width")) >= 0:
            x = b.Trilu(x, -known if is_upper else known, upper=int(is_upper))
    return x


def _offset(k: Tensor | None) -> int:
    offsets = {0} if k is None else set(k.ints("k"))
    require(len(offsets) == 1, "It takes a band of several diagonals.")
    return offsets.pop()


def _with_diagonal(
    b: Builder, diagonal: Tensor, offset: int, height: Tensor, width: Tensor, rest: Tensor
) -> Tensor:
    rows, columns = b.Unsqueeze(b.arange(height), [1]), b.arange(width)
    places = b.Min(b.Min(rows, columns), b.size(diagonal, -1) - 1)
    return b.where(b.Equal(columns - rows, offset), b.Gather(diagonal, places, axis=-1), rest)


@translates("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(b: Builder, diagonal: Tensor, k: Tensor | None = None, *rest: Tensor) -> Tensor:
    offset, length = _offset(k), b.size(diagonal, -1)
    asked = [side.constant("size") for side in rest[:2]] or [-1, -1]
    least = [abs(offset)] * 2 if max(asked) < 0 else [max(-offset, 0), max(offset, 0)]
    pairs = zip(asked, least, strict=True)
    height, width = (length + more if size < 0 else b.tensor(size) for size, more in pairs)
    fill = rest[2] if rest else b.tensor(0, diagonal.dtype)
    return _with_diagonal(b, diagonal, offset, height, width, fill)


@translates("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(b: Builder, x: Tensor, diagonal: Tensor, k: Tensor | None = None) -> Tensor:
    return _with_diagonal(b, diagonal, _offset(k), b.size(x, -2), b.size(x, -1), x)


@translates("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def take_diagonal(b: Builder, x: Tensor, k: Tensor | None = None, *_: Tensor) -> Tensor:
    offset, height, width = _offset(k), b.size(x, -2), b.size(x, -1)
    top, left = max(-offset, 0), max(offset, 0)
    steps = b.arange(b.Min(height - top, width - left))
    flat = b.Reshape(x, b.vector(b.Shape(x, end=-2), height * width), allowzero=1)
    return b.Gather(flat, (steps + top) * width + (steps + left), axis=-1)


@translates("RaggedRange")
def ragged_range(b: Builder, starts: Tensor, limits: Tensor, deltas: Tensor) -> list[Tensor]:
    """A row whose limit lies behind its start is empty."""
    spans = limits - starts
    if spans.is_integer:
        lengths = (spans + b.Mod(-spans, deltas)) / deltas
    else:
        lengths = b.Ceil(spans / deltas)
    lengths = b.Max(b.Reshape(b.cast(lengths, np.int64), [-1]), 0)
    splits = b.Concat([0], b.CumSum(lengths, 0), axis=0)
    total, ones = b.Gather(splits, -1), b.Expand(b.tensor(1), b.Shape(splits))
    rows = b.CumSum(_combine(b, "Sum", ones, splits, total), 0) - 1
    first, step = (b.Gather(b.Expand(x, b.Shape(lengths)), rows) for x in (starts, deltas))
    values = first + b.cast(b.arange(total) - b.Gather(splits, rows), starts.dtype) * step
    return [b.cast(splits, b.outputs[0].dtype), values]


@translates("SparseFillEmptyRows")
def fill_empty_rows(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> list[Tensor]:
    """The result is in the order of its rows. tf2onnx puts the new ones last."""
    rows = b.Gather(indices, 0, axis=1)
    ones = b.Expand(b.tensor(1), b.Shape(rows))
    is_empty = b.Equal(_combine(b, "Sum", ones, rows, b.Gather(shape, 0)), 0)
    empty = b.Transpose(b.NonZero(is_empty), perm=[1, 0])
    added = b.Pad(empty, b.vector(0, 0, 0, b.size(indices, 1) - 1))
    indices = b.Concat(indices, added, axis=0)
    values = b.Concat(values, b.Expand(default, b.Shape(empty, end=1)), axis=0)
    _, order = b.multi("TopK", 2, b.Gather(indices, 0, axis=1), b.Shape(indices, end=1), largest=0)
    return [b.Gather(indices, order), b.Gather(values, order), is_empty]


@translates("Bincount", "DenseBincount")
def count_bins(b: Builder, ids: Tensor, size: Tensor, weights: Tensor) -> Tensor | None:
    """Handles the weighted form, whose weights tf2onnx ignores."""
    if weights.static is not None and not weights.static.size:
        return None
    require(b.operator == "Bincount" or ids.rank == 1, "It weighs each row by itself.")
    count, bins = b.Reshape(b.cast(size, np.int64), []), b.Reshape(b.cast(ids, np.int64), [-1])
    return _combine(b, "Sum", b.Reshape(weights, [-1]), b.Min(bins, count), count)
