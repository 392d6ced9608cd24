"""Makes onnxruntime's products of 8-bit integers exact on every processor.

On x86 without VNNI it adds uint8 times int8 in pairs in 16 bits, which overflow. Its own cure comes
only with graph optimisation. Adding 128 to the signed operand and its zero point changes no result.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# For each of the two factors, the places of the tensor and its zero point among the inputs.
_FACTORS = {
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], ((0, 2), (1, 3))),
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], ((0, 2), (3, 5))),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "DynamicQuantizeMatMul": ((1, 3),),  # it makes the other, in uint8
}


def rewrite(model: onnx.ModelProto) -> bool:
    """Rewrite the model in place, and return whether it had a product of mixed signs."""
    numbers = itertools.count()

    def add(nodes: list[onnx.NodeProto], operator: str, *inputs: str, **settings: object) -> str:
        name = f"irconv/unsigned/{next(numbers)}"
        nodes.append(helper.make_node(operator, inputs, [name], **settings))  # type: ignore[arg-type]
        return name

    def shifted(nodes: list[onnx.NodeProto], name: str) -> str:
        total = add(nodes, "Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        if name:  # else it is a zero point that was left out
            total = add(nodes, "Add", add(nodes, "Cast", name, to=TensorProto.INT32), total)
        return add(nodes, "Cast", total, to=TensorProto.UINT8)

    def visit(graph: onnx.GraphProto, outer: set[str]) -> None:
        signed = outer | _stated_int8(graph)
        for index, node in reversed(list(enumerate(graph.node))):
            for body in (item.g for item in node.attribute if item.HasField("g")):
                visit(body, signed)
            given, nodes = dict(enumerate(node.input)), list[onnx.NodeProto]()
            factors = _FACTORS.get(node.op_type, ()) if node.domain in ("", "com.microsoft") else ()
            found = [places for places in factors if signed & set(map(given.get, places))]
            for place in found[0] if len(found) == 1 else ():
                node.input.extend([""] * (place + 1 - len(node.input)))
                node.input[place] = shifted(nodes, node.input[place])
            for new in reversed(nodes):
                graph.node.insert(index, new)

    visit(model.graph, set())
    return next(numbers) > 0


def _stated_int8(graph: onnx.GraphProto) -> set[str]:
    stored = {item.name for item in graph.initializer if item.data_type == TensorProto.INT8}
    return stored | {
        x.name for x in graph.input if x.type.tensor_type.elem_type == TensorProto.INT8
    }
