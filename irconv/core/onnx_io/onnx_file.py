"""Writes an ONNX file one weight at a time. protobuf alone would hold three copies of them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from irconv.core import weights

Piece = bytes | ir.TensorProtocol  # of the file; a tensor stands for its raw data


def write(model: ir.Model, path: Path, external: bool) -> None:
    """Save the model. If `external`, the weights go to `<path>.data`."""
    values = model.graph.initializers
    held = {name: tensor for name, tensor in values.tensor_items() if _is_raw_data(tensor)}
    try:
        if external:
            for name, tensor in held.items():
                values[name].const_value = _in_file_order(tensor)
            ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
        else:
            for name, tensor in held.items():
                values[name].const_value = weights.lazy_like(tensor, lambda: ir.Tensor(np.empty(0)))
            _write_inline(ir.serde.serialize_model(model), held, path)
    finally:
        for name, tensor in held.items():
            values[name].const_value = tensor


def _is_raw_data(tensor: ir.TensorProtocol) -> bool:
    """Strings, and tensors that were parsed from a protobuf, are written unchanged."""
    return tensor.dtype != ir.DataType.STRING and not isinstance(tensor, ir.serde.TensorProtoTensor)


def _in_file_order(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return weights.lazy_like(tensor, lambda: ir.Tensor(weights.contiguous(tensor.numpy())))


def _write_inline(
    hollow: onnx.ModelProto, held: Mapping[str, ir.TensorProtocol], path: Path
) -> None:
    """Write the weightless model `hollow`, and splice in the weights in `held`."""
    tensors = [
        _spliced(tensor, "raw_data", [[_in_file_order(held[tensor.name])]])
        if tensor.name in held
        else [tensor.SerializeToString()]
        for tensor in hollow.graph.initializer
    ]
    pieces = _spliced(hollow, "graph", [_spliced(hollow.graph, "initializer", tensors)])
    assert _length(pieces) <= onnx.checker.MAXIMUM_PROTOBUF, "no parser would read the file"
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece if isinstance(piece, bytes) else piece.tobytes())


def _spliced(message: Message, name: str, values: Sequence[Sequence[Piece]]) -> list[Piece]:
    """The message's encoding, with `values` in place of those of one field."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    fields = message.ListFields()
    before = type(message)(**{field.name: held for field, held in fields if field.number < number})
    after = type(message)(**{field.name: held for field, held in fields if field.number > number})
    tag = _varint(number << 3 | 2)  # a length follows
    middle = (piece for value in values for piece in (tag + _varint(_length(value)), *value))
    return [before.SerializeToString(), *middle, after.SerializeToString()]


def _length(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
