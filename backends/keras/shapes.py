"""Operators that make, reshape, join and pad tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.keras.printer import Printer, dtype_name, lowering
from irconv.backends.printer import arguments
from irconv.backends.printer.arguments import subscript
from irconv.backends.printer.calls import call, number, one_or_all, one_or_tuple, tuple_of, unless
from irconv.backends.printer.sizes import Size, extreme
from irconv.core.graph import (
    Dim,
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    rank,
    required,
    scalar,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import limits
from irconv.core.ops.operators import REPEAT, ROLL, STACK
from irconv.core.ops.support import limit
from irconv.core.shapes.elements import padded_axes
from irconv.core.shapes.symbols import may_be_empty


@lowering("Shape", reads=["start", "end"])
def shape(p: Printer, node: ir.Node, x: ir.Value) -> None:
    start, end = attribute(node, "start", ""), attribute(node, "end", "")
    p.compute(node.outputs, f"ops.convert_to_tensor(ops.shape({p[x]})[{start}:{end}], 'int64')")


def _stock_reshape(p: Printer, x: ir.Value, y: ir.Value) -> str | None:
    """A reshape that needs no custom layer. Keras can keep the batch and infer one free size."""
    target = [size if isinstance(size, int) else -1 for size in dims(y)]
    if 0 in target and -1 in target:
        return None
    if rank(x) and target[1:] and dims(x)[0] == dims(y)[0] != 0 and target[1:].count(-1) <= 1:
        is_flat = rank(y) == 2 < rank(x)
        return p.layer(x, "Flatten") if is_flat else p.layer(x, "Reshape", tuple_of(target[1:]))
    return f"ops.reshape({p[x]}, {tuple_of(target)})" if target.count(-1) <= 1 else None


@lowering("Reshape")
def reshape(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value, *, allowzero: int) -> str:
    if code := _stock_reshape(p, x, node.outputs[0]):
        return code
    sizes = arguments.reshape_target(p, node)
    for axis, size in enumerate(sizes):
        if isinstance(size, Size) and not (allowzero or size.is_nonnegative) and axis < rank(x):
            sizes[axis] = Size(f"ops.where(ops.equal({size}, 0), {p.size(x, axis)}, {size})")
    return f"ops.reshape({p[x]}, {tuple_of(sizes)})"


@lowering("Flatten")
def flatten(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    sizes = [p.size(x, index) for index in range(rank(x))]
    target = tuple_of(math.prod(part) for part in (sizes[:axis], sizes[axis:]))
    return _stock_reshape(p, x, node.outputs[0]) or f"ops.reshape({p[x]}, {target})"


@lowering("Squeeze", "Unsqueeze", unless=[limits.COMPUTED_AXES])
def unit(p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> str:
    if not (found := unit_axes(node)):
        return p[x]
    if node.op_type == "Squeeze" and any(dims(x)[axis] != 1 for axis in found):
        # Keras squeezes only a size that it knows to be 1.
        keys = ("0" if axis in found else ":" for axis in range(max(found) + 1))
        return f"{p[x]}[{', '.join(keys)}]"
    name = "ops.squeeze" if node.op_type == "Squeeze" else "ops.expand_dims"
    return call(name, p[x], one_or_all(found))


@lowering("Transpose", reads=["perm"])
def transpose(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"ops.transpose({p[x]}, {transpose_perm(node)})"


@lowering(ROLL)
def roll(
    p: Printer, node: ir.Node, x: ir.Value, *, shifts: Sequence[int], axes: Sequence[int]
) -> str:
    return call("ops.roll", p[x], one_or_tuple(shifts), axis=one_or_tuple(axes))


@lowering(REPEAT)
def repeat(p: Printer, node: ir.Node, x: ir.Value, *, times: int, axis: int) -> str:
    return call("ops.repeat", p[x], times, axis=axis)


@lowering(STACK)
def stack(p: Printer, node: ir.Node, *parts: ir.Value, axis: int) -> str:
    return call("ops.stack", f"[{', '.join([p[part] for part in parts])}]", axis=unless(axis, 0))


@lowering("Concat")
def concat(p: Printer, node: ir.Node, *parts: ir.Value, axis: int) -> str:
    symbolic = not all(map(is_constant, parts))
    listed = ", ".join([p.operand(part) if symbolic else p[part] for part in parts])
    return call("ops.concatenate", f"[{listed}]", axis=-1 if axis == rank(parts[0]) - 1 else axis)


@lowering("Split", unless=[limits.COMPUTED_PARTS], reads=["num_outputs"], outputs=None)
def split(
    p: Printer, node: ir.Node, x: ir.Value, parts: ir.Value | None = None, *, axis: int
) -> str:
    sizes = [dims(part)[axis] for part in node.outputs]
    if len(sizes) == 1:
        return p[x]
    where = len(sizes) if len(set(sizes)) == 1 else list(itertools.accumulate(sizes[:-1]))
    return call("ops.split", p[x], where, axis=axis)


def _ones_along(p: Printer, size: Dim, like: ir.Value) -> str | None:
    """A vector of ones as long as a free axis of an input, which needs no custom layer."""
    for x in p.inputs:
        if x.shape is not None and size in dims(x):
            others = [axis for axis in range(rank(x)) if axis != dims(x).index(size)]
            if 0 not in dims(x) and not limits.emptied_axes(x):
                line = p[x] + subscript(rank(x), dict.fromkeys(others, 0))
                return call("ops.ones_like", line, unless(dtype_name(like), dtype_name(x)))
    return None


def _stock_expand(p: Printer, node: ir.Node, sizes: list[Size | int | None]) -> str | None:
    x, y = required(node), node.outputs[0]
    grown = [axis for axis, size in enumerate(sizes) if size not in (None, 1)]
    if len(grown) != 1 or dtype(x).name not in ("float16", "float32", "float64", "int32", "int64"):
        return None
    if (ones := _ones_along(p, dims(y)[grown[0]], x)) is None:
        return None
    shape = tuple_of(-1 if axis in grown else 1 for axis in range(rank(y)))
    return f"{p[x]} * {ones if rank(y) == 1 else call('ops.reshape', ones, shape)}"


def _only_repeats(x: ir.Value, sizes: list[Size | int | None]) -> bool:
    """Whether the Expand only repeats static axes of size 1, so that `tile` can do it."""
    pairs = zip((*[1] * (len(sizes) - rank(x)), *dims(x)), sizes, strict=True)
    return all(size is None or (has == 1 and isinstance(size, int)) for has, size in pairs)


def _broadcast_size(wanted: Size | int, own: Size | int) -> str:
    if wanted in (1, own):
        return str(own)
    if own == 1 or isinstance(wanted, int):
        return str(wanted)
    return f"ops.where(ops.equal({wanted}, 1), {own}, {wanted})"


@lowering("Expand")
def expand(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value) -> str | None:
    sizes, count = arguments.expand_target(p, node), rank(node.outputs[0])
    if sizes is not None and p.is_number(x) and not rank(x) and p.shaped_like(node.outputs[0]):
        _fill(p, node.outputs[0], sizes, scalar(x))
        return None
    if sizes is not None and _only_repeats(x, sizes):
        return f"ops.tile({p[x]}, {[1 if size is None else size for size in sizes]})"
    if sizes is not None and (code := _stock_expand(p, node, sizes)):
        return code
    own = [*[1] * (count - rank(x)), *(p.size(x, axis) for axis in range(rank(x)))]
    if sizes is None:
        wanted = [*[1] * count, *p.sizes(target)][-count:]
        pairs = zip(wanted, own, strict=True)
        full = [_broadcast_size(size, has) for size, has in pairs]
    else:
        full = [str(has if size is None else size) for size, has in zip(sizes, own, strict=True)]
    return f"ops.broadcast_to({p[x]}, {tuple_of(full)})"


@lowering("Tile")
def tile(p: Printer, node: ir.Node, x: ir.Value, repeats: ir.Value) -> str:
    return f"ops.tile({p[x]}, [{', '.join(map(str, p.sizes(repeats)))}])"


@lowering("ConstantOfShape")
def full(p: Printer, node: ir.Node, target: ir.Value, *, value: np.ndarray | None = None) -> None:
    _fill(p, node.outputs[0], p.sizes(target), 0 if value is None else value.item())


def _fill(p: Printer, y: ir.Value, sizes: Sequence[object], fill: float) -> None:
    if (like := p.shaped_like(y)) is not None:
        p.bind([y], call("ops.full_like", p[like], number(fill, dtype(y)), dtype_name(y)))
    else:
        p.compute([y], call("ops.full", tuple_of(sizes), number(fill, dtype(y)), dtype_name(y)))


@lowering("Range", unless=[limits.SMALL_INTEGERS, limits.HALVES], reads=["stash_type"])
def arange(p: Printer, node: ir.Node, start: ir.Value, stop: ir.Value, step: ir.Value) -> None:
    first, last, stride = (
        p.sizes(value)[0] if p.is_sizes(value) and not is_float(value) else p.number(value)
        for value in (start, stop, step)
    )
    y = node.outputs[0]
    if (first, stride) == (0, 1) and not is_float(y) and (ones := _ones_along(p, dims(y)[0], y)):
        p.bind([y], f"ops.cumsum({ones}, axis=0) - 1")
        return
    if (first, stride) == (0, 1) and isinstance(last, Size) and last.is_nonnegative:
        code = f"ops.cast(ops.arange({last}), {dtype_name(start)})"
    elif stride == 1 and not is_float(y) and all(map(p.is_sizes, (start, stop))):
        count = extreme("max", last - first, 0)  # type: ignore[operator]
        counted = f"ops.arange({count})" + (f" + {first}" if first else "")
        code = f"ops.cast({counted}, {dtype_name(start)})"
    elif (first, stride) == (0, 1):
        code = f"ops.cast(ops.arange(ops.maximum({last}, 0)), {dtype_name(start)})"
    else:
        if is_float(y):
            span = f"ops.cast(ops.subtract({last}, {first}), 'float64')"
            steps = f"ops.ceil(ops.divide({span}, {stride}))"
        else:
            steps = f"-ops.floor_divide(ops.subtract({first}, {last}), {stride})"
        length = f"ops.cast(ops.maximum({steps}, 0), 'int32')"
        counted = f"ops.cast(ops.arange({length}), {dtype_name(start)})"
        code = f"ops.add(ops.multiply({counted}, {stride}), {first})"
    p.compute(node.outputs, code)


@limit("fixed amounts, or an axis that may be empty")
def _NOT_BY_SIZES(node: ir.Node) -> bool:
    sizes = [dims(required(node))[axis] for axis in padded_axes(node)]
    has_free_edge = attribute(node, "mode") == "edge" and not all(isinstance(x, int) for x in sizes)
    is_fixed = is_constant(node.inputs[1]) and not has_free_edge
    return is_fixed or any(size == 0 or may_be_empty(size) for size in sizes)


@lowering(
    "Pad",
    unless=[
        limits.COMPUTED_AXES,
        limits.COMPUTED_FILL,
        limits.attribute_outside("mode", "constant", "edge"),
        _NOT_BY_SIZES,
    ],
)
def pad_by_sizes(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    pads: ir.Value,
    fill: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str,
) -> None:
    pairs = arguments.pad_pairs(p, node)
    amounts = ", ".join(f"{axis}: {tuple_of(pairs[axis])}" for axis in padded_axes(node))
    filling = number(scalar(fill) or 0, dtype(x)) if mode == "constant" else None
    p.compute(node.outputs, call(p.helper("pad_or_crop"), p[x], f"{{{amounts}}}", fill=filling))


@lowering(
    "Pad",
    unless=[
        limits.COMPUTED_AXES,
        limits.COMPUTED_PADS,
        limits.NEGATIVE_PADS,
        limits.COMPUTED_FILL,
        limits.attribute_outside("mode", "constant", "reflect"),
        limits.LONG_REFLECTION,
    ],
)
def pad(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    pads: ir.Value,
    fill: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str,
) -> str:
    pairs, value = arguments.pad_pairs(p, node), scalar(fill) or 0
    if mode == "constant" and not value and 3 <= rank(x) <= 5 and pairs[0] == pairs[-1] == (0, 0):
        amounts = {amount for pair in pairs[1:-1] for amount in pair}
        sides = pairs[1] if rank(x) == 3 else tuple(pairs[1:-1])
        return p.layer(x, f"ZeroPadding{rank(x) - 2}D", sides if len(amounts) > 1 else pairs[1][0])
    filling = number(value, dtype(x)) if mode == "constant" and value else None
    return call(
        "ops.pad", p[x], pairs, mode=unless(repr(mode), "'constant'"), constant_values=filling
    )
