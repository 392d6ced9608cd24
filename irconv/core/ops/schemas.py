"""What ONNX's schemas say about an operator."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir


@functools.cache
def schema(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """The operator's schema at this opset, or None if onnx does not know it."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def defaults(op_type: str, opset: int) -> dict[str, Any]:
    """The default value of each attribute that has one."""
    found = schema(op_type, opset)
    protos = [item.default_value for item in found.attributes.values()] if found else []
    values = {p.name: ir.serde.deserialize_attribute(p).value for p in protos if p.name}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


@functools.cache
def input_types(op_type: str, opset: int) -> tuple[str, ...]:
    """Each formal input's type variable, such as `T`. The last may stand for many inputs."""
    found = schema(op_type, opset)
    return tuple(formal.type_str for formal in found.inputs) if found else ("T",)


def detached(node: ir.Node) -> onnx.NodeProto:
    """The node on its own, reading `in0`, `in1`, ... and making `out0`, `out1`, ..."""
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"in{i}" if value else "" for i, value in enumerate(node.inputs)],
        output=[f"out{i}" if value.name != "" else "" for i, value in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(item) for item in node.attributes.values()],
    )


def type_proto(value: ir.Value | None) -> onnx.TypeProto:
    """The value's type and shape, as onnx's shape inference takes them."""
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value, name="x").type
