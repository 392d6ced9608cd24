"""ONNX as a source: a file, with or without external data, or a model in memory."""

from __future__ import annotations

import mmap
from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from irconv.core.errors import SourceError
from irconv.core.interfaces.source import Source
from irconv.frontends.onnx import encoding, structure, tensors, validity
from irconv.frontends.onnx.stored import DataFile, StoredTensor


class OnnxFile(Source):
    """An ONNX file. Its large weights stay on disk until they are used."""

    def __init__(self, path: Path) -> None:
        self.title, self.files = path.name, [path]
        self._path = path

    def lower(self) -> ir.Model:
        try:
            model = _read(self._path)
            self.files += tensors.attach_external(model, self._path)
        except SourceError as error:
            raise SourceError(f"{self._path}: {error}") from error
        return model


class OnnxObject(Source):
    """An `onnx.ModelProto`, which is copied so that the caller's stays unchanged."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.title, self.files = "model", []
        self._proto = proto

    def lower(self) -> ir.Model:
        own = onnx.ModelProto()
        own.CopyFrom(self._proto)  # the graph's tensors are views, and get renamed
        model = _import(own)
        tensors.attach_external(model, None)
        return model


def _read(path: Path) -> ir.Model:
    try:
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise SourceError("It is past the 2 GB limit of an ONNX file. Use external data.")
        data = DataFile(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
            proto, offsets = _parse(view)
    except OSError as error:
        raise SourceError(f"{error.strerror}.") from error
    model = _import(proto, unread=offsets)
    for name, offset in offsets.items():
        weight = model.graph.initializers[name]
        assert weight.const_value is not None
        weight.const_value = StoredTensor(data, weight.const_value, offset)
    return model


def _parse(contents: mmap.mmap) -> tuple[onnx.ModelProto, dict[str, int]]:
    try:
        return encoding.parse(contents)
    except DecodeError as error:
        if encoding.nests_deeper_than(contents, structure.DEEPEST):
            raise SourceError(structure.TOO_DEEP) from error
        if contents[:1] == b"\x08":  # the IR version comes first
            raise SourceError("It is truncated or corrupt. Export or download it again.") from error
        raise SourceError("It is not an ONNX model, or it is corrupt.") from error


def _import(proto: onnx.ModelProto, unread: Collection[str] = ()) -> ir.Model:
    validity.check_header(proto)
    structure.check(proto)
    validity.check_text(proto)
    tensors.check_and_densify(proto, unread)
    validity.check_nodes(proto)
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise SourceError(f"The model is not valid ONNX: {cause}") from error
