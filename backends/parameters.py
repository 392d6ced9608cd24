"""Classifies constants as parameters, buffers or running statistics."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.graph import is_float
from irconv.core.names import is_weight_name, weight_path
from irconv.core.ops.operators import plain_kind
from irconv.core.training import Kind


def is_learned(value: ir.Value) -> bool:
    """Whether a tensor outside a stock layer becomes a parameter and not a buffer."""
    origin = provenance.weight_origin(value)
    is_number = origin and not origin.is_buffer and is_learned_number(value)
    return (provenance.is_learned(value) or bool(is_number)) and not is_statistic(value)


def is_parameter(value: ir.Value) -> bool:
    """Whether the constant is a parameter of the source, and not a buffer or made by a pass."""
    origin = provenance.weight_origin(value)
    return origin is not None and not origin.is_buffer


def trains(weight: ir.Value) -> bool:
    """Whether the source trains the weight. A sum of two biases trains if either term does."""
    origin = provenance.weight_origin(weight)
    parts = origin.sources() if origin and is_parameter(weight) else []
    return any(not part.is_frozen for part in parts)


def is_learned_number(value: ir.Value) -> bool:
    """Whether the constant is a single float whose name marks it as a weight."""
    is_single_float = weights.shape_of(value) == (1,) and is_float(value)
    return is_single_float and is_weight_name(weight_path(value))


def is_statistic(value: ir.Value) -> bool:
    """Whether the constant is a BatchNorm's running mean or variance."""
    return any(plain_kind(node) == "BatchNormalization" and i > 2 for node, i in value.uses())


def is_updated(value: ir.Value) -> bool:
    """Whether a BatchNorm changes the constant in training."""
    return any(
        index > 2 and provenance.behaviour(node, Kind.BATCH_STATISTICS, Kind.CUMULATIVE_STATISTICS)
        for node, index in value.uses()
    )
