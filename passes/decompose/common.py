"""Small graph builders that many decompositions share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes, provenance, weights
from irconv.core.builder import END, Builder, Operand
from irconv.core.graph import dtype, is_constant, is_tensor, present, rank
from irconv.core.ops import support
from irconv.core.ops.support import Limit

# For operators whose outputs inference may not know. Goes with `needs_ranks=False`.
UNRANKED_INPUTS = Limit(
    support.UNKNOWN_RANK.description, lambda node: not all(map(is_tensor, present(node)))
)


def sizes(b: Builder, x: ir.Value, chosen: Iterable[int]) -> ir.Value:
    """The sizes of some axes, as a vector."""
    return b.vector(*(b.size(x, axis) for axis in chosen))


def volume(b: Builder, x: ir.Value, chosen: Iterable[int]) -> ir.Value:
    """The product of some sizes, as a vector of one element."""
    factors = [b.size(x, axis) for axis in chosen]
    return functools.reduce(b.Mul, factors) if factors else b.constant([1])


def reshape(b: Builder, x: ir.Value, *parts: Operand) -> ir.Value:
    """Reshape to the concatenated parts. A 0 means an empty axis, not a copied size."""
    return b.Reshape(x, b.vector(*parts), allowzero=1)


def as_scalar(b: Builder, x: ir.Value) -> ir.Value:
    """A tensor of one element, with rank 0."""
    return x if rank(x) == 0 else b.Squeeze(x, list(range(rank(x))))


def as_size(b: Builder, x: ir.Value) -> ir.Value:
    """A tensor of one element as an int64 vector."""
    return b.cast(x if rank(x) == 1 else b.Reshape(x, [1]), np.int64)


def element(b: Builder, vector: ir.Value, index: int) -> ir.Value:
    """One element of a vector, as a vector."""
    return b.slice(vector, 0, index, index + 1)


def arange(b: Builder, count: ir.Value | int) -> ir.Value:
    """The int64 vector `0, 1, ..., count - 1`."""
    if isinstance(count, int):
        return b.constant(np.arange(count, dtype=np.int64))
    return b.Range(0, as_scalar(b, count), 1)


def along(b: Builder, vector: ir.Value, axis: int, count: int) -> ir.Value:
    """Reshape a vector so that it broadcasts along `axis` of a tensor of rank `count`."""
    trailing = list(range(1, count - axis % count))
    return b.Unsqueeze(vector, trailing) if trailing else vector


def positions(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Each element's index on one axis, in a shape that broadcasts against `x`."""
    return along(b, arange(b, b.size(x, axis)), axis, rank(x))


def full(b: Builder, shape: Operand, fill: object, like: ir.Value | np.dtype | type) -> ir.Value:
    """Like `np.full`, in the dtype of `like`."""
    return b.Expand(b.constant(fill, like), shape)


def flip(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Reverse one axis."""
    return b.slice(x, axis, -1, -END, -1)


def move_axis(b: Builder, x: ir.Value, source: int, destination: int) -> ir.Value:
    """Like `np.moveaxis`, for one axis."""
    return b.transpose(x, axes.moving(rank(x), source, destination))


def stack(b: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    """Join tensors along a new axis."""
    return b.Concat(*(b.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def section(b: Builder, x: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
    """Slice one axis. A weight is cut at build time, and keeps its provenance."""
    if is_constant(x) and not provenance.is_whole(x):
        return weights.take(x, axis, [(start, stop)])
    return b.slice(x, axis, start, stop)


def true_indices(b: Builder, mask: ir.Value) -> ir.Value:
    """The indices at which a boolean vector is true."""
    return b.Squeeze(b.NonZero(mask), [0])


def wrapped(b: Builder, index: ir.Value, size: Operand) -> ir.Value:
    """Make negative indices count from the start."""
    return b.Where(b.Less(index, 0), b.Add(index, size), index)


def upcast_half(b: Builder, x: ir.Value) -> ir.Value:
    """Cast half precision to float32, in which sums and squares do not overflow."""
    return b.cast(x, np.float32) if dtypes.is_half(dtype(x)) else x


def loop(
    b: Builder, trips: ir.Value, states: Sequence[ir.Value], step: Callable[..., Sequence[ir.Value]]
) -> list[ir.Value]:
    """Repeat `step(builder, index, *states)`, which gives the next states, then what to stack.

    The states must keep their shapes.
    """
    counters = ir.val("step", ir.DataType.INT64, []), ir.val("running", ir.DataType.BOOL, [])
    carried = [ir.Value(type=state.type, shape=state.shape) for state in states]
    body = b.subgraph(
        [*counters, *carried],
        lambda inner, index, running, *now: [running, *step(inner, index, *now)],
    )
    return b.multi("Loop", len(body.outputs) - 1, as_scalar(b, trips), True, *states, body=body)
