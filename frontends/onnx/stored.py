"""Tensors that stay in their file, and take memory only while they are in use.

They are read, not mapped: the pages of a mapping stay resident, and each holds a file descriptor.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core import weights
from irconv.core.errors import SourceError

LARGEST_HELD = 4096  # bytes; a tensor up to this size is read once, and kept


class DataFile:
    """A file that holds weights. Reading one fails if the file has changed meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._version = _version(self._path.stat())

    def tensor(self, like: ir.TensorProtocol, offset: int) -> ir.TensorProtocol:
        """The tensor at `offset`, with the dtype, shape and name of `like`."""
        element, shape, length = like.dtype, ir.Shape(like.shape.numpy()), like.nbytes

        def contents() -> ir.TensorProtocol:
            data = self._read(offset, length)
            if element.bitwidth < 8:
                return ir.PackedTensor(data, element, shape=shape)
            little_endian = element.numpy().newbyteorder("<")
            return ir.Tensor(data.view(little_endian).reshape(shape.numpy()), element)

        return weights.lazy_like(like, contents, keep=length <= LARGEST_HELD)

    def _read(self, offset: int, length: int) -> np.ndarray:
        try:
            with self._path.open("rb", buffering=0) as file:
                data = np.fromfile(file, np.uint8, length, offset=offset)
                version = _version(os.fstat(file.fileno()))
        except OSError as error:
            raise SourceError(f"Cannot read {self._path} any more: {error.strerror}.") from error
        if version != self._version or len(data) != length:
            raise SourceError(f"{self._path} changed while irconv was reading it. Try again.")
        return data


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
