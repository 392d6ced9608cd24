"""Refuses what would take unbounded time or memory, however small the file that asks for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core import provenance
from irconv.core.errors import SourceError, UnsupportedError
from irconv.core.graph import (
    attribute,
    element_count,
    is_constant,
    kind,
    operand,
    present,
)

MOST_AXES = 64  # as in NumPy
MOST_INPUT_ELEMENTS = 2**27  # of all inputs together, to verify
MOST_TENSOR_ELEMENTS = 2**29  # of a computed tensor, to verify
LONGEST_EXPRESSION = 2000  # terms or characters of a free size's formula
HIGHEST_DEGREE = 16  # of a free size's formula
LONGEST_TABLE = 2**20  # entries of a table that irconv computes from a node's settings
SPARE_GROWTH = 2**30  # bytes that the passes may add to the constants, beyond 16 times their size
SPARE_UNPACKED = 2**28  # bytes that weights may take in memory, beyond 16 times their stored size
USUAL_REWRITE = 500  # nodes in the place of one
LARGEST_REWRITE = 5_000
LARGE_REWRITES = 20_000  # the nodes beyond the usual, over a whole model

# By operator, the operands that have an element for each axis, or two as the pads do.
_LISTS_OF_AXES = {
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "Expand", "Reshape"], (1,)),
    **dict.fromkeys(["Squeeze", "Tile", "Unsqueeze"], (1,)),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "MaxUnpool": (2,),
    "Pad": (1, 3),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
# Settings whose value is the length of a table.
_TABLE_LENGTHS = {
    "MaxRoiPool": ("pooled_shape",),
    "RoiAlign": ("output_height", "output_width", "sampling_ratio"),
    "TfIdfVectorizer": ("ngram_indexes",),
}


def check_node(node: ir.Node) -> None:
    """Refuse a node with too many axes, parts or table entries. Call it before inference."""
    operator = kind(node)
    lists = (1,) if operator.startswith("Reduce") else _LISTS_OF_AXES.get(operator, ())
    lengths = [
        element_count(operand(node, index)) // (2 if operator == "Pad" else 1) for index in lists
    ]
    ranks = [len(value.shape) for value in present(node) if value.shape is not None]
    if (most := max([0, *lengths, *ranks])) > MOST_AXES:
        raise SourceError(
            f"{provenance.node_origin(node)} has a tensor of {most:,} axes, "
            f"past the limit of {MOST_AXES}."
        )
    if operator == "Split":
        parts = max(attribute(node, "num_outputs", 0), element_count(operand(node, 1)))
        if parts > max(len(node.outputs), MOST_AXES):
            raise SourceError(
                f"{provenance.node_origin(node)} is invalid: it splits into {parts:,} parts, "
                f"and has {len(node.outputs)} outputs."
            )
    if (length := _table_length(node)) > LONGEST_TABLE:
        raise SourceError(
            f"{provenance.node_origin(node)} needs a table of {length:,} entries, "
            f"past the limit of {LONGEST_TABLE:,}."
        )
    for value in present(node):
        if "elements" in value.meta and any(map(_is_unwieldy, value.meta["elements"].flat)):
            del value.meta["elements"]  # its numbers are then left to run time


def check_rewrite(model: ir.Model, origin: provenance.NodeOrigin, count: int) -> None:
    """Refuse a rewrite that adds too many nodes. `count` is how many it has added."""
    if count <= USUAL_REWRITE:
        return
    total = model.meta["large_rewrites"] = model.meta.get("large_rewrites", 0) + 1
    if count > LARGEST_REWRITE or total > LARGE_REWRITES:
        most = f"{LARGEST_REWRITE:,} for one node and {LARGE_REWRITES:,} for all such nodes"
        raise UnsupportedError(
            f"Spelling out {origin} takes too many operators, past the limit of {most}.\n"
            "Choose a target that has the operator, or cut the graph short of it."
        )


def stored_bytes(model: ir.Model) -> int:
    """What the model's constants take, without reading them. Texts are left out."""
    tensors = model.graph.initializers.tensors()
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)


