"""Recognise Keras's Normalization, where its statistics are buffers of a trainable build.

y = (x - mean) / Max(Sqrt(variance), 1e-7)    ->  y = Standardise(x, mean, variance)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import dims, dtype, kind, rank, scalar
from irconv.core.ops.operators import LEAST_SPREAD, STANDARDISE
from irconv.passes.idioms.functions import match
from irconv.passes.registry import rule_pass

rules = rule_pass(
    "raise-standardise",
    "Recognise Keras's Normalization, for a trainable build that has the layer",
    applies=lambda goal: goal.trainable and STANDARDISE in goal.target.table.entries,
)
_SPREAD = "Max", ("Sqrt", "variance"), "least"
_FORMULAS = {
    "Div": ("Div", ("Sub", "x", "mean"), _SPREAD),
    "Add": ("Add", ("Mul", "x", _SPREAD), "mean"),
}


@rules.on(*_FORMULAS)
def standardisation(b: Builder, node: ir.Node) -> ir.Value | None:
    if (found := match(_FORMULAS[kind(node)], node.outputs[0], {})) is None:
        return None
    x, mean, variance = found["x"], found["mean"], found["variance"]
    if dtype(x) != np.float32 or scalar(found["least"]) != np.float32(LEAST_SPREAD):
        return None
    if not (_is_statistic(mean, x) and _is_statistic(variance, x)) or rank(mean) != rank(variance):
        return None
    if rank(found["least"]) > rank(x):
        return None
    return b.op(STANDARDISE, x, mean, variance, invert=int(kind(node) == "Add"))


def _is_statistic(value: ir.Value, x: ir.Value) -> bool:
    """Whether the value is a buffer with the shape of the last axes of `x`."""
    origin = provenance.weight_origin(value)
    if origin is None or not (origin.trained and origin.is_buffer) or rank(value) >= rank(x):
        return False
    return weights.shape_of(value) == dims(x)[rank(x) - rank(value) :]
