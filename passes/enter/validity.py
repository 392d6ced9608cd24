"""Refuses an imported graph that is not valid ONNX, even with verification off."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from irconv.core import precision, provenance, weights
from irconv.core.errors import SourceError
from irconv.core.graph import walk
from irconv.core.ops import schemas

_LONGEST_CAUSE = 400


def check_translation(model: ir.Model, framework: str) -> None:
    """Run onnx's checker and strict inference on a tidy model that a front end has made."""
    proto = ir.to_proto(_without_weights(model))
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        for port in (*proto.graph.input, *proto.graph.output):
            if not port.type.WhichOneof("value") or port.type.HasField("tensor_type"):
                # The checker demands a type and a rank, which irconv infers later.
                port.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
        onnx.checker.check_model(proto)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[0][:_LONGEST_CAUSE]
        raise SourceError(
            f"The graph imported from {framework} is not valid ONNX: {cause}\n"
            "Compute that step outside the model, or write it with other operators."
        ) from error


def _without_weights(model: ir.Model) -> ir.Model:
    """A copy whose large constants are inputs, so that no weight is read."""
    copy = model.clone()
    copy.graph.name = "main"
    if ir.DataType.BFLOAT16 in precision.halves(copy.graph):
        precision.widen(copy)  # irconv takes it in every operator, and old opsets in few
    for body in copy.graph.subgraphs():
        body.name = "body"
    for name, value in list(copy.graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > weights.SMALL:
            del copy.graph.initializers[name]
            value.const_value = None
            copy.graph.inputs.append(value)
    return copy


def check_dtypes(model: ir.Model) -> None:
    """Check each standard node's inputs against its schema, once their dtypes are inferred."""
    for node in walk(model.graph):
        formals = () if node.domain else _formals(node.op_type, model.opset_imports[""])
        for problem in _dtype_problems(node, formals):
            raise SourceError(
                f"The model is not valid ONNX. At {provenance.node_origin(node)}: {problem}."
            )


@functools.cache
def _formals(op_type: str, opset: int) -> list[tuple[str | None, frozenset[str]]]:
    """For each input: the type variable that it shares with others, and its allowed types."""
    schema = schemas.schema(op_type, opset)
    formals = schema.inputs if schema else []
    return [(x.type_str if x.is_homogeneous else None, frozenset(x.types)) for x in formals]


def _dtype_problems(
    node: ir.Node, formals: Sequence[tuple[str | None, frozenset[str]]]
) -> Iterator[str]:
    bound: dict[str, str] = {}
    for index, value in enumerate(node.inputs if formals else ()):
        if value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype:
            variable, allowed = formals[min(index, len(formals) - 1)]
            name = value.type.dtype.name.lower()
            like = "float16" if name == "bfloat16" else name  # which old opsets allow more often
            if allowed.isdisjoint([f"tensor({name})", f"tensor({like})"]):
                yield f"its input {index} cannot be {name}"
            elif variable and (first := bound.setdefault(variable, name)) != name:
                yield f"its inputs must have one dtype, and are {first} and {name}"
