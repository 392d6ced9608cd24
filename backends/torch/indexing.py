"""Slices, gathers and scatters."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.arguments import slice_parts, subscript
from irconv.backends.printer.calls import call, unless
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import provenance
from irconv.core.graph import (
    dims,
    dtype,
    is_constant,
    is_embedding,
    is_float,
    is_used,
    made_by,
    rank,
    required,
    transpose_perm,
    unit_axes,
)
from irconv.core.indices import is_nonnegative, is_wrapped
from irconv.core.ops import limits
from irconv.core.ops.operators import LINEAR, SELECT_SCATTER
from irconv.core.training import Kind

_DENSE = "Add", "Concat", "ConstantOfShape", "MatMul", "Mul", "Sub", LINEAR, SELECT_SCATTER
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def slice_(p: Printer, node: ir.Node, x: ir.Value, *bounds: ir.Value) -> str:
    flipped, brackets = slice_parts(p, node)
    return (call(f"{p[x]}.flip", *flipped) if flipped else p[x]) + brackets


def _is_named(table: ir.Value, ending: str) -> bool:
    origin = provenance.weight_origin(table)
    return origin is not None and origin.name.endswith(ending)


def _rows(p: Printer, table: ir.Value, indices: ir.Value, axis: int = 0) -> str:
    """PyTorch's embedding rejects negative ids, and Keras's those that one wrap leaves negative."""
    is_plain = is_nonnegative(indices, trusts_inputs=_is_named(table, ".weight"))
    is_plain |= _is_named(table, "embeddings") and is_wrapped(indices, dims(table)[axis])
    return p[indices] if is_plain else p.index(indices, p.size(table, axis))


@lowering("Gather")
def gather(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    padding = provenance.behaviour(node, Kind.PADDING_ROW) if is_float(x) else None
    row = padding and padding.settings["index"]
    if is_embedding(node):
        code = call("nn.Embedding", *dims(x), padding_idx=row, dtype=unusual_dtype(x))
        if layer := p.stock(node, "embedding", code, {"weight": x}):
            return f"{layer}({_rows(p, x, indices)})"
    if padding and rank(x) == 2:
        table = p[x] if axis % 2 == 0 else f"{p[x]}.T"
        code = call("F.embedding", _rows(p, x, indices, axis), table, padding_idx=row)
        return code if axis % 2 == 0 else f"{code}.movedim(-1, 0)"
    if rank(indices) == 0 and p.is_sizes(indices):
        return p[x] + subscript(rank(x), {axis % rank(x): p.sizes(indices)[0]})
    return f"{p[x]}[{':, ' * (axis % rank(x))}{p[indices]}]"  # TorchScript takes no `...` here


def _places(p: Printer, x: ir.Value, indices: ir.Value, axis: int) -> str:
    """`gather` and `scatter` take only int64 indices, and no negative ones."""
    wide = "" if dtype(indices).name == "int64" else ".long()"
    return (p[indices] if is_nonnegative(indices) else p.index(indices, p.size(x, axis))) + wide


@lowering("GatherElements")
def gather_elements(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    places = _places(p, x, indices, axis)
    return f"{p[x]}.gather({axis}, {places})"


@lowering("ScatterElements", unless=[limits.MEAN_REDUCTION])
def scatter_elements(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    indices: ir.Value,
    updates: ir.Value,
    *,
    axis: int,
    reduction: str,
) -> str:
    arguments = axis, _places(p, x, indices, axis), p[updates]
    if reduction in _REDUCTIONS:
        return call(f"{p[x]}.scatter_reduce", *arguments, repr(_REDUCTIONS[reduction]))
    return call(f"{p[x]}.scatter_add" if reduction == "add" else f"{p[x]}.scatter", *arguments)


@lowering(SELECT_SCATTER)
def select_scatter(
    p: Printer, node: ir.Node, x: ir.Value, entry: ir.Value, index: ir.Value, *, axis: int
) -> str:
    # Its copy keeps the strides, so in sliding windows it would set several entries.
    data = p[x] if is_constant(x) or made_by(x, *_DENSE) else f"{p[x]}.contiguous()"
    return call(f"{data}.select_scatter", p[entry], dim=axis, index=p.sizes(index)[0])


def _selector(x: ir.Value, indices: ir.Value) -> ir.Value | None:
    """The one tensor that selects what these index tuples do: a mask, or a list of rows."""
    swap, unit = made_by(indices, "Transpose"), made_by(indices, "Unsqueeze")
    if swap and transpose_perm(swap) == (1, 0) and (search := made_by(swap.inputs[0], "NonZero")):
        mask = required(search)
        fits = mask.dtype == ir.DataType.BOOL and dims(mask) == dims(x)[: rank(mask)]
        return mask if fits else None
    return required(unit) if unit and unit_axes(unit) == [rank(indices) - 1] else None


def _columns(p: Printer, x: ir.Value, indices: ir.Value) -> list[str]:
    """Split the last axis of `indices` into one index tensor for each indexed axis."""
    selector = _selector(x, indices)
    if selector and all(reader.graph is selector.graph for reader in indices.consumers()):
        return [p[selector]]
    return [f"{p[indices]}[..., {axis}]" for axis in range(p.size(indices, -1))]  # type: ignore[arg-type]


@lowering("GatherND", unless=[limits.FREE_DEPTH])
def gather_nd(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value) -> str:
    return f"{p[x]}[{', '.join(_columns(p, x, indices))}]"


@lowering("ScatterND", unless=[limits.FREE_DEPTH, limits.MEAN_REDUCTION])
def scatter_nd(
    p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> str:
    if reduction in ("none", "add"):
        adds = unless(reduction == "add", False)
        columns = _columns(p, x, indices)
        places = f"{p[indices]}.unbind(-1)" if columns[1:] else f"[{columns[0]}]"
        return call(f"{p[x]}.index_put", places, p[updates], accumulate=adds)
    numbers = p.let(f"torch.arange({p[x]}.numel(), device={p.device}).view_as({p[x]})")
    places = p.let(f"{numbers}[{', '.join(_columns(p, x, indices))}].flatten()")
    how = _REDUCTIONS[reduction]
    flat = call(f"{p[x]}.flatten().scatter_reduce", 0, places, f"{p[updates]}.flatten()", repr(how))
    return f"{flat}.view_as({p[x]})"


@lowering("NonZero", unless=[limits.SCALAR])
def nonzero(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{p[x]}.nonzero().T"


@lowering("TopK", reads=["sorted"], outputs=2)
def top_k(
    p: Printer, node: ir.Node, x: ir.Value, k: ir.Value, *, axis: int, largest: int
) -> str | None:
    count, (values, indices) = p.sizes(k)[0], node.outputs
    how = {"dim": unless(axis, -1), "largest": unless(bool(largest), True)}
    if not provenance.node_origin(node).orders_ties:
        p.bind(node.outputs, call(f"{p[x]}.topk", count, **how))
    elif not (is_used(indices) or provenance.kink(node)):
        return call(f"{p[x]}.topk", count, **how) + ".values"
    else:  # `topk` breaks ties in no fixed order, and ONNX takes the first
        descending = unless(bool(largest), False)
        order = call(f"{p[x]}.sort", dim=axis, descending=descending, stable=True)
        if dims(values) == dims(x):
            p.bind(node.outputs, order)
            return None
        for value, ordered in zip(node.outputs, p.let(order, 2).split(", "), strict=True):
            if is_used(value):
                p.bind([value], ordered + subscript(rank(x), {axis % rank(x): f":{count}"}))
    return None
