"""Parses an ONNX file and leaves its large weights in it. protobuf alone would copy them twice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from irconv.frontends.onnx.stored import LARGEST_HELD

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_TO_SUBGRAPH = (
    onnx.GraphProto.NODE_FIELD_NUMBER,
    onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER,
    onnx.AttributeProto.G_FIELD_NUMBER,
)
_MOST_TENSOR_FIELDS = 100  # a tensor with more has a field for each element, and no raw data


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    payload: range | None  # None for a number


def parse(contents: mmap) -> tuple[onnx.ModelProto, dict[str, int]]:
    """Parse the model without its large weights, and return the file offset of each of those."""
    model, offsets = onnx.ModelProto(), {}
    for graph in _merge_except(model, _GRAPH, contents, range(len(contents))):
        model.graph.SetInParent()
        for span in _merge_except(model.graph, _INITIALIZER, contents, graph):
            tensor = model.graph.initializer.add()
            data = _merge_except(tensor, _RAW_DATA, contents, span, _MOST_TENSOR_FIELDS)
            if data and _can_stay(tensor, len(data[-1])):
                offsets[tensor.name] = data[-1].start
            elif data and not tensor.HasField("raw_data"):  # of two values, the later counts
                tensor.raw_data = contents[data[-1].start : data[-1].stop]
    return model, offsets


def _can_stay(tensor: onnx.TensorProto, length: int) -> bool:
    """Whether the data is large, and plainly an array of the tensor's dtype and shape."""
    unusual = tensor.data_location or tensor.HasField("segment") or tensor.HasField("raw_data")
    if length <= LARGEST_HELD or unusual or not tensor.name:
        return False
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() - {onnx.TensorProto.STRING}:
        return False
    bits = ir.DataType(tensor.data_type).bitwidth
    return bits >= 8 and bits * math.prod(tensor.dims) == 8 * length


def _merge_except(
    message: Message, number: int, contents: mmap, span: range, most: int | None = None
) -> list[range]:
    """Parse all but one field into `message`, and say where that field's values are."""
    spared, position = [], span.start
    for field in itertools.islice(_fields(contents, span), most):
        if field.number == number and field.payload is not None:
            message.MergeFromString(contents[position : field.start])
            spared.append(field.payload)
            position = field.payload.stop
    message.MergeFromString(contents[position : span.stop])
    return spared


def nests_deeper_than(contents: mmap, depth: int) -> bool:
    """protobuf's parser gives one error for a broken file and for a deep one."""
    level = _embedded(contents, [range(len(contents))], _GRAPH)
    for number in _TO_SUBGRAPH * (depth + 1):
        level = _embedded(contents, level, number)
    return bool(level)


def _embedded(contents: mmap, messages: Iterable[range], number: int) -> list[range]:
    fields = (field for span in messages for field in _fields(contents, span))
    return [item.payload for item in fields if item.number == number and item.payload is not None]


def _fields(contents: mmap, span: range) -> Iterator[_Field]:
    """A message's fields, as far as the encoding makes sense. The rest is for protobuf to judge."""
    end = span.start
    while (start := end) < span.stop:
        tag, end = _varint(contents, start)
        number, wire_type = divmod(tag, 8)
        payload = None
        if wire_type in (1, 5):
            end += 8 if wire_type == 1 else 4
        elif wire_type in (0, 2):
            size, end = _varint(contents, end)
            if wire_type == 2:
                payload, end = range(end, end + size), end + size
        if number == 0 or wire_type not in (0, 1, 2, 5) or end > span.stop:
            return
        yield _Field(number, start, payload)


def _varint(contents: mmap, start: int) -> tuple[int, int]:
    """The number and its end, which for a broken one is past the end of the file."""
    value = 0
    for index, byte in enumerate(contents[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return 0, len(contents) + 1
