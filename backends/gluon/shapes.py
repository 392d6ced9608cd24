"""Operators that reshape, join, cut and pad. They read `.shape` only where nothing else will do."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv import backend as b
from irconv.backend import call, dims, limits, rank, tuple_of

from .printer import Printer, lowering

_FAR = 2**31 - 1  # MXNet's sizes have 32 bits


@lowering("Shape")
def shape(p: Printer, node: ir.Node, x: ir.Value, *, start: int, end: int | None = None) -> str:
    sizes = [p.size(x, axis) for axis in range(rank(x))[start:end]]
    return p.tensor_of_sizes(node.outputs[0], np.array(sizes, object))


@lowering("Reshape", reads=["allowzero"])
def reshape(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value) -> str:
    """Use MXNet's codes: 0 copies an axis, -3 merges two, and -4 splits one into the next two."""
    before, after = dims(x), dims(node.outputs[0])
    sizes = b.reshape_target(p, node)
    if any(isinstance(size, b.Size) for size in sizes):
        kept = next((i for i, (m, n) in enumerate(zip(before, after, strict=False)) if m != n), 0)
        sizes[:kept], parts = [0] * kept, sizes[kept : kept + 2]
        rest = [0] * (len(before) - kept - 1)
        if sum(size == -1 or isinstance(size, b.Size) for size in sizes) == 1:
            sizes = [-1 if isinstance(size, b.Size) else size for size in sizes]
        elif before[kept + 2 :] == after[kept + 1 :] and len(before) > len(after):
            sizes[kept:] = -3, *rest[1:]
        elif before[kept + 1 :] == after[kept + 2 :] and len(before) < len(after):
            sizes[kept:] = -4, *parts, *rest
    return f"{p[x]}.reshape({tuple_of(sizes or [1])})"


@lowering("Flatten")
def flatten(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    if axis == 1:
        return f"F.flatten({p[x]})"
    rows = [p.size(x, index) for index in range(rank(x))[:axis]]
    return f"{p[x]}.reshape(({' * '.join(map(str, rows or [1]))}, -1))"


@lowering("Squeeze", "Unsqueeze", unless=[limits.COMPUTED_AXES])
def unit_axes(p: Printer, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> str:
    if (chosen := b.unit_axes(node)) and b.kind(node) == "Squeeze":
        return f"{p[x]}.squeeze(axis={b.one_or_all(chosen)})"
    return p[x] + "".join(f".expand_dims({axis})" for axis in chosen[rank(x) == 0 :])


@lowering("Transpose", reads=["perm"])
def transpose(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{p[x]}.transpose({b.transpose_perm(node)})"


@lowering("Concat")
def concat(p: Printer, node: ir.Node, *parts: ir.Value, axis: int) -> str:
    return call("F.concat", *[p[part] for part in parts], dim=axis % rank(parts[0]))


@b.limit("unequal parts")
def _UNEQUAL_PARTS(node: ir.Node) -> bool:
    return len({dims(part) for part in node.outputs}) > 1


@lowering("Split", unless=[_UNEQUAL_PARTS], reads=["num_outputs"], outputs=None)
def split(p: Printer, node: ir.Node, x: ir.Value, *parts: ir.Value, axis: int) -> str:
    return call("F.split", p[x], num_outputs=len(node.outputs), axis=axis)


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def cut(p: Printer, node: ir.Node, x: ir.Value, *bounds: ir.Value) -> str:
    axes, steps, code = b.slice_axes(node) or (), b.slice_steps(node) or (), p[x]
    ranges: dict[int, tuple] = {}
    for axis, start, end, step in zip(axes, *map(p.sizes, bounds[:2]), steps, strict=True):
        if step < 0:
            code, start, end, step = f"F.flip({code}, axis={axis})", -1 - start, -1 - end, -step
            if start != 0:  # ONNX clamps a start before the first element to it
                start = p.smaller(start, p.size(x, axis) - 1)
        start, end = (max(-_FAR, min(n, _FAR)) if isinstance(n, int) else n for n in (start, end))
        ranges[axis] = start or None, None if end == _FAR else end, None if step == 1 else step
    table = [ranges.get(axis, (None,) * 3) for axis in range(max(ranges) + 1)]
    begin, stop, stride = zip(*table, strict=True)
    return call("F.slice", code, *map(tuple_of, (begin, stop, stride)[: 2 + any(stride)]))


@lowering("Gather")
def gather(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    code = call("F.take", p[x], p[indices], axis=axis % rank(x), mode="'wrap'")
    return f"{code}.squeeze(axis={axis % rank(x)})" if rank(indices) == 0 and rank(x) > 1 else code


@lowering("Tile")
def tile(p: Printer, node: ir.Node, x: ir.Value, repeats: ir.Value) -> str:
    """MXNet cannot tile many axes at once."""
    steps = ((n, *[1] * after) for after, n in enumerate(p.sizes(repeats)[::-1]) if n != 1)
    return p[x] + "".join(f".tile({tuple_of(step)})" for step in steps)


@lowering("Expand")
def expand(p: Printer, node: ir.Node, x: ir.Value, target: ir.Value) -> str:
    if (sizes := b.expand_target(p, node)) is None:
        ones = f"F.ones({tuple_of(p.sizes(target))}, dtype={b.dtype(x).name!r})"
        return call("F.broadcast_mul", p[x], ones)
    code = p[x] + ".expand_dims(0)" * (len(sizes) - max(rank(x), 1))
    return call("F.broadcast_to", code, tuple_of(size or 0 for size in sizes or [1]))


@lowering("Range", unless=[b.Limit("floats", lambda node: not limits.INTEGERS.applies(node))])
def arange(p: Printer, node: ir.Node, *bounds: ir.Value) -> str:
    element = repr(b.dtype(bounds[0]).name)
    return call("F.arange", *[p.sizes(bound)[0] for bound in bounds], dtype=element)


def _lacking_axes(node: ir.Node) -> int:
    """How many axes to add in front: F.pad needs four or five, and cannot pad the first two."""
    before, after = dims(b.required(node)), dims(node.outputs[0])
    first = next((i for i, (m, n) in enumerate(zip(before, after, strict=True)) if m != n), 2)
    return max(2 - first, 4 - len(before), 0)


@b.limit("more than the last three axes, or a border that MXNet does not have")
def _UNUSUAL_PADS(node: ir.Node) -> bool:
    modes = ["constant"] if limits.COMPUTED_PADS.applies(node) else ["constant", "edge", "reflect"]
    too_many = rank(b.required(node)) + _lacking_axes(node) > 5
    return too_many or b.attribute(node, "mode", "constant") not in modes


_PAD = [limits.COMPUTED_AXES, limits.NEGATIVE_PADS, limits.LONG_REFLECTION, _UNUSUAL_PADS]


@lowering("Pad", unless=[*_PAD, limits.INTEGERS, limits.computed("value", 2)])
def pad(p: Printer, node: ir.Node, x: ir.Value, *how: ir.Value | None, mode: str) -> str:
    added, fill = _lacking_axes(node), (*how, None)[1]
    code = call(
        "F.pad",
        p[x] + ".expand_dims(0)" * added,
        mode=repr(mode),
        pad_width=tuple_of(n for pair in [(0, 0)] * added + b.pad_pairs(p, node) for n in pair),
        constant_value=p.number(fill) if fill and b.array(fill).any() else None,
    )
    return code + f".squeeze(axis={b.one_or_all(range(added))})" if added else code
