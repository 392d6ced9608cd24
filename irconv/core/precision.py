"""The float dtype that a graph computes in, and the exact step from 16 bits to 32."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import dtype, element_count, is_float, kind, walk

FLOAT = ir.DataType.FLOAT
# A key of a 16-bit tensor's `meta`: the numbers as the source's code has them, such as 1 / 255.
UNROUNDED = "unrounded"


def element_type(name: str) -> ir.DataType:
    """The ONNX dtype for a value of `--precision`."""
    return ir.DataType.from_numpy(np.dtype(name))


def main_float(model: ir.Model) -> ir.DataType | None:
    """The dtype in which most float weights are used, or else that of the first float input.

    A weight that only a Cast reads counts for the dtype that it is cast to.
    """
    sizes = collections.Counter[ir.DataType]()
    for value in filter(is_float, model.graph.initializers.values()):
        if value.const_value is not None and value.const_value.size > 1:
            for element in {_read_as(value, node) for node in value.consumers()}:
                sizes[element] += element_count(value)
    ports = (value.dtype for value in model.graph.inputs if is_float(value))
    floats = (element for element, _ in sizes.most_common() if element.is_floating_point())
    return next(floats, None) or next(ports, None)


def narrowed_to(model: ir.Model, asked: str | None) -> ir.DataType | None:
    """The dtype of `--precision` if it loses bits of this entered graph, and otherwise None."""
    if asked is None:
        return None
    if dtypes.is_half(asked):
        return None if halves(model.graph) else element_type(asked)
    return FLOAT if main_float(model) == ir.DataType.DOUBLE else None


def _read_as(value: ir.Value, reader: ir.Node) -> ir.DataType:
    if kind(reader) == "Cast":
        return ir.DataType(reader.attributes["to"].value)
    return ir.DataType.from_numpy(dtype(value))


def halves(graph: ir.Graph) -> set[ir.DataType]:
    """The 16-bit float dtypes that occur in the graph. Its inner dtypes need not be inferred."""
    found = {value.dtype for value in _values(graph)}
    for node in walk(graph):
        found.update(map(_stated_dtype, node.attributes.values()))
    return {element for element in found if element and dtypes.is_half(element)}


def widen(model: ir.Model) -> bool:
    """Make every 16-bit float of a tidy graph float32, and return whether there were any.

    Weights keep their values, and stay lazy.
    """
    if not halves(model.graph):
        return False
    for node in walk(model.graph):
        if kind(node) == "BitCast":
            continue
        for name, item in list(node.attributes.items()):
            if not dtypes.is_half(_stated_dtype(item)):
                continue
            if item.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _in_float32(item.value))
            else:
                node.attributes[name] = ir.AttrInt64(name, int(FLOAT))
    for value in _values(model.graph):
        if dtypes.is_half(value.dtype):
            value.type = _float32_like(value.type)
            if value.const_value is not None:
                value.const_value = _in_float32(value.const_value)
    return True


def _values(main: ir.Graph) -> Iterator[ir.Value]:
    for graph in (main, *main.subgraphs()):
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _stated_dtype(item: ir.Attr) -> ir.DataType | None:
    if item.type == ir.AttributeType.TENSOR:
        return item.value.dtype
    if item.type == ir.AttributeType.INT and item.name in dtypes.DTYPE_ATTRIBUTES:
        return next((element for element in ir.DataType if element == item.value), None)
    return None


def _float32_like(own: ir.TypeProtocol | None) -> ir.TypeProtocol:
    """A new type, since values may share one."""
    if isinstance(own, ir.SequenceType | ir.OptionalType):
        return type(own)(_float32_like(own.elem_type))
    return ir.TensorType(FLOAT)


def _in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def contents() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(tensor.meta.get(UNROUNDED, tensor.numpy()), np.float32))

    return ir.LazyTensor(contents, FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)
