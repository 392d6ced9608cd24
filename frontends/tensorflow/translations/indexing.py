"""Operators that pick, move or order elements."""

from __future__ import annotations

import numpy as np

from irconv.frontends.searching import count_at_most
from irconv.frontends.tensorflow.translations.builder import (
    END,
    START,
    Builder,
    Operand,
    Tensor,
    require,
)
from irconv.frontends.tensorflow.translations.registry import translates


def _elements(b: Builder, vector: Tensor, count: int) -> list[Operand]:
    """The elements of a vector: Python integers where they are constant, else int64 scalars."""
    if vector.static is not None:
        return vector.ints("elements")
    if packed := vector.made_by("Pack"):
        return [b.cast(x, np.int64) if x.static is None else x.ints("elements")[0] for x in packed]
    flat = b.vector(vector)
    return [b.Gather(flat, index) for index in range(count)]


@translates("StridedSlice")
def strided_slice(b: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    count = next((size for side in (strides, begin) for size in side.shape if size is not None), -1)
    require(count >= 0, "The number of its indices is unknown.")
    firsts, lasts, steps = (_elements(b, side, count) for side in (begin, end, strides))

    def has(mask: str, index: int) -> bool:
        return bool(b.attribute(f"{mask}_mask", 0) >> index & 1)

    # Axes after an ellipsis count from the end, so the rank need not be known.
    gap = next((index for index in range(count) if has("ellipsis", index)), count)
    added = [index for index in range(count) if has("new_axis", index) and index != gap]
    taken = [index for index in range(count) if index not in (*added, gap)]
    dropped = [index for index in taken if has("shrink_axis", index)]
    kept = [index for index in range(count) if index not in (*dropped, gap)]

    def axis_of(index: int, among: list[int]) -> int:
        return among.index(index) - (len(among) if index > gap else 0)

    rows = []
    for index in taken:
        axis, first, last, step = axis_of(index, taken), firsts[index], lasts[index], steps[index]
        if index in dropped:
            first = 0 if has("begin", index) and b.attribute("offset") is not None else first
            after = _choose(b, _is_equal(b, first, -1), END, first + 1)
            rows.append((first, after, axis, 1))
            continue
        if b.attribute("offset"):  # TFLite's `end` is then a length
            last = first + last
        is_backwards = step < 0
        if has("begin", index):
            first = _choose(b, is_backwards, -1, 0)
        if has("end", index):
            last = _choose(b, is_backwards, START, END)
        if is_backwards is not False and not (isinstance(first, int) and first >= -1):
            # From before the first element TensorFlow takes nothing, and ONNX that element.
            size = x.shape[axis] if x.has_rank and x.shape[axis] else b.size(x, axis)
            last = _choose(b, is_backwards, _choose(b, first + size < 0, 0, last), last)
        if not (has("begin", index) and has("end", index) and _is_equal(b, step, 1) is True):
            rows.append((first, last, axis, step))
    if rows:
        x = b.Slice(x, *(b.vector(*column) for column in zip(*rows, strict=True)))
    if dropped:
        x = b.Squeeze(x, [axis_of(index, taken) for index in dropped])
    return b.Unsqueeze(x, [axis_of(index, kept) for index in added]) if added else x


def _is_equal(b: Builder, x: Operand, number: int) -> Tensor | bool:
    return b.Equal(x, number) if isinstance(x, Tensor) else x == number


def _choose(b: Builder, condition: Tensor | bool, x: Operand, y: Operand) -> Operand:
    if isinstance(condition, bool):
        return x if condition else y
    return b.Where(condition, b.tensor(x), y)


@translates("Slice")
def slice_by_size(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A size of -1 runs to the end, which overflows in tf2onnx if the start is computed."""
    starts, sizes = b.vector(begin), b.vector(size)
    if starts.static is not None and sizes.static is not None:
        return b.Slice(x, starts, np.where(sizes.static < 0, END, starts.static + sizes.static))
    if size.static is None and not size.made_by("Pack"):
        return b.Slice(x, starts, b.Where(sizes < 0, END, starts + sizes))
    lengths = _elements(b, size, 0)
    pairs = zip(_elements(b, begin, len(lengths)), lengths, strict=True)
    ends = [_choose(b, length < 0, END, start + length) for start, length in pairs]
    return b.Slice(x, starts, b.vector(*ends))


@translates("Reshape")
def reshape(b: Builder, x: Tensor, shape: Tensor) -> Tensor | None:
    """In ONNX a size of 0 copies the input's, unless `allowzero` is set."""
    known = [part.static for part in shape.made_by("Pack") or [shape]]
    if all(part is not None and part.all() for part in known):
        return None
    infers = any(part is not None and np.any(part < 0) for part in known)
    return b.Reshape(x, b.vector(shape), allowzero=None if infers else 1)


@translates("SplitV")
def split(b: Builder, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor] | None:
    """One size may be -1, for the rest."""
    (index,), known = axis.ints("axis"), sizes.static
    if known is not None and (known.min() >= 0 or x.shape[index] is not None):
        return None
    wanted = b.vector(sizes)
    rest = b.size(x, index) - (b.ReduceSum(wanted) + 1)
    return b.multi("Split", len(b.outputs), x, b.Where(wanted < 0, rest, wanted), axis=index)


@translates("GatherV2")
def gather(b: Builder, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor | None:
    """With batch axes, tf2onnx needs both `axis` and `batch_dims` counted from the front."""
    (index,), batch = axis.ints("axis"), b.attribute("batch_dims", 0)
    if not batch:
        wide = indices if indices.dtype.itemsize > 2 else b.cast(indices, np.int64)
        return b.Gather(x, wide, axis=index)
    b.node.set_attr("batch_dims", batch + indices.rank if batch < 0 else batch)
    b.graph.replace_input(b.node, axis.name, b.tensor(index % x.rank).name, 2)
    return None


@translates("ReverseV2")
def reverse(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    return b.flip(x, axes.ints("axes"))


@translates("ReverseSequence")
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor) -> Tensor | None:
    """ONNX takes the batch and the time on the first two axes only."""
    batch, time = b.attribute("batch_dim", 0), b.attribute("seq_dim")
    if {batch, time} == {0, 1}:
        return None
    order = [batch, time, *(axis for axis in range(x.rank) if axis not in (batch, time))]
    moved = b.Transpose(x, perm=order)
    y = b.ReverseSequence(moved, b.cast(lengths, np.int64), batch_axis=0, time_axis=1)
    return b.Transpose(y, perm=np.argsort(order).tolist())


@translates("Roll")
def roll(b: Builder, x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    indices = axes.ints("axes")
    for axis, shift in zip(indices, _elements(b, shifts, len(indices)), strict=True):
        size = x.shape[axis]
        if size and isinstance(shift, int):
            cut: Operand = -shift % size
        else:
            cut = b.Mod(b.tensor(-shift), b.Max(b.size(x, axis), 1))
        x = b.Concat(b.slice(x, axis, cut, END), b.slice(x, axis, 0, cut), axis=axis)
        b.graph.set_shape(x.name, b.graph.get_shape(b.inputs[0].name))
    return x


@translates("Pad", "PadV2", "MirrorPad")
def pad(b: Builder, x: Tensor, paddings: Tensor, fill: Tensor | None = None) -> Tensor:
    mode, known = b.attribute("mode", "constant").lower(), paddings.static
    if known is None:
        pads = b.Reshape(b.Transpose(b.cast(paddings, np.int64), perm=[1, 0]), [-1])
    else:
        pads = b.vector(known.T)
    if mode == "symmetric" and (known is None or known.max() > 1):
        for axis in range(x.rank):
            if known is None or known[axis].any():
                before, after = b.Gather(pads, axis), b.Gather(pads, axis + x.rank)
                size = b.size(b.inputs[0], axis)
                places = b.Range(-before, size + after, 1)
                places = b.Min(b.Max(places, -1 - places), 2 * size - 1 - places)
                x = b.Gather(x, places, axis=axis)
        return x
    dtype = np.int32 if x.dtype in (np.int16, np.uint16) else x.dtype
    fills = [] if fill is None else [b.cast(b.Reshape(fill, []) if fill.rank else fill, dtype)]
    mode = "edge" if mode == "symmetric" else mode
    return b.cast(b.Pad(b.cast(x, dtype), pads, *fills, mode=mode), x.dtype)


@translates("TopKV2")
def top_k(b: Builder, x: Tensor, k: Tensor) -> list[Tensor]:
    """tf2onnx sorts everything as float32."""
    values, indices = b.multi("TopK", 2, x, b.vector(k))
    return [values, b.cast(indices, b.outputs[1].dtype)]


@translates("Unique", "UniqueWithCounts")
def unique(b: Builder, x: Tensor) -> list[Tensor]:
    wide = b.cast(x, np.int64) if x.is_integer or x.dtype == np.bool_ else x
    values, _, places, counts = b.multi("Unique", 4, wide, sorted=0)
    results = zip((values, places, counts), b.outputs, strict=False)
    return [b.cast(result, output.dtype) for result, output in results]


@translates("InvertPermutation")
def invert_permutation(b: Builder, x: Tensor) -> Tensor:
    return b.ScatterElements(x, x, b.cast(b.arange(b.size(x, 0)), x.dtype))


@translates("Bucketize")
def bucketise(b: Builder, x: Tensor) -> Tensor:
    """TensorFlow holds the boundaries in float32, and compares integers with them as such."""
    x = b.cast(x, np.float32) if x.is_integer else x
    boundaries = np.array(b.attribute("boundaries"), np.float32).astype(x.dtype)
    return b.cast(count_at_most(b, boundaries, x), np.int32)


@translates("UpperBound")
def search_sorted(b: Builder, table: Tensor, x: Tensor) -> Tensor:
    if (rows := table.static) is not None and len(rows) == 1:
        return b.cast(count_at_most(b, rows[0], x), b.outputs[0].dtype)
    is_passed = ~(b.Unsqueeze(x, [2]) < b.Unsqueeze(table, [1]))
    return b.cast(b.ReduceSum(b.cast(is_passed, np.int64), [2], keepdims=0), b.outputs[0].dtype)


@translates("OneHot")
def one_hot(b: Builder, ids: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    """An id outside [0, depth) sets nothing. In ONNX a negative one counts from the end."""
    axis, classes = b.attribute("axis", -1), b.arange(depth)
    if axis != -1 and axis < ids.rank:
        classes = b.Unsqueeze(classes, range(1, ids.rank - axis + 1))
    is_set = b.Equal(b.Unsqueeze(b.cast(ids, np.int64), [axis]), classes)
    if on.static == 1 and off.static == 0:
        return b.cast(is_set, on.dtype)
    return b.where(is_set, on, off)


@translates("ShapeN")
def shapes(b: Builder, *tensors: Tensor) -> list[Tensor]:
    return [b.cast(b.Shape(x), b.outputs[0].dtype) for x in tensors]
