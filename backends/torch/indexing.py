"""Slices, gathers and scatters."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.arguments import slice_parts, subscript
from irconv.backends.printer.calls import call, unless
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import dtypes, provenance
from irconv.core.graph import (
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_embedding,
    is_float,
    is_used,
    kind,
    present,
    rank,
)
from irconv.core.ops import families, limits
from irconv.core.training import Kind

# These give non-negative results if their first N inputs are non-negative. None means all inputs.
_KEEPING_SIGNS: dict[str, int | None] = {
    **dict.fromkeys([*families.RESHAPES, "Cast", "CumSum", "Expand", "Gather", "Identity"], 1),
    **dict.fromkeys(["GatherElements", "Slice", "Split", "Tile", "Transpose"], 1),
    **dict.fromkeys(["Add", "Concat", "Mul", "Range", "Where"]),
}


@lowering("Slice", unless=[limits.COMPUTED_AXES])
def slice_(p: Printer, node: ir.Node, x: ir.Value, *bounds: ir.Value) -> str:
    flipped, brackets = slice_parts(p, node)
    return (call(f"{p[x]}.flip", *flipped) if flipped else p[x]) + brackets


def _was_embedding(table: ir.Value) -> bool:
    """Whether the table is named like `nn.Embedding`'s, which rejects negative ids itself."""
    origin = provenance.weight_origin(table)
    return origin is not None and origin.name.endswith(".weight")


def _is_nonnegative(indices: ir.Value, trusts_inputs: bool, depth: int = 12) -> bool:
    """Whether the indices are never negative. `trusts_inputs` assumes so of the model's inputs."""
    node = indices.producer()
    if dtypes.is_bool(dtype(indices)) or dtypes.is_unsigned(dtype(indices)):
        return True
    if node is None:
        return bool((array(indices) >= 0).all()) if is_constant(indices) else trusts_inputs
    if kind(node) in ("ArgMax", "ArgMin", "NonZero", "Shape"):
        return True
    if kind(node) == "ConstantOfShape":
        return bool(attribute(node, "value", 0) >= 0)
    if not depth or kind(node) not in _KEEPING_SIGNS:
        return False
    sources = present(node)[: _KEEPING_SIGNS[kind(node)]]
    return all(_is_nonnegative(x, trusts_inputs, depth - 1) for x in sources)


def _rows(p: Printer, table: ir.Value, indices: ir.Value, axis: int = 0) -> str:
    is_plain = _is_nonnegative(indices, trusts_inputs=_was_embedding(table))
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


@lowering("GatherElements")
def gather_elements(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int) -> str:
    wide = "" if dtype(indices).name == "int64" else ".long()"
    places = p[indices] if _is_nonnegative(indices, False) else p.index(indices, p.size(x, axis))
    return f"{p[x]}.gather({axis}, {places}{wide})"


def _columns(p: Printer, indices: ir.Value) -> str:
    """Split the last axis of `indices` into one index tensor for each indexed axis."""
    return ", ".join(f"{p[indices]}[..., {axis}]" for axis in range(p.size(indices, -1)))  # type: ignore[arg-type]


@lowering("GatherND", unless=[limits.FREE_DEPTH])
def gather_nd(p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value) -> str:
    return f"{p[x]}[{_columns(p, indices)}]"


@lowering("ScatterND", unless=[limits.FREE_DEPTH, limits.MEAN_REDUCTION])
def scatter_nd(
    p: Printer, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> str:
    if reduction in ("none", "add"):
        adds = unless(reduction == "add", False)
        return call(f"{p[x]}.index_put", f"{p[indices]}.unbind(-1)", p[updates], accumulate=adds)
    numbers = p.let(f"torch.arange({p[x]}.numel(), device={p.device}).view_as({p[x]})")
    places = p.let(f"{numbers}[{_columns(p, indices)}].flatten()")
    how = {"mul": "prod", "max": "amax", "min": "amin"}[reduction]
    flat = call(f"{p[x]}.flatten().scatter_reduce", 0, places, f"{p[updates]}.flatten()", repr(how))
    return f"{flat}.view_as({p[x]})"


@lowering("NonZero", unless=[limits.SCALAR])
def nonzero(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{p[x]}.nonzero().T"


@lowering("TopK", reads=["sorted"], outputs=2)
def top_k(
    p: Printer, node: ir.Node, x: ir.Value, k: ir.Value, *, axis: int, largest: int
) -> str | None:
    count = p.sizes(k)[0]
    if not (is_used(node.outputs[1]) or provenance.kink(node)):
        how = {"dim": unless(axis, -1), "largest": unless(bool(largest), True)}
        return call(f"{p[x]}.topk", count, **how) + ".values"
    # `topk` breaks ties in no fixed order, and ONNX takes the first.
    order = call(f"{p[x]}.sort", dim=axis, descending=unless(bool(largest), False), stable=True)
    for value, ordered in zip(node.outputs, p.let(order, 2).split(", "), strict=True):
        if is_used(value):
            p.bind([value], ordered + subscript(rank(x), {axis % rank(x): f":{count}"}))
    return None
