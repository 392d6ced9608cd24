"""Finds the floats that would stay float32 when the module is converted, as by `half()`."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import is_constant, is_float, present, rank, subgraphs, walk


def unconverted(graph: ir.Graph) -> set[ir.Value]:
    """Those that owe nothing to an input's or a weight's dtype, such as a mask.

    A quantised model computes integers in float32, so it is not for converting.
    """
    found: set[ir.Value] = set()
    for node in walk(graph):
        if any(word in provenance.node_origin(node).operator for word in ("Quantize", "QLinear")):
            return set()
        floats = [value for value in present(node) if is_float(value)]
        if not subgraphs(node) and all(v in found or _is_number(v) for v in floats):
            found.update(value for value in node.outputs if value.dtype == ir.DataType.FLOAT)
    return found


def _is_number(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.size == 1 and not provenance.is_trained(value)


def must_follow(node: ir.Node, value: ir.Value, fixed: set[ir.Value]) -> bool:
    """Whether a float of those that are `fixed` meets the module's own floats in the node."""
    result = node.outputs[0]
    meets = result.dtype == ir.DataType.FLOAT and result not in fixed and not subgraphs(node)
    return meets and value in fixed and rank(value) > 0 and "Attention" not in node.op_type


def always_follows(value: ir.Value, fixed: set[ir.Value]) -> bool:
    """Whether one cast serves all that read the value."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return not value.is_graph_output() and all(must_follow(n, value, fixed) for n in readers)


def example(values: list[ir.Value], fixed: set[ir.Value]) -> ir.Value | None:
    """One of the values that has the module's dtype."""
    own = (v for v in values if v.dtype == ir.DataType.FLOAT and v not in fixed and rank(v))
    return next((value for value in own if not is_constant(value)), None)