def check_growth(model: ir.Model, before: int) -> None:
    """Refuse a model whose lazy constants the passes have multiplied too often."""
    if (size := stored_bytes(model)) > (most := SPARE_GROWTH + 16 * before):
        raise SourceError(
            f"After the passes its constants take {size:,} bytes, past the limit of {most:,} for "
            "a model of its size.\nLeave out the pass that copies them, as with "
            "--skip-pass fold-batchnorm or --skip-pass fold-constants."
        )


def check_unpacked(what: str, size: int, stored: int) -> None:
    """Refuse to unpack `stored` bytes of a file into far larger weights."""
    if size > (most := SPARE_UNPACKED + 16 * stored):
        raise SourceError(
            f"{what} take {size:,} bytes once unpacked, past the limit of {most:,} for the "
            f"{stored:,} that are stored."
        )


def check_examples(shapes: Mapping[str, Iterable[object]]) -> None:
    """Refuse inputs that are too large for a front end that must run the model."""
    sizes = {name: _least(shape) for name, shape in shapes.items()}
    advice = "Give a word for each large size in --input, which leaves it free."
    _check_inputs(sizes, f"for an export.\n{advice}")


def check_input_size(model: ir.Model) -> None:
    """Refuse to verify a model that is too large to run even with every free size at 1.

    Computed tensors count as far as their shapes have been inferred.
    """
    advice = "Give smaller sizes with --input, or inputs with --data. A build takes --no-verify."
    inputs = (value for value in model.graph.inputs if not is_constant(value))
    sizes = {str(value.name): _least(value.shape or ()) for value in inputs}
    _check_inputs(sizes, f"for verification.\n{advice}")
    stored = max((tensor.size for tensor in model.graph.initializers.tensors()), default=0)
    for value in (value for node in model.graph for value in node.outputs):
        if (size := _least(value.shape or ())) > max(MOST_TENSOR_ELEMENTS, stored):
            raise SourceError(
                f"The tensor {value.name!r} has {size:,} elements, past the limit of 2**29 for "
                f"verification.\n{advice}"
            )


def is_unwieldy_size(dim: int | ir.SymbolicDim) -> bool:
    """Whether a free size's formula has grown too long to reason about in good time."""
    if not isinstance(dim, ir.SymbolicDim) or dim.value is None:
        return False
    if len(dim.value) > LONGEST_EXPRESSION:
        return True
    return "**" in dim.value and _degree(dim._expr) > HIGHEST_DEGREE


def _degree(formula: sympy.Expr) -> int:
    """The degree of a polynomial, without expanding it."""
    if isinstance(formula, sympy.Pow) and formula.exp.is_Integer:
        return _degree(formula.base) * abs(int(formula.exp))
    parts = list(map(_degree, formula.args)) or [int(formula.is_Symbol)]
    return sum(parts) if isinstance(formula, sympy.Mul) else max(parts)


def _check_inputs(sizes: Mapping[str, int], ending: str) -> None:
    if (total := sum(sizes.values())) > MOST_INPUT_ELEMENTS:
        raise SourceError(
            f"The inputs, of which {max(sizes, key=sizes.__getitem__)!r} is the largest, have "
            f"{total:,} elements, past the limit of 2**27 {ending}"
        )


def _table_length(node: ir.Node) -> int:
    if kind(node) in ("DepthToSpace", "SpaceToDepth"):  # the order of the channels
        area, x = attribute(node, "blocksize", 1) ** 2, operand(node, 0)
        channels = x.shape[1] if x is not None and len(x.shape or ()) == 4 and x.shape else 1
        channels = channels if isinstance(channels, int) else 1
        return channels * area if kind(node) == "SpaceToDepth" else max(channels, area)
    settings = (attribute(node, name, 0) for name in _TABLE_LENGTHS.get(kind(node), ()))
    return max((int(np.max(setting, initial=0)) for setting in settings), default=0)


def _least(shape: Iterable[object]) -> int:
    return math.prod(dim for dim in shape if isinstance(dim, int))


def _is_unwieldy(item: object) -> bool:
    """Each step of shape arithmetic can double the digits of a number or the terms of a sum."""
    pending = [item]
    for _ in range(LONGEST_EXPRESSION):
        if not pending:
            return isinstance(item, sympy.Expr) and _degree(item) > HIGHEST_DEGREE
        part = pending.pop()
        if isinstance(part, int | sympy.Integer) and abs(int(part)) > 2**63:
            return True
        pending += getattr(part, "args", ())
    return True
