"""Nodes that convert between the two layouts."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from irconv.core import axes
from irconv.core.axes import Perm
from irconv.core.graph import Dim, dims, is_ranked, kind, required, transpose_perm


def moves_no_data(shape: Sequence[Dim], perm: Perm) -> bool:
    """Whether only axes of size 1 change places."""
    order = [axis for axis in perm if shape[axis] != 1]
    return order == sorted(order)


def conversion(node: ir.Node) -> Perm | None:
    """The permutation of a Transpose, or of a Reshape that stands for one.

    tf2onnx writes the conversion of a tensor with one channel as a Reshape.
    """
    if kind(node) not in ("Transpose", "Reshape") or not is_ranked(node):
        return None
    if kind(node) == "Transpose":
        return transpose_perm(node)
    before, after = dims(required(node)), dims(node.outputs[0])
    if not 3 <= len(before) == len(after) <= 5 or before == after:
        return None
    usual = axes.to_last(len(before)), axes.to_first(len(before))
    fitting = (p for p in usual if axes.permute(before, p) == after and moves_no_data(before, p))
    return next(fitting, None)
