"""The weights that an ONNX model holds, wherever it keeps them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

_SHAPE_LIKE = 8  # an integer constant up to this size is a shape, an axis or a bound


def stored_weights(model: ir.Model) -> dict[str, np.ndarray]:
    """All initializers and the Constant nodes that are weights, in subgraphs and functions too."""
    found: dict[str, np.ndarray] = {}
    for outer in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (outer, *outer.subgraphs()):
            constants = [node.outputs[0] for node in graph if node.op_type == "Constant"]
            for value in (*graph.initializers.values(), *constants):
                tensor = _contents(value)
                if tensor is not None and (value.is_initializer() or _is_weight(value, tensor)):
                    name, count = str(value.name), 1
                    while name in found:  # each subgraph has names of its own
                        count += 1
                        name = f"{value.name}_{count}"
                    found[name] = tensor.numpy()
    return found


def _contents(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is not None and any(item.is_ref() for item in node.attributes.values()):
        return None  # the function's caller gives it
    return ir.convenience.get_const_tensor(value)


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype == ir.DataType.STRING or not tensor.size:
        return False
    readers = [node.op_type for node, _ in value.uses()]
    if any(x.startswith("QLinear") or x.endswith(("izeLinear", "Integer")) for x in readers):
        return True  # a scale or a zero point
    is_number = tensor.dtype.is_floating_point() or tensor.dtype.bitwidth < 32
    return tensor.size > _SHAPE_LIKE or (is_number and len(tensor.shape) > 0)
