"""Finds what each input is for, by following it to the operators that read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import attribute, constant, kind, made_by, scalar
from irconv.core.ops import families
from irconv.core.ports import Labels
from irconv.verification.analysis import MOVERS

# The operands that say how to compute, where a guess would be invalid or say nothing.
_SETTINGS = {
    **dict.fromkeys(families.REDUCTIONS | {"CumSum", "Squeeze", "Unsqueeze"}, (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape"), (1,)),
    **dict.fromkeys(("Split", "SplitToSequence", "Tile", "TopK", "Upsample"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "If": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "NonMaxSuppression": (2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
_MOST_CHOICES = 256
_LENGTHS = {("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)}
_COUNTS = _LENGTHS | {("Loop", 0)}
_ORDERING = frozenset({"Clip", "Max", "Min", "TopK"})  # lengths are often sorted or bounded first


@dataclass(frozen=True)
class Input:
    name: str  # in the graph
    label: str  # as the user knows it
    source_name: str
    dtype: np.dtype | None  # None unless it is a tensor
    shape: tuple[int | str, ...] | None  # a word is a free size
    table_rows: int | None = None  # it indexes a table of so many rows
    choices: tuple[float, ...] = ()  # the keys of its lookup, or values in its buckets
    is_count: bool = False
    is_lengths: bool = False  # a count for each sequence of a batch
    is_mask: bool = False
    is_unsigned: bool = False  # it is cast to an unsigned type, undefined for negative floats
    needs_data: str | None = None  # why it cannot be guessed


def describe(model: ir.Model) -> list[Input]:
    """Tell for each input whether it holds ids, a mask, a count or plain numbers."""
    inputs = []
    for value, label in zip(model.graph.inputs, Labels.of(model).inputs, strict=True):
        names = str(value.name), label.name, label.source_name
        if not isinstance(value.type, ir.TensorType):
            inputs.append(Input(*names, None, None, needs_data="is not a tensor"))
            continue
        dtype, found = value.type.dtype.numpy(), list(uses(value))
        shape = None if value.shape is None else _shape(value)
        rows = [count for node, index in found if (count := _table_rows(node, index))]
        is_lengths = dtypes.is_integer(dtype) and len(shape or ()) == 1
        is_lengths &= any((kind(x), index) in _LENGTHS for x, index in uses(value, _ORDERING))
        inputs.append(
            Input(
                *names,
                dtype,
                shape,
                table_rows=min(rows, default=None),
                choices=tuple(x for use in found for x in _choices(*use)),
                is_count=is_lengths or any((kind(x), index) in _COUNTS for x, index in found),
                is_lengths=is_lengths,
                is_mask=not rows and any(_masks(value, *use) for use in found),
                is_unsigned=any(_casts_to(node).startswith("UINT") for node, _ in found),
                needs_data=_why_data_is_needed(value),
            )
        )
    return inputs


def _shape(value: ir.Value) -> tuple[int | str, ...]:
    return tuple(
        dim if isinstance(dim, int) else dim.value or f"{value.name}[{axis}]"
        for axis, dim in enumerate(value.shape or ())
    )


def uses(value: ir.Value, through: frozenset[str] = frozenset()) -> Iterator[tuple[ir.Node, int]]:
    """Every node that reads the value's elements, moved or not, with the operand's position."""
    pending, seen = [value], {value}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            moves = kind(node) in MOVERS and (index == 0 or kind(node) == "Concat")
            if moves or kind(node) in through:
                pending += [result for result in node.outputs if result not in seen]
                seen.update(node.outputs)


def _casts_to(node: ir.Node) -> str:
    to = attribute(node, "to") if kind(node) == "Cast" else None
    return ir.DataType(to).name if isinstance(to, int) else ""


def _table_rows(node: ir.Node, index: int) -> int | None:
    if (kind(node), index) == ("OneHot", 0):
        return int(scalar(node.inputs[1]) or 0)
    if index != 1 or kind(node) not in ("Gather", "GatherElements", "ScatterElements"):
        return None
    table = node.inputs[0]
    while table and table.shape is None and (maker := table.producer()):
        if kind(maker) not in ("Cast", "DequantizeLinear", "Identity"):
            return None
        table = maker.inputs[0]
    axis = attribute(node, "axis", 0)
    if table is None or table.shape is None or not -len(table.shape) <= axis < len(table.shape):
        return None
    rows = table.shape[axis]
    return rows if isinstance(rows, int) else None


def _choices(node: ir.Node, index: int) -> list[float]:
    """Values for a search of a sorted table. Made-up numbers would all miss it alike."""
    if index or kind(node) not in ("Equal", "Less"):
        return []
    gather = made_by(node.inputs[1], "Gather")
    if not (gather or (kind(node) == "Less" and made_by(node.inputs[0], "Unsqueeze"))):
        return []
    table = constant(gather.inputs[0] if gather else node.inputs[1])
    if table is None or table.ndim != 1 or not table.size or not dtypes.is_real(table.dtype):
        return []
    if kind(node) == "Less" and dtypes.is_float(table.dtype):
        table = np.concatenate([table[:1] - 1, table, table[:-1] / 2 + table[1:] / 2])
    elif kind(node) == "Less" or not np.all(table[:-1] < table[1:]):
        return []
    return [x for x in table[:: 1 + table.size // _MOST_CHOICES].tolist() if abs(x) < math.inf]


def _masks(value: ir.Value, node: ir.Node, index: int) -> bool:
    """Whether this use is that of a padding mask: as truth values, or as `(1 - mask) * -large`."""
    assert value.dtype is not None
    if len(value.shape or ()) < 2:
        return False
    inverts = (kind(node), index) == ("Sub", 1) and scalar(node.inputs[0]) == 1
    if value.dtype.is_integer():
        return inverts or _casts_to(node) == "BOOL"
    readers = (reader for reader, _ in uses(node.outputs[0]) if kind(reader) == "Mul")
    return inverts and any((scalar(v) or 0) <= -1000 for reader in readers for v in reader.inputs)


def _why_data_is_needed(value: ir.Value) -> str | None:
    assert value.dtype is not None
    if value.shape is None:
        return "has no stated shape"
    if value.dtype == ir.DataType.STRING:
        return "holds text"
    if len(value.shape) > 1:
        return None
    for node, index in uses(value, through=families.ELEMENTWISE):
        # A flag is tried both ways, and any float will do to pick a branch or bound a range.
        is_guessed = kind(node) in ("If", "Range") and not value.dtype.is_integer()
        if index in _SETTINGS.get(kind(node), ()) and not is_guessed:
            return f"sets how {node.op_type} {node.name or node.outputs[0].name!r} works"
    return None
