"""Plans long float32 sums for kernels that keep one running total.

Such a total is off by 1% after a few million terms. TensorFlow adds pairwise only along a tensor's
last axes, and TFLite never does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core.graph import Dim, dims, dtype, kind, made_by, rank, reduced_axes, required
from irconv.core.shapes.symbols import expression

MOST_TERMS = 2**18  # a running total of this many terms errs by at most 2e-4
MOST_NORM_TERMS = 2**16  # a normalisation magnifies the error of its mean

# The longest side that a free input is expected to have, by how many free axes are summed.
_LONG_SIDES = {1: 2**16, 2: 2048}
_LONG_SIDE_OF_VOLUME = 1024


@dataclass(frozen=True)
class Stage:
    """A partial reduction over one axis, with `keepdims`."""

    axis: int
    moves_last: bool  # the axis alone is too long, so it is reduced as the last one


def has_large_maps(x: ir.Value, axes: Iterable[int], channels: int = 1) -> bool:
    """Whether a norm's sum over `axes` and `channels` may be too long for one running total."""
    sides = [dims(x)[axis] for axis in axes]
    fixed = [side for side in sides if isinstance(side, int)]
    return len(fixed) < len(sides) or math.prod(fixed) * channels > MOST_NORM_TERMS


def stages(node: ir.Node, is_pairwise: bool = True) -> list[Stage]:
    """The reductions to apply to a Reduce* node's input first. Short sums need none."""
    x, (lengths, most) = required(node), _lengths(node)
    wide, summed = [axis for axis in range(rank(x)) if dims(x)[axis] != 1], list(lengths)
    if math.prod(lengths.values()) <= most or (is_pairwise and wide[-len(summed) :] == summed):
        return []
    is_moved = {axis: is_pairwise and lengths[axis] > most and axis != wide[-1] for axis in summed}
    found = [Stage(axis, is_moved[axis]) for axis in summed]
    return found if found[-1].moves_last else found[:-1]


def long_axes(node: ir.Node) -> list[int]:
    """The summed axes that alone are too long for one running total."""
    lengths, most = _lengths(node)
    return [axis for axis, length in lengths.items() if length > most]


def _lengths(node: ir.Node) -> tuple[dict[int, int], int]:
    """The length to expect of each summed axis, and the most terms that a total may have."""
    x = required(node)
    if kind(node) not in ("ReduceMean", "ReduceSum") or dtype(x) != np.float32:
        return {}, MOST_TERMS
    summed = [axis for axis in reduced_axes(node) or () if dims(x)[axis] != 1]
    free = sum(not isinstance(dims(x)[axis], int) for axis in summed)
    side, most = _LONG_SIDES.get(free, _LONG_SIDE_OF_VOLUME), MOST_TERMS
    if _is_moment(node):
        side, most = 2 ** (30 // max(free, 1)), MOST_NORM_TERMS
    return {axis: _length(dims(x)[axis], side) for axis in summed}, most


def _is_moment(node: ir.Node) -> bool:
    """Whether the node is the mean or the variance of a spelled-out normalisation."""
    x = required(node)
    product = made_by(x, "Mul")
    is_square = made_by(x, "Pow") or (product and product.inputs[0] is product.inputs[1])
    centres = any(kind(reader) == "Sub" and x in reader.inputs for reader in node.successors())
    return bool(is_square) or centres


def _length(size: Dim, side: int) -> int:
    """Evaluate a size, assuming that every free input size is `side`."""
    formula = expression(size)
    return side if formula is None else int(formula.subs(dict.fromkeys(formula.free_symbols, side)))
