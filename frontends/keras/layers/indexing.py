"""The operations that slice, join and reshape tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.builder import END
from irconv.core.graph import dims, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, NotTraced, Unhandled, fixed_size
from irconv.frontends.keras.graph.registry import operation


def _ints(numbers: Any) -> list[int]:
    """Constant integers as a list. Raises `Unhandled` for anything else."""
    items = list(numbers) if isinstance(numbers, list | tuple | np.ndarray) else [numbers]
    if not all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items):
        raise Unhandled
    return [int(item) for item in items]


def _as_slice(key: Any) -> Any:
    """Keras 2 keeps a slice as a dictionary."""
    return slice(key["start"], key["stop"], key["step"]) if isinstance(key, dict) else key


@operation("GetItem", "__operators__.getitem")
def get_item(b: LayerBuilder, x: Any, key: Any) -> ir.Value:
    x = b.tensor(x)
    keys = [_as_slice(item) for item in (key if isinstance(key, list | tuple) else [key])]
    spare = rank(x) - sum(item is not None and item is not ... for item in keys)
    axis = 0
    for item in keys:
        if item is ...:
            axis += spare
        elif item is None:
            x, axis = b.Unsqueeze(x, [axis]), axis + 1
        elif isinstance(item, slice):
            x, axis = _sliced(b, x, axis, item), axis + 1
        else:
            x = b.Gather(x, _ints([item])[0], axis=axis)
    return x


def _sliced(b: LayerBuilder, x: ir.Value, axis: int, key: slice) -> ir.Value:
    (step,) = _ints([1 if key.step is None else key.step])
    if step < 0 and key.start is not None and _ints([key.start])[0] < -1:
        # From before the first element, ONNX still takes that element, and Python none.
        stop = None if key.stop is None else -1 - _ints([key.stop])[0]
        return _sliced(b, b.flip(x, axis), axis, slice(-1 - key.start, stop, -step))
    first, last = (0, END) if step > 0 else (-1, -END - 1)
    bounds = first if key.start is None else key.start, last if key.stop is None else key.stop
    start, stop = _ints(bounds)
    return x if (start, stop, step) == (0, END, 1) else b.slice(x, axis, start, stop, step)


@operation("Concatenate", "concat")
def concatenate(b: LayerBuilder, parts: Sequence[Any], axis: Any) -> ir.Value:
    return b.Concat(*(b.tensor(part, b.result_dtype) for part in parts), axis=_ints(axis)[0])


@operation("Stack", "stack")
def stack(b: LayerBuilder, parts: Sequence[Any], axis: Any = 0) -> ir.Value:
    rows = [b.Unsqueeze(b.tensor(part, b.result_dtype), _ints(axis)) for part in parts]
    return b.Concat(*rows, axis=axis)


@operation("Split", "split")
def split(b: LayerBuilder, x: ir.Value, indices_or_sections: Any, axis: Any = 0) -> list[ir.Value]:
    if not isinstance(indices_or_sections, int):
        raise Unhandled
    sizes = [fixed_size(x, _ints(axis)[0]) // indices_or_sections] * indices_or_sections
    return b.multi("Split", len(sizes), x, sizes, axis=axis)


@operation("Reshape", "reshape")
def reshape(b: LayerBuilder, x: Any, newshape: Any) -> ir.Value:
    if isinstance(newshape, ir.Value):
        return b.Reshape(b.tensor(x), b.cast(newshape, np.int64), allowzero=1)
    parts = [
        b.Unsqueeze(b.cast(size, np.int64), [0]) if isinstance(size, ir.Value) else _ints(size)
        for size in (newshape if isinstance(newshape, list | tuple) else _ints(newshape))
    ]
    is_empty = any(isinstance(part, list) and 0 in part for part in parts)
    return b.Reshape(b.tensor(x), b.vector(*parts), allowzero=1 if is_empty else None)


@operation("shape", "compat.v1.shape")
def shape(b: LayerBuilder, x: ir.Value, out_type: Any = None) -> ir.Value:
    return b.Shape(x)


@operation("Transpose", "transpose", "compat.v1.transpose")
def transpose(b: LayerBuilder, x: Any, axes: Any = None) -> ir.Value:
    x = b.tensor(x)
    order = range(rank(x))[::-1] if axes is None else [axis % rank(x) for axis in _ints(axes)]
    return b.transpose(x, list(order))


@operation("ExpandDims", "expand_dims")
def expand_dims(b: LayerBuilder, x: Any, axis: Any) -> ir.Value:
    return b.Unsqueeze(b.tensor(x), _ints(axis))


@operation("Squeeze", "squeeze", "compat.v1.squeeze")
def squeeze(b: LayerBuilder, x: ir.Value, axis: Any = None) -> ir.Value:
    if axes := [] if axis is None else _ints(axis):
        return b.Squeeze(x, axes)
    if not all(isinstance(size, int) for size in dims(x)):
        raise NotTraced(
            f"The squeeze {b.origin.name!r} has no axis, so it also drops a free size that happens "
            "to be 1. Give it an axis, or fix the sizes with --input."
        )
    return b.Squeeze(x)


@operation("Flip", "reverse")
def flip(b: LayerBuilder, x: ir.Value, axis: Any) -> ir.Value:
    for own in range(rank(x)) if axis is None else _ints(axis):
        x = b.flip(x, own)
    return x


@operation("Tile", "tile")
def tile(b: LayerBuilder, x: Any, repeats: Any) -> ir.Value:
    if len(_ints(repeats)) != rank(x := b.tensor(x)):
        raise Unhandled
    return b.Tile(x, _ints(repeats))


@operation("ZerosLike", "zeros_like")
def zeros_like(b: LayerBuilder, x: ir.Value, dtype: Any = None) -> ir.Value:
    return b.full(x, 0, b.result_dtype)


@operation("OnesLike", "ones_like")
def ones_like(b: LayerBuilder, x: ir.Value, dtype: Any = None) -> ir.Value:
    return b.full(x, 1, b.result_dtype)
