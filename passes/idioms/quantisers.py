"""Recognise the quantisers that legalisation has spelled out, for targets that print a helper.

Clip(Round(x / scale) + zero, low, high)    ->  Quantise<scale, zero, low, high>(x)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import (
    dims,
    dtype,
    scalar,
)
from irconv.core.ops.operators import QUANTISE
from irconv.passes.idioms.functions import match
from irconv.passes.registry import Position, rule_pass, target_has

rules = rule_pass(
    "raise-quantisers",
    "Recognise quantisers with one scale, for targets that print them",
    applies=lambda goal: target_has(QUANTISE)(goal) and not goal.trainable,
    position=Position.ANYWHERE,
)
_ROUNDED = "Round", ("Div", "x", "scale")


@rules.on("Clip")
def clipped_levels(b: Builder, node: ir.Node) -> ir.Value | None:
    y = node.outputs[0]
    forms = ("Add", _ROUNDED, "zero"), _ROUNDED
    found = next(filter(None, (match(("Clip", x, "low", "high"), y, {}) for x in forms)), None)
    if found is None or dtype(y) != np.float32 or dims(x := found.pop("x")) != dims(y):
        return None
    if "zero" not in found and "Quantize" not in provenance.node_origin(node).operator:
        return None  # adding 0 would lose the sign of -0
    numbers = {"zero": 0.0} | {name: scalar(value) for name, value in found.items()}
    scale = numbers.pop("scale")
    is_whole = all(x is not None and x.is_integer() and abs(x) <= 2**24 for x in numbers.values())
    if not scale or not is_whole:
        return None
    return b.op(QUANTISE, x, scale=scale, **{name: int(item) for name, item in numbers.items()})
