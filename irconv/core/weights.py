"""Constants, and constants derived from them lazily and with their provenance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes, provenance, regrouping
from irconv.core.graph import array, dtype, static_shape

SMALL = 1024  # elements; a constant up to this size is computed at once
_STRIP = 16  # columns; more would push each other out of the cache
_Step = tuple[Callable[[np.ndarray], np.ndarray], np.dtype]  # and the dtype of its result


def from_array(contents: np.ndarray, name: str | None = None) -> ir.Value:
    """A constant that belongs to no graph yet. `Builder` adopts it when a node reads it."""
    return from_tensor(ir.Tensor(np.asarray(contents, order="C")), name)


def from_tensor(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    """As `from_array`, for a tensor that may be lazy."""
    shape, element = ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
    return ir.Value(name=name, shape=shape, type=element, const_value=tensor)


def lazy_like(
    like: ir.TensorProtocol, contents: Callable[[], ir.TensorProtocol]
) -> ir.TensorProtocol:
    """A lazy tensor with the metadata of `like`."""
    return ir.LazyTensor(
        contents,
        like.dtype,
        ir.Shape(like.shape.numpy()),
        name=like.name,
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
    )


def contiguous(contents: np.ndarray) -> np.ndarray:
    """The array in C order. NumPy copies a transposed matrix faster in narrow strips."""
    if contents.flags.c_contiguous:
        return contents
    result = np.empty(contents.shape, contents.dtype)
    for start in range(0, contents.shape[-1], _STRIP):
        result[..., start : start + _STRIP] = contents[..., start : start + _STRIP]
    return result


def shape_of(weight: ir.Value) -> tuple[int, ...]:
    """The shape of a constant, which is always fixed."""
    shape = static_shape(weight)
    assert shape is not None
    return shape


class _Derived(ir.LazyTensor):
    """A stored tensor and the steps since. Nested lazy tensors would overflow the stack."""

    def __init__(
        self,
        root: ir.TensorProtocol,
        steps: Sequence[_Step],
        shape: Sequence[int],
        history: provenance.WeightOrigin,
    ) -> None:
        def contents() -> ir.TensorProtocol:
            held = root.numpy()
            for compute, element in steps:
                held = np.asarray(compute(held), element)
            return ir.Tensor(held)

        super().__init__(contents, ir.DataType.from_numpy(steps[-1][1]), ir.Shape(shape))
        self.root, self.steps, self.history = root, steps, history


def derive(
    weight: ir.Value,
    step: tuple[str, Any],
    shape: Sequence[int],
    compute: Callable[[np.ndarray], np.ndarray],
    new_dtype: np.dtype | None = None,
) -> ir.Value:
    """`compute(weight)`, which has `shape` and, unless told otherwise, the weight's dtype."""
    source, element = weight.const_value, dtype(weight) if new_dtype is None else new_dtype
    assert source is not None
    if isinstance(source, _Derived):
        steps = (*source.steps, (compute, element))
        lazy = _Derived(source.root, steps, shape, source.history.then(*step))
    else:
        lazy = _Derived(source, [(compute, element)], shape, provenance.WeightOrigin("", (step,)))
    value = from_tensor(ir.Tensor(lazy.numpy()) if lazy.size <= SMALL else lazy, weight.name)
    origin = provenance.weight_origin(weight)
    provenance.set_weight_origin(value, origin and origin.then(*step))
    return value


def transpose(weight: ir.Value, perm: Sequence[int]) -> ir.Value:
    """Permute a constant's axes lazily."""
    if axes.is_identity(perm):
        return weight
    shape = axes.permute(shape_of(weight), perm)
    return derive(weight, ("transpose", tuple(perm)), shape, lambda w: w.transpose(perm))


def reshape(weight: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Reshape a constant lazily. `shape` may hold one -1."""
    before = shape_of(weight)
    after = np.broadcast_to(0, before).reshape(shape).shape
    if after == before:
        return weight
    return derive(weight, ("reshape", (before, after)), after, lambda w: w.reshape(after))


def take(weight: ir.Value, axis: int, ranges: Sequence[tuple[int, int]]) -> ir.Value:
    """The (start, stop) ranges of one axis, joined: a split, or gates in another order."""
    index = regrouping.indices_of(ranges)
    shape = list(shape_of(weight))
    shape[axis] = len(index)
    value = derive(weight, ("take", (axis, tuple(ranges))), shape, lambda w: w.take(index, axis))
    if provenance.is_trained(weight):
        origin = regrouping.taken(_part(weight), axis % len(shape), tuple(ranges))
        provenance.set_weight_origin(value, origin)
    return value


def join(parts: Sequence[ir.Value], axis: int) -> ir.Value:
    """Concatenate constants. If they are trained, the provenance keeps every part."""
    value = from_array(np.concatenate([array(part) for part in parts], axis), parts[0].name)
    if any(map(provenance.is_trained, parts)):
        origin = regrouping.joined([_part(part) for part in parts], axis % len(shape_of(value)))
    else:
        first = provenance.weight_origin(parts[0])
        origin = first and first.then("compute", ("Concat",))
    provenance.set_weight_origin(value, origin)
    return value


def add(first: ir.Value, second: ir.Value) -> ir.Value:
    """The sum of two constants of one shape, such as a recurrent layer's two biases."""
    other = provenance.weight_origin(second)
    if provenance.is_trained(first) and not provenance.is_trained(second):
        if not array(second).any():
            return first
    elif provenance.is_trained(first):
        return derive(first, ("add", other), shape_of(first), lambda own: own + array(second))
    return combine(first, [second], lambda own: own + array(second))


def _part(weight: ir.Value) -> regrouping.Part:
    origin = provenance.weight_origin(weight) if provenance.is_trained(weight) else None
    return origin, shape_of(weight)


def combine(
    weight: ir.Value, others: Sequence[ir.Value], compute: Callable[[np.ndarray], np.ndarray]
) -> ir.Value:
    """`compute(weight)` in at least float32, with the same shape. It also reads `others`."""
    origins = (provenance.weight_origin(other) for other in others)
    step = "compute", tuple(origin.name for origin in origins if origin)
    wide = dtypes.widened(dtype(weight))
    return derive(weight, step, shape_of(weight), lambda own: compute(own.astype(wide, copy=False)))


def identity(weight: ir.Value) -> object:
    """A key that is equal for constants made from one constant by the same exact steps."""
    origin, tensor = provenance.weight_origin(weight), weight.const_value
    if origin is not None and (origin.is_exact or (origin.trained and _is_traced(origin))):
        return origin
    if isinstance(tensor, _Derived) and tensor.history.is_exact:  # from a folded constant
        return origin, tensor.root, tensor.history
    return weight


def _is_traced(origin: provenance.WeightOrigin) -> bool:
    return all(step != "compute" for step, _ in origin.steps)
