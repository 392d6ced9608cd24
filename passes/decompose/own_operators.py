"""irconv's own operators, for a target that lacks them."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import operators
from irconv.core.builder import Builder
from irconv.passes.decompose.registry import decomposition


@decomposition(operators.LINEAR, operators.SILU)
def expand(b: Builder, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
    return operators.expand(b, node)
