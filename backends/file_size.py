"""The limit of the formats that are one protobuf message or one flatbuffer."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.errors import UnsupportedError
from irconv.core.graph import is_used
from irconv.core.onnx_io.saving import LARGEST_INLINE


def refuse_past_limit(model: ir.Model) -> None:
    """Raise an `UnsupportedError` if such a file cannot hold the weights."""
    used = (value.const_value for value in model.graph.initializers.values() if is_used(value))
    if (size := sum(tensor.nbytes for tensor in used if tensor is not None)) > LARGEST_INLINE:
        raise UnsupportedError(
            f"The model has {size / 1e9:.2f} GB of weights, and the files of the tf, savedmodel "
            "and tflite targets hold 2 GB at most.\nThe torch, onnx and keras targets hold more."
        )
