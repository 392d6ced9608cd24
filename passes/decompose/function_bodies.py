"""Expands an operator by the function body that ONNX defines for it."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import is_ranked
from irconv.core.ops import schemas
from irconv.core.rewriting import inline


def has_body(operator: str, opset: int) -> bool:
    """Whether ONNX defines the operator in terms of other operators."""
    schema = schemas.schema(operator, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    """Inline the operator's body, or return None if it has none for this node."""
    if node.domain or not has_body(node.op_type, b.opset) or not is_ranked(node):
        return None
    if (proto := _body(node, b.opset)) is None:
        return None
    made = {name for step in proto.node for name in step.output}
    declared = list(proto.output)  # a body lists even the optional outputs that it leaves out
    proto.output[:] = [name for name in declared if name in made]
    function = ir.serde.deserialize_function(proto)
    schema = schemas.schema(node.op_type, b.opset)
    assert schema is not None
    defaults = (item.default_value for item in schema.attributes.values())
    settings = {item.name: ir.serde.deserialize_attribute(item) for item in defaults if item.name}
    _bind(function.graph, settings | dict(node.attributes))
    for step in function.graph.all_nodes():
        provenance.set_node_origin(step, b.origin)
    absent = [None] * (len(function.inputs) - len(node.inputs))
    results = iter(inline(b, function.graph, [*node.inputs, *absent][: len(function.inputs)]))
    return [next(results) if name in made else None for name in declared]


def _body(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    schema = schemas.schema(node.op_type, opset)
    assert schema is not None
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
        encoded = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [schemas.type_proto(x) for x in node.inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            schemas.detached(node).SerializeToString(),
            [item.SerializeToString() for item in types],
        )
    proto = onnx.FunctionProto.FromString(encoded)
    return proto if proto.node else None


def _bind(body: ir.Graph, settings: dict[str, ir.Attr]) -> None:
    """Replace the body's references to attributes by their values."""
    for node in body.all_nodes():
        for name, item in list(node.attributes.items()):
            if item.is_ref():
                del node.attributes[name]
                if (given := settings.get(str(item.ref_attr_name))) is not None:
                    node.attributes[name] = ir.Attr(name, given.type, given.value)
