"""Tensors whose elements depend only on their own positions, as position ids and masks do.

    Unsqueeze(Range(0, n, 1), 1) >= Range(0, n, 1)      is `true if i - j >= 0 else false`

A formula holds for every value of the free sizes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core import axes, dtypes
from irconv.core.graph import (
    Dim,
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_ranked,
    kind,
    operand,
    present,
    rank,
    required,
    scalar,
    slice_axes,
    slice_steps,
    transpose_perm,
)
from irconv.core.ops import families
from irconv.core.provenance import is_trained
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import expression

DEEPEST = 32
_COUNTING = (ir.DataType.INT32, ir.DataType.INT64)


@dataclass(frozen=True)
class Formula:
    """`offset + slopes . position`. With `sides`: the first where that is < 0, else the second."""

    slopes: tuple[int, ...]
    offset: Any
    sides: tuple[Any, Any] | None = None

    @property
    def uniform_value(self) -> Any:
        """The number that every element equals, or None."""
        return None if any(self.slopes) else self.offset

    @property
    def is_ramp(self) -> bool:
        """Whether the elements change linearly with their position."""
        return self.sides is None and any(self.slopes)


class _Unknown(Exception):
    """The tensor has no formula."""


def formula(value: ir.Value) -> Formula | None:
    """The formula that gives a tensor's elements, or None if none is found."""
    try:
        with np.errstate(all="ignore"):
            return _Reader().of(value, DEEPEST)
    except _Unknown:
        return None


def fills(own: Dim, full: Dim) -> bool:
    """Whether an axis that broadcasts to `full` already has that size."""
    if isinstance(own, int) or own == full:
        return own == full
    size = expression(own)  # the first rows of a table: a longer input does not broadcast
    capped = isinstance(size, sympy.Min) and size.args[1:] == (expression(full),)
    return capped and size.args[0].is_Integer and size.args[0] > 1


def _require(condition: object) -> None:
    if not condition:
        raise _Unknown


def _uniform(count: int, fill: Any) -> Formula:
    return Formula((0,) * count, fill)


def _simplest(found: Formula, shape: Sequence[Dim]) -> Formula:
    slopes = tuple(0 if size == 1 else s for s, size in zip(found.slopes, shape, strict=True))
    if found.sides is not None:
        low, high = found.sides
        if low == high or (found.offset >= 0 and min(slopes, default=0) >= 0):
            return _uniform(len(shape), high)
        if found.offset < 0 and max(slopes, default=0) <= 0:
            return _uniform(len(shape), low)
    return replace(found, slopes=slopes)


def of_array(contents: np.ndarray) -> Formula | None:
    """The formula of a constant that is uniform, a ramp or a triangle, or None."""
    if (
        not contents.size
        or not dtypes.is_real(contents.dtype)
        or dtypes.is_unsigned(contents.dtype)
    ):
        return None
    first, count = contents.flat[0], contents.ndim
    if (contents == first).all():
        return _uniform(count, first)
    places: list[np.ndarray] = list(np.indices(contents.shape, sparse=True))
    if dtypes.is_signed(contents.dtype):
        seconds = (contents.take(1, axis, mode="clip").flat[0] for axis in range(count))
        slopes = tuple(int(second) - int(first) for second in seconds)
        if np.all(contents == int(first) + sum(map(operator.mul, slopes, places))):
            return Formula(slopes, first)
    if count > 1:
        above = contents[..., -1].flat[0]
        if np.all(contents == np.where(places[-2] >= places[-1], first, above)):
            return Formula((*[0] * (count - 2), 1, -1), 0, (above, first))
    return None


class _Reader:
    def __init__(self) -> None:
        self._known: dict[ir.Value, Formula] = {}

    def of(self, value: ir.Value, depth: int) -> Formula:
        if value not in self._known:
            found = self._read(value, depth)
            if found is None:
                raise _Unknown
            self._known[value] = _simplest(found, dims(value))
        return self._known[value]

    def _read(self, value: ir.Value, depth: int) -> Formula | None:
        if is_constant(value):
            return None if is_trained(value) else of_array(array(value))
        node = value.producer()
        if node is None or not depth or kind(node) not in _RULES or not is_ranked(node):
            return None
        count, rule = _RULES[kind(node)]
        read = present(node)[:count]
        for x in sorted(read, key=is_constant):  # a weight is read only if all else fits
            self.of(x, depth - 1)
        return rule(node, *(self._known[x] for x in read))


def _broadcast(found: Formula, x: ir.Value, y: ir.Value) -> Formula:
    """The formula of `x`, broadcast to the shape of `y`."""
    extra = rank(y) - rank(x)
    sized = zip(found.slopes, dims(x), dims(y)[extra:], strict=True)
    _require(all(not slope or fills(own, full) for slope, own, full in sized))
    return replace(found, slopes=(0,) * extra + found.slopes)


def _combined(left: Formula, right: Formula, sign: int, extra: int = 0) -> Formula:
    _require(left.sides is None and right.sides is None)
    slopes = tuple(a + sign * b for a, b in zip(left.slopes, right.slopes, strict=True))
    return Formula(slopes, int(left.offset) + sign * int(right.offset) + extra)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not, "Equal": np.equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Where": np.where},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **dict.fromkeys(["Cast", "Identity"], lambda x: x),
}


