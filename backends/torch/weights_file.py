"""Writes a safetensors file one tensor at a time. The library wants them all in memory at once."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import array, dtype
from irconv.core.weights import contiguous, shape_of

# The format's name for each dtype. Wider ones are stored first, so that every tensor is aligned.
_CODES = {"uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64"}
_CODES |= {"float32": "F32", "uint32": "U32", "int32": "I32"}
_CODES |= {"bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16"}
_CODES |= {"int8": "I8", "uint8": "U8", "bool": "BOOL"}


def save(weights: Mapping[str, ir.Value], path: Path) -> None:
    """Write the weights to `path`, byte for byte as the library would."""
    keys = sorted(weights, key=lambda key: (list(_CODES).index(dtype(weights[key]).name), key))
    with path.open("wb") as file:
        file.write(_header({key: weights[key] for key in keys}))
        for key in keys:
            data = contiguous(array(weights[key]))
            file.write(np.asarray(data, data.dtype.newbyteorder("<")).ravel().view(np.uint8).data)


def _header(weights: Mapping[str, ir.Value]) -> bytes:
    entries: dict[str, Any] = {}
    end = 0
    for key, weight in weights.items():
        assert weight.const_value is not None
        start, end = end, end + weight.const_value.nbytes
        code = _CODES[dtype(weight).name]
        entries[key] = {"dtype": code, "shape": shape_of(weight), "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
