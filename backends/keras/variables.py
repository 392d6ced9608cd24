"""Initial values for the variables outside stock layers, so that a new model can train."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import weights
from irconv.core.graph import array, kind
from irconv.core.ops.operators import LINEAR, plain_kind

CONSTANTS = "constants.npz"
_MIXING = {LINEAR, "Conv", "ConvTranspose", "Einsum", "Gather", "MatMul", "Slice", "Split"}


def initial_value(weight: ir.Value) -> float | None:
    """The fill value of a new parameter, or None for small random numbers.

    Small random numbers would suppress a product, and give NaN in a root or a logarithm.
    """
    uses = {plain_kind(node) for node in weight.consumers()}
    is_vector = sum(size > 1 for size in weights.shape_of(weight)) < 2
    is_gain = any(_is_gain(node, index) for node, index in weight.uses())
    if is_vector and is_gain:
        return 1.0
    if not uses or uses & _MIXING or uses <= {"Add", "Sub", "Concat", "Expand", "Tile"}:
        return None
    return 1.0 if array(weight).min() > 0 else -1.0 if array(weight).max() < 0 else None


def fill_value(constant: ir.Value) -> float | None:
    """The value of every element, if they are all equal and finite."""
    first = array(constant).flat[0]
    is_uniform = np.isfinite(first) and (array(constant) == first).all()
    return float(str(first + 0.0)) if is_uniform else None


def _is_gain(node: ir.Node, index: int) -> bool:
    divides_or_normalises = kind(node).endswith(("Div", "Normalization", "Norm"))
    return kind(node) == "Mul" or (index == 1 and divides_or_normalises)