def _elementwise(node: ir.Node, *given: Formula) -> Formula | None:
    y, name = node.outputs[0], kind(node)
    parts = [_broadcast(found, x, y) for found, x in zip(given, present(node), strict=True)]
    if any(part.is_ramp for part in parts):
        return _of_ramps(name, parts) if name != "Cast" or y.dtype in _COUNTING else None
    steps = {(part.slopes, part.offset) for part in parts if part.sides}
    _require(len(steps) <= 1 and dtypes.is_real(dtype(y)) and not dtypes.is_unsigned(dtype(y)))
    low, high = (
        np.asarray(_FUNCTIONS[name](*(p.sides[i] if p.sides else p.offset for p in parts)))
        .astype(dtype(y))
        .flat[0]
        for i in (0, 1)
    )
    return Formula(*steps.pop(), (low, high)) if steps else _uniform(rank(y), high)


def _of_ramps(name: str, parts: list[Formula]) -> Formula | None:
    left, right = parts[0], parts[-1]
    if name in ("Cast", "Identity"):
        return left
    if name in ("Add", "Sub"):
        return _combined(left, right, 1 if name == "Add" else -1)
    if name in families.COMPARISONS - {"Equal"}:
        larger, smaller = (left, right) if name.startswith("Greater") else (right, left)
        margin = _combined(larger, smaller, -1, 0 if name.endswith("OrEqual") else -1)
        return replace(margin, sides=(np.False_, np.True_))
    return None


def _range(node: ir.Node) -> Formula | None:
    start, step = scalar(node.inputs[0]), scalar(node.inputs[2])
    return Formula((step,), start) if isinstance(start, int) and step else None


def _full(node: ir.Node) -> Formula:
    return _uniform(rank(node.outputs[0]), attribute(node, "value", np.zeros(1, "f")).flat[0])


def _reshaped(node: ir.Node, found: Formula) -> Formula:
    before, after = dims(required(node)), dims(node.outputs[0])
    if found.uniform_value is not None:
        return _uniform(len(after), found.offset)
    _require([size for size in before if size != 1] == [size for size in after if size != 1])
    slopes = (slope for slope, size in zip(found.slopes, before, strict=True) if size != 1)
    return replace(found, slopes=tuple(0 if size == 1 else next(slopes) for size in after))


def _moved(found: Formula, axis: int, start: object) -> Formula:
    if not found.slopes[axis]:
        return found
    _require(isinstance(start, int))
    return replace(found, offset=found.offset + found.slopes[axis] * start)  # type: ignore[operator]


def _slice(node: ir.Node, found: Formula) -> Formula:
    starts, cut, steps = as_dims(node.inputs[1]), slice_axes(node), slice_steps(node)
    _require(starts and cut and set(steps or [0]) == {1})
    for axis, start in zip(cut or (), starts or (), strict=True):
        found = _moved(found, axis, start if isinstance(start, int) and start >= 0 else None)
    return found


def _concat(node: ir.Node, *parts: Formula) -> Formula:
    """The last part's formula, extended backwards, must give the earlier parts."""
    axis = attribute(node, "axis")
    lengths = [dims(x)[axis] for x in present(node)[:-1]]
    _require(all(isinstance(length, int) for length in lengths))
    starts: list[Any] = [0, *itertools.accumulate(lengths)]
    whole = _moved(parts[-1], axis, -starts[-1])
    for part, x, start in zip(parts, present(node), starts, strict=True):
        _require(_simplest(_moved(whole, axis, start), dims(x)) == part)
    return whole


def _triangle(node: ir.Node, found: Formula) -> Formula:
    diagonal = 0 if operand(node, 1) is None else scalar(node.inputs[1])
    _require(diagonal is not None and found.uniform_value is not None)
    sign, zero = -1 if attribute(node, "upper", 1) else 1, dtype(required(node)).type(0)
    return Formula((*found.slopes[:-2], sign, -sign), sign * diagonal, (zero, found.offset))


# Per operator: how many of its inputs need formulas (None for all), and how they combine.
_RULES: dict[str, tuple[int | None, Callable[..., Formula | None]]] = {
    **dict.fromkeys(_FUNCTIONS, (None, _elementwise)),
    **dict.fromkeys(families.RESHAPES, (1, _reshaped)),
    "Concat": (None, _concat),
    "ConstantOfShape": (0, _full),
    "CumSum": (1, lambda node, found: found if found.uniform_value == 0 else None),
    "Expand": (1, lambda node, found: _broadcast(found, required(node), node.outputs[0])),
    "GatherElements": (
        1,
        lambda node, found: None if found.uniform_value is None else found,
    ),
    "Range": (0, _range),
    "Slice": (1, _slice),
    "Transpose": (1, lambda n, f: replace(f, slopes=axes.permute(f.slopes, transpose_perm(n)))),
    "Trilu": (1, _triangle),
}
