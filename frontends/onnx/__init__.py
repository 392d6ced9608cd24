"""ONNX as a source: a file, with or without external data, or a model in memory."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from irconv.core.errors import SourceError
from irconv.core.source import Source
from irconv.frontends.onnx import structure, tensors, validity


class OnnxFile(Source):
    def __init__(self, path: Path) -> None:
        self.title, self.files = path.name, [path]
        self._path = path

    def lower(self) -> ir.Model:
        try:
            model = _import(_parse(self._path))
            self.files += tensors.attach_external(model, self._path)
        except SourceError as error:
            raise SourceError(f"{self._path}: {error}") from error
        return model


class OnnxObject(Source):
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.title, self.files = "model", []
        self._proto = proto

    def lower(self) -> ir.Model:
        own = onnx.ModelProto()
        own.CopyFrom(self._proto)  # the graph's tensors are views, and get renamed
        model = _import(own)
        tensors.attach_external(model, None)
        return model


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise SourceError("It is past the 2 GB limit of an ONNX file. Use external data.")
        contents = path.read_bytes()
    except OSError as error:
        raise SourceError(f"{error.strerror}.") from error
    try:
        return onnx.ModelProto.FromString(contents)
    except DecodeError as error:
        structure.check_encoded_nesting(contents)
        if contents.startswith(b"\x08"):  # the IR version comes first
            raise SourceError("It is truncated or corrupt. Export or download it again.") from error
        raise SourceError("It is not an ONNX model, or it is corrupt.") from error


def _import(proto: onnx.ModelProto) -> ir.Model:
    validity.check_header(proto)
    structure.check(proto)
    validity.check_text(proto)
    tensors.check_and_densify(proto)
    validity.check_nodes(proto)
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise SourceError(f"The model is not valid ONNX: {cause}") from error
