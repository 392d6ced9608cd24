"""Which constants are parameters, and which are buffers."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.graph import is_float
from irconv.core.names import is_weight_name, weight_path
from irconv.core.training import Kind


def is_learned(value: ir.Value) -> bool:
    """Whether a tensor outside a stock layer is a parameter."""
    origin = provenance.weight_origin(value)
    is_number = origin and not origin.is_buffer and is_learned_number(value)
    return (provenance.is_learned(value) or bool(is_number)) and not _is_statistic(value)


def may_train(value: ir.Value) -> bool:
    """Whether a stock layer may have the constant as a parameter."""
    origin = provenance.weight_origin(value)
    return origin is not None and not origin.is_buffer


def is_learned_number(value: ir.Value) -> bool:
    return (
        weights.shape_of(value) == (1,) and is_float(value) and is_weight_name(weight_path(value))
    )


def _is_statistic(value: ir.Value) -> bool:
    return any(node.op_type == "BatchNormalization" and index > 2 for node, index in value.uses())


def is_updated(value: ir.Value) -> bool:
    """Whether a BatchNorm changes the constant in training."""
    return any(
        index > 2 and provenance.behaviour(node, Kind.BATCH_STATISTICS, Kind.CUMULATIVE_STATISTICS)
        for node, index in value.uses()
    )
