"""Operators that make, reshape, join and pad tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import arguments
from irconv.backends.printer.calls import call, number, one_or_tuple, tuple_of, unless
from irconv.backends.printer.sizes import Size
from irconv.backends.torch.constants import torch_dtype, unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core.graph import (
    attribute,
    dims,
    dtype,
    is_float,
    pad_pairs,
    rank,
    required,
    scalar,
    transpose_perm,
    unit_axes,
)
from irconv.core.ops import limits
from irconv.core.ops.operators import REPEAT, ROLL, STACK
from irconv.core.ops.support import limit
from irconv.core.shapes.elements import as_dims, padded_axes
from irconv.core.shapes.symbols import expression, is_nonnegative, may_be_empty, same_product

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _listed(sizes: list[Size | int]) -> str:
    return ", ".join(map(str, sizes)) or "()"


@lowering("Shape", reads=["start", "end"])
def shape(p: Printer, node: ir.Node, x: ir.Value) -> str:
    start, end = attribute(node, "start", ""), attribute(node, "end", "")
    return call(
        "torch.tensor", f"{p[x]}.shape[{start}:{end}]", dtype="torch.int64", device=p.device
    )


def _by_axes(p: Printer, x: ir.Value, y: ir.Value) -> str | None:
    """Write a reshape as `flatten`, `unflatten` or `unsqueeze`, which need no other sizes."""
    longer, shorter = sorted([dims(x), dims(y)], key=len, reverse=True)
    count = len(longer) - len(shorter) + 1
    if count == 1 or 0 in longer:
        return None
    for axis in reversed(range(len(shorter))):
        if (*longer[:axis], shorter[axis], *longer[axis + count :]) != shorter:
            continue
        parts, is_last = longer[axis : axis + count], axis == len(shorter) - 1
        if not same_product(parts, shorter[axis : axis + 1]):
            continue
        if rank(y) > rank(x) and parts.count(1) == count - 1:
            return _with_units(p, x, [axis + i for i, size in enumerate(parts) if size == 1])
        if rank(y) < rank(x):
            bounds = [unless(axis, 0)] if is_last else [axis, axis + count - 1]
            return call(f"{p[x]}.flatten", *bounds)
        sizes = [size if isinstance(size, int) else -1 for size in parts]
        if sizes.count(-1) <= 1:
            return f"{p[x]}.unflatten({-1 if is_last else axis}, {tuple_of(sizes)})"
    return None


@lowering("Reshape")
def reshape(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value, *, allowzero: int) -> str:
    if code := _by_axes(p, x, node.outputs[0]):
        return code
    sizes = arguments.reshape_target(p, node)
    for axis, size in enumerate(sizes):
        if isinstance(size, Size) and not (allowzero or size.is_nonnegative) and axis < rank(x):
            # In TorchScript, `or` gives a boolean.
            sizes[axis] = Size(f"({size} if {size} != 0 else {p.size(x, axis)})")
    return call(f"{p[x]}.reshape", _listed(sizes))


@lowering("Flatten")
def flatten(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    axis = axis + rank(x) if axis < 0 else axis
    back = f".flatten({axis})" if axis < rank(x) else ".unsqueeze(-1)"
    front = {0: ".unsqueeze(0)", 1: ""}.get(axis, f".flatten(0, {axis - 1})")
    return f"{p[x]}{back}{front}"


@lowering("Squeeze", unless=[limits.COMPUTED_AXES])
def squeeze(p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> str:
    dropped = unit_axes(node)
    return f"{p[x]}.squeeze({dropped[0] if len(dropped) == 1 else tuple_of(dropped)})"


@lowering("Unsqueeze", unless=[limits.COMPUTED_AXES])
def unsqueeze(p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value) -> str:
    return _with_units(p, x, unit_axes(node))


def _with_units(p: Printer, x: ir.Value, added: list[int]) -> str:
    if len(added) == 1:
        return f"{p[x]}.unsqueeze({added[0]})"
    parts = ("None" if axis in added else ":" for axis in range(max(added, default=-1) + 1))
    return f"{p[x]}[{', '.join(parts) or '...'}]"


@lowering("Transpose", reads=["perm"])
def transpose(p: Printer, node: ir.Node, x: ir.Value) -> str:
    perm = transpose_perm(node)
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    return f"{p[x]}.transpose{tuple(moved)}" if len(moved) == 2 else f"{p[x]}.permute{perm}"


@lowering(ROLL)
def roll(
    p: Printer, node: ir.Node, x: ir.Value, *, shifts: Sequence[int], axes: Sequence[int]
) -> str:
    return call(f"{p[x]}.roll", one_or_tuple(shifts), one_or_tuple(axes))


@lowering(REPEAT)
def repeat(p: Printer, node: ir.Node, x: ir.Value, *, times: int, axis: int) -> str:
    return call(f"{p[x]}.repeat_interleave", times, dim=axis)


@lowering(STACK)
def stack(p: Printer, node: ir.Node, *parts: ir.Value, axis: int) -> str:
    return call("torch.stack", f"[{', '.join([p[part] for part in parts])}]", dim=unless(axis, 0))


@lowering("Concat")
def concat(p: Printer, node: ir.Node, *parts: ir.Value, axis: int) -> str:
    return call("torch.cat", f"[{', '.join([p[part] for part in parts])}]", dim=unless(axis, 0))


@lowering("Split", unless=[limits.COMPUTED_PARTS], reads=["num_outputs"], outputs=None)
def split(
    p: Printer, node: ir.Node, x: ir.Value, parts: ir.Value | None = None, *, axis: int
) -> str:
    sizes = [dims(part)[axis] for part in node.outputs]
    how = f"chunk({len(sizes)}" if len(set(sizes)) == 1 and sizes[0] else f"split({sizes}"
    return f"{p[x]}.{how}, dim={axis}){'[0]' if len(sizes) == 1 else ''}"


@lowering("Expand")
def expand(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value) -> str:
    sizes = arguments.expand_target(p, node)
    if sizes is None:
        both = f"{p[x]}.shape, {tuple_of(p.sizes(target))}"
        return f"{p[x]}.expand(torch.broadcast_shapes({both}))"
    if all(size is None for size in sizes):
        return p[x]
    if p.is_number(x) and not rank(x):
        return _filled(p, node.outputs[0], sizes, scalar(x))
    return call(f"{p[x]}.expand", _listed([-1 if size is None else size for size in sizes]))


@lowering("Tile")
def tile(p: Printer, node: ir.Node, x: ir.Value, repeats: ir.Value) -> str:
    return call(f"{p[x]}.repeat", _listed(p.sizes(repeats)))


@lowering("ConstantOfShape")
def full(p: Printer, node: ir.Node, target: ir.Value, *, value: np.ndarray | None = None) -> str:
    return _filled(p, node.outputs[0], p.sizes(target), 0 if value is None else value.item())


def _filled(p: Printer, y: ir.Value, shape: Sequence[object], fill: float) -> str:
    sizes = tuple_of(shape)
    placement = {"dtype": unusual_dtype(y), "device": p.device}
    if fill in (0, 1):
        return call(f"torch.{'ones' if fill else 'zeros'}", sizes, **placement)
    return call("torch.full", sizes, number(fill, dtype(y)), **placement)


def _is_nonnegative(size: object) -> bool:
    return size.is_nonnegative if isinstance(size, Size) else isinstance(size, int) and size >= 0


@lowering("Range", reads=["stash_type"])
def arange(p: Printer, node: ir.Node, start: ir.Value, stop: ir.Value, step: ir.Value) -> str:
    def bound(value: ir.Value) -> object:
        if not is_float(value):
            return p.sizes(value)[0]
        return f"float({p[value]})" if scalar(value) is None else p.number(value)

    first, last, stride = map(bound, (start, stop, step))
    # PyTorch refuses a range that is empty because it runs the wrong way.
    if (direction := scalar(step)) is None:
        last = f"({last} if ({last} - {first}) * {stride} > 0 else {first})"
    elif not (first == 0 and direction > 0 and _is_nonnegative(last)):
        last = call("max" if direction > 0 else "min", first, last)
    bounds = [last] if (scalar(start), direction) == (0, 1) else [first, last, stride]
    element = unless(torch_dtype(start), "torch.int64")
    return call("torch.arange", *bounds, dtype=element, device=p.device)


def _unpadded(x: ir.Value) -> int:
    """How many leading axes F.pad treats as batch and channels."""
    return min(rank(x) - 1, 2)


@limit("a mode that needs other axes, sizes or dtypes")
def _UNUSUAL_BORDER(node: ir.Node) -> bool:
    if attribute(node, "mode", "constant") == "constant":
        return False
    x, pairs = required(node), pad_pairs(node)
    if not 2 <= rank(x) <= 5 or not is_float(x) or min(padded_axes(node), default=5) < _unpadded(x):
        return True
    if pairs is None:
        amounts = as_dims(node.inputs[1])
        grows = amounts and all(is_nonnegative(expression(amount)) for amount in amounts)
        return attribute(node, "mode") != "edge" or not grows or any(map(may_be_empty, dims(x)))
    sized = zip(dims(x), pairs, strict=True)
    # F.pad wraps around only once, and a free size may be 1.
    shortest = 2 if attribute(node, "mode") == "wrap" else math.inf
    return any(max(pair) >= (n if isinstance(n, int) else shortest) for n, pair in sized)


@lowering(
    "Pad",
    unless=[
        limits.COMPUTED_AXES,
        limits.NEGATIVE_PADS,
        limits.WIDE_FILL,
        limits.TRAINED_FILL,
        _UNUSUAL_BORDER,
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
    pairs = arguments.pad_pairs(p, node)[0 if mode == "constant" else _unpadded(x) :]
    while mode == "constant" and pairs and pairs[0] == (0, 0):
        del pairs[0]
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    if mode != "constant":
        return f"F.pad({p[x]}, {tuple_of(amounts)}, mode={_PAD_MODES[mode]!r})"
    value = None
    if fill is not None and scalar(fill) != 0 and 0 not in dims(fill):
        value = f"{p[fill]}.item()" if scalar(fill) is None else p.number(fill)
    if p.is_sizes(pads):
        return call("F.pad", p[x], tuple_of(amounts), value=value)
    # F.pad crops first, so it fails where a crop reaches into the padding at the other end.
    grown, cut = (tuple_of(f"{how}({amount}, 0)" for amount in amounts) for how in ("max", "min"))
    return call("F.pad", p.let(call("F.pad", p[x], grown, value=value)), cut)
