"""Recognise the quantisers that legalisation has spelled out, for targets that print a helper.

Clip(Round(x / scale) + zero, low, high)    ->  Quantise<scale, zero, low, high>(x)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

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
    numbers = {"zero": 0.0} | {name: scalar(value) for name, value in found.items()}
    scale = numbers.pop("scale")
    if not scale or not all(item is not None and item.is_integer() for item in numbers.values()):
        return None
    return b.op(QUANTISE, x, scale=scale, **{name: int(item) for name, item in numbers.items()})
