"""Saves the graph as a runnable ONNX file, at any stage of the pipeline."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from irconv.core import dtypes, precision
from irconv.core.builder import Builder
from irconv.core.graph import OPSET, attributes, is_tensor, present, rank, walk
from irconv.core.names import Namespace
from irconv.core.onnx_io import onnx_file
from irconv.core.ops import operators, schemas

LARGEST_INLINE = 2**31 - 2**26  # bytes of weights that one protobuf message has room for


def save(model: ir.Model, path: Path) -> None:
    """Write the model. Weights go to `<path>.data` only if they do not fit in the file."""
    _define_own_operators(model)
    _name_nodes(model)
    stated = model.opset_imports[""]
    model.opset_imports[""] = _oldest_equal_opset(model)
    for function in model.functions.values():
        function.opset_imports[""] = model.opset_imports[""]
    needed = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = max(10, onnx.helper.find_min_ir_version_for([needed]))
    size = sum(tensor.nbytes for tensor in model.graph.initializers.tensors())
    try:
        onnx_file.write(model, path, external=size > LARGEST_INLINE)
    finally:
        model.opset_imports[""] = stated
        model.functions.clear()


def _oldest_equal_opset(model: ir.Model) -> int:
    """Runtimes lag behind onnx, so a new opset is stated only where an operator needs it."""
    stated = model.opset_imports[""]
    if ir.DataType.BFLOAT16 in precision.halves(model.graph):
        stated = max(stated, dtypes.BFLOAT16_OPSET)
    nodes = [*walk(model.graph), *(node for f in model.functions.values() for node in f)]
    found = (schemas.schema(node.op_type, stated) for node in nodes if not node.domain)
    return max([min(stated, OPSET), *(schema.since_version for schema in found if schema)])


def _name_nodes(model: ir.Model) -> None:
    """onnxruntime refuses two nodes of one name."""
    names = Namespace()
    for node in walk(model.graph):
        node.name = names.claim(node.name or node.op_type)


def _define_own_operators(model: ir.Model) -> None:
    """Give each form of irconv's operators a local function, as an overload."""
    overloads: dict[str, str] = {}
    for node in walk(model.graph):
        if node.domain != operators.DOMAIN:
            continue
        inputs = [value and (value.dtype, len(value.shape or ())) for value in node.inputs]
        form = repr((node.op_type, inputs, attributes(node)))
        if form not in overloads:
            overloads[form] = str(len(overloads))
            function = _function(model, node, overloads[form])
            model.functions[function.identifier()] = function
        node.overload = overloads[form]
    if not overloads:
        model.opset_imports.pop(operators.DOMAIN, None)


def _function(model: ir.Model, node: ir.Node, overload: str) -> ir.Function:
    formals = [ir.Value(name=f"input_{index}") for index in range(len(node.inputs))]
    for formal, value in zip(formals, node.inputs, strict=True):
        if value is not None:
            formal.type, formal.shape = value.type, value.shape
    used = [value and formal for formal, value in zip(formals, node.inputs, strict=True)]
    call = ir.Node(node.domain, node.op_type, used, node.attributes)
    call.outputs[0].name = "result"
    if not operators.is_channels_last(node):  # no fixed size may be folded into the body
        for x in filter(is_tensor, formals):
            x.shape = ir.Shape([f"{x.name}_{axis}" for axis in range(rank(x))])
    body = ir.Graph(formals, [], nodes=[], opset_imports={"": model.opset_imports[""]})
    body.outputs.append(
        operators.spell_out(Builder(ir.Model(body, ir_version=10), call, body), call)
    )
    _inline_constants(body)
    for value in (value for inner in body for value in (*present(inner), *inner.outputs)):
        value.shape = None  # one overload serves every size
    declared = [ir.Attr(name, item.type, None) for name, item in node.attributes.items()]
    return ir.Function(node.domain, node.op_type, overload, graph=body, attributes=declared)


def _inline_constants(body: ir.Graph) -> None:
    """A function can hold no initializers."""
    for name in list(body.initializers):
        stored = body.initializers.pop(name)
        literal = ir.node("Constant", [], {"value": stored.const_value})
        body.insert_before(body[0], literal)
        literal.outputs[0].name = name
        stored.replace_all_uses_with(literal.outputs[0])
