"""Which variables train, and what a new model starts from."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.graph import array, kind
from irconv.core.ops.operators import LINEAR, plain_kind

CONSTANTS = "constants.npz"
_MIXING = {LINEAR, "Conv", "ConvTranspose", "Einsum", "Gather", "MatMul", "Slice", "Split"}


def is_parameter(weight: ir.Value) -> bool:
    """Whether the source has learned it, as opposed to a buffer or a constant that a pass made."""
    origin = provenance.weight_origin(weight)
    return origin is not None and not origin.is_buffer


def trains(weight: ir.Value) -> bool:
    """A sum of two biases trains if either does."""
    origin = provenance.weight_origin(weight)
    parts = origin.sources() if origin and is_parameter(weight) else []
    return any(not part.is_frozen for part in parts)


def start(weight: ir.Value) -> float | None:
    """What a new parameter is filled with, or None for small random numbers.

    Those would silence a product, and give NaN in a root or a logarithm.
    """
    uses = {plain_kind(node) for node in weight.consumers()}
    is_vector = sum(size > 1 for size in weights.shape_of(weight)) < 2
    is_gain = any(_is_gain(node, index) for node, index in weight.uses())
    if is_vector and is_gain:
        return 1.0
    if not uses or uses & _MIXING or uses <= {"Add", "Sub", "Concat", "Expand", "Tile"}:
        return None
    return 1.0 if array(weight).min() > 0 else -1.0 if array(weight).max() < 0 else None


def only_value(constant: ir.Value) -> float | None:
    """What all elements are, if they are equal and finite."""
    first = array(constant).flat[0]
    return (
        float(str(first + 0.0)) if np.isfinite(first) and (array(constant) == first).all() else None
    )


def _is_gain(node: ir.Node, index: int) -> bool:
    return kind(node) == "Mul" or (
        index == 1 and kind(node).endswith(("Div", "Normalization", "Norm"))
    )
