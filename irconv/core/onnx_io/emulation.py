"""Lets onnxruntime run dtypes that it has few kernels for, or cannot exchange with NumPy.

Each bfloat16 operator is computed in float32, and its result is rounded to bfloat16. That is how
PyTorch computes it on a CPU. Ports in bfloat16, float8 or int4 are exchanged as float32, which
holds all their values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from irconv.core import dtypes
from irconv.core.dtypes import BFLOAT16_OPSET, DTYPE_ATTRIBUTES

_BFLOAT16, _FLOAT = TensorProto.BFLOAT16, TensorProto.FLOAT
# Their results are elements of their operands, so they need no rounding.
_MOVING = {
    *("Concat", "Constant", "Expand", "Flatten", "Gather", "Identity", "If", "Loop", "Reshape"),
    *("Scan", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Where"),
}
_LARGEST_INFERRED = (
    1024  # elements; a larger constant is no shape, so inference needs only its type
)


class StandIn(NamedTuple):
    """The float32 port that takes the place of a port in another dtype."""

    name: str
    dtype: np.dtype  # of the original


def rewrite(model: onnx.ModelProto) -> dict[str, StandIn] | None:
    """Rewrite the model in place and return its stand-ins by port, or None if it needs neither."""
    ports = (*model.graph.input, *model.graph.output)
    has_bfloat16 = any(map(_has_bfloat16, _graphs(model.graph)))
    if not has_bfloat16 and not any(_is_foreign(_element(port.type)) for port in ports):
        return None
    if model.functions:
        model.CopyFrom(onnx.inliner.inline_local_functions(model))
    types = inferred_types(model)
    stand_ins = _exchange_as_float32(model.graph, types)
    for graph in list(_graphs(model.graph))[::-1]:  # inner ones first, since nodes are copied
        _compute_in_float32(graph, types)
    for stated in model.opset_import:  # that opset only added bfloat16, and has fewer kernels
        if not stated.domain and stated.version == BFLOAT16_OPSET:
            stated.version -= 1
    return stand_ins


def inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The types of the tensors in all graphs, as far as onnx can infer them."""
    graph = model.graph
    small = [x for x in graph.initializer if np.prod(x.dims) <= _LARGEST_INFERRED]
    small = [x for x in small if x.data_location != TensorProto.EXTERNAL]
    stored = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer]
    inputs = {port.name: port for port in (*stored, *graph.input)}.values()
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    light.graph.CopyFrom(helper.make_graph(graph.node, "main", list(inputs), graph.output, small))
    light.graph.value_info.extend(graph.value_info)
    try:
        graph = onnx.shape_inference.infer_shapes(light).graph
    except onnx.shape_inference.InferenceError:
        graph = light.graph
    values = (x for inner in _graphs(graph) for x in _described(inner))
    return {x.name: x.type for x in values if _element(x.type)}


def converted(tensor: Any, element: np.dtype | type) -> Any:
    """A tensor, or a sequence of them, in another dtype."""
    if isinstance(tensor, list):
        return [converted(item, element) for item in tensor]
    return tensor if tensor is None else np.asarray(tensor).astype(element)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for item in (item for node in graph.node for item in node.attribute if item.HasField("g")):
        yield from _graphs(item.g)


def _described(graph: onnx.GraphProto) -> Iterable[onnx.ValueInfoProto]:
    return *graph.input, *graph.value_info, *graph.output


def _tensor_type(own: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The type of the tensors in a sequence or an optional, or of the tensor itself."""
    which = own.WhichOneof("value")
    is_holder = which in ("sequence_type", "optional_type")
    return _tensor_type(getattr(own, which).elem_type) if is_holder else own.tensor_type


def _element(own: onnx.TypeProto) -> int:
    return _tensor_type(own).elem_type


def _is_foreign(element: int) -> bool:
    return bool(element) and not dtypes.is_native(helper.tensor_dtype_to_np_dtype(element))


def _states_bfloat16(item: onnx.AttributeProto) -> bool:
    return item.t.data_type == _BFLOAT16 or (item.name in DTYPE_ATTRIBUTES and item.i == _BFLOAT16)


def _has_bfloat16(graph: onnx.GraphProto) -> bool:
    return (
        any(tensor.data_type == _BFLOAT16 for tensor in graph.initializer)
        or any(_element(port.type) == _BFLOAT16 for port in graph.input)
        or any(_states_bfloat16(item) for node in graph.node for item in node.attribute)
    )


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    keeps_infinity = {"saturate": 0} if to == TensorProto.FLOAT8E5M2 else {}
    return helper.make_node("Cast", [source], [result], to=to, **keeps_infinity)  # type: ignore[arg-type]


def _exchange_as_float32(
    graph: onnx.GraphProto, types: Mapping[str, onnx.TypeProto]
) -> dict[str, StandIn]:
    stand_ins = {}
    for is_input, side in ((True, graph.input), (False, graph.output)):
        for port in side:
            name = port.name
            if name not in types or not _is_foreign(element := _element(types[name])):
                continue
            if element != _BFLOAT16:  # which becomes float32 everywhere
                port.name = f"irconv/float32/{name}"
                port.type.tensor_type.elem_type = _FLOAT
                if is_input:
                    graph.node.insert(0, _cast(port.name, name, element))
                elif name not in stand_ins:
                    graph.node.append(_cast(name, port.name, _FLOAT))
            stand_ins[name] = StandIn(port.name, helper.tensor_dtype_to_np_dtype(element))
    return stand_ins


def _compute_in_float32(graph: onnx.GraphProto, types: Mapping[str, onnx.TypeProto]) -> None:
    nodes = []
    for tensor in graph.initializer:
        if tensor.data_type == _BFLOAT16:  # it stays in its file, and is cast on each run
            name, tensor.name = tensor.name, f"irconv/stored/{tensor.name}"
            nodes.append(_cast(tensor.name, name, _FLOAT))
    for value in _described(graph):
        if _element(value.type) == _BFLOAT16:
            _tensor_type(value.type).elem_type = _FLOAT
    for node in graph.node:
        nodes += _rounding(node, types)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _rounding(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]) -> list[onnx.NodeProto]:
    """The node in float32, followed by the casts that round its bfloat16 results."""

    def is_bfloat16(name: str) -> bool:
        return name in types and types[name].tensor_type.elem_type == _BFLOAT16

    if node.op_type == "BitCast":  # it needs the real bits
        return _in_bfloat16(node, is_bfloat16(node.input[0]), is_bfloat16(node.output[0]))
    for item in filter(_states_bfloat16, node.attribute):
        if item.HasField("t"):
            numbers = numpy_helper.to_array(item.t).astype(np.float32)
            item.t.CopyFrom(numpy_helper.from_array(numbers))
        else:
            item.i = _FLOAT
    nodes = [node]
    for index, name in enumerate(node.output):
        if is_bfloat16(name) and node.op_type not in _MOVING:
            exact, rounded = f"irconv/exact/{name}", f"irconv/rounded/{name}"
            node.output[index] = exact
            nodes += [_cast(exact, rounded, _BFLOAT16), _cast(rounded, name, _FLOAT)]
    return nodes


def _in_bfloat16(node: onnx.NodeProto, reads: bool, gives: bool) -> list[onnx.NodeProto]:
    nodes, (x,), (y,) = [node], node.input, node.output
    if reads:
        node.input[0] = f"irconv/operand/{y}"
        nodes.insert(0, _cast(x, node.input[0], _BFLOAT16))
    if gives:
        node.output[0] = f"irconv/rounded/{y}"
        nodes.append(_cast(node.output[0], y, _FLOAT))
    return nodes
