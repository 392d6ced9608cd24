"""Tensors that stay in their file, and take memory only while they are in use.

They are read, not mapped: the pages of a mapping stay resident, and each holds a file descriptor.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core.errors import SourceError

LARGEST_HELD = 4096  # bytes; a tensor up to this size is read once, and kept


class DataFile:
    """A file that holds weights. Reading one fails if the file has changed meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._version = _version(self.path.stat())

    def is_shareable(self) -> bool:
        """Whether onnx and onnxruntime can be pointed at the file as it was first seen."""
        try:
            status = self.path.stat()
        except OSError:
            return False
        is_plain = str(self.path).isprintable()  # protobuf takes only UTF-8
        return is_plain and status.st_nlink == 1 and _version(status) == self._version

    def read(self, offset: int, length: int) -> np.ndarray:
        try:
            with self.path.open("rb", buffering=0) as file:
                data = np.fromfile(file, np.uint8, length, offset=offset)
                version = _version(os.fstat(file.fileno()))
        except OSError as error:
            raise SourceError(f"Cannot read {self.path} any more: {error.strerror}.") from error
        if version != self._version or len(data) != length:
            raise SourceError(f"{self.path} changed while irconv was reading it. Try again.")
        return data


class StoredTensor(ir.LazyTensor):
    """The tensor at `offset` in a file, with the dtype, shape and name of `like`."""

    def __init__(self, file: DataFile, like: ir.TensorProtocol, offset: int) -> None:
        element, shape, length = like.dtype, ir.Shape(like.shape.numpy()), like.nbytes

        def contents() -> ir.TensorProtocol:
            data = file.read(offset, length)
            if element.bitwidth < 8:
                return ir.PackedTensor(data, element, shape=shape)
            little_endian = element.numpy().newbyteorder("<")
            return ir.Tensor(data.view(little_endian).reshape(shape.numpy()), element)

        super().__init__(
            contents,
            element,
            shape,
            cache=length <= LARGEST_HELD,
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.file, self.offset = file, offset


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
