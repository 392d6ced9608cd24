"""Writes a program through LiteRT's schema."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from irconv.backends.tflite.program import Operator, Subgraph, Tensor
from irconv.core.weights import contiguous

SIGNATURE = "serving_default"
_ALIGNMENT = 16  # bytes; vector kernels read weights in place
_LAST_OLD_CODE = 127  # later operators do not fit the schema's first field for the code

# The name of each operator's options, where it is not the operator's own in camel case.
_OPTIONS = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"], "Reducer"),
    **dict.fromkeys(["RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"], "Random"),
    **{"BATCH_MATMUL": "BatchMatMul", "CONV_3D_TRANSPOSE": "Conv3D"},
    **dict.fromkeys(["CAST", "RESHAPE"], ""),  # empty options would be read as stated ones
}
# The kernel version that has all the features used here, for float and for 8-bit operands.
_VERSIONS = {
    **{"ADD": (1, 2), "MUL": (1, 2), "SUB": (1, 2), "CONCATENATION": (1, 2), "MEAN": (1, 2)},
    **{"AVERAGE_POOL_2D": (1, 2), "MAX_POOL_2D": (1, 2), "PAD": (1, 2), "DEQUANTIZE": (3, 5)},
    **{"CONV_2D": (1, 3), "DEPTHWISE_CONV_2D": (2, 3), "FULLY_CONNECTED": (5, 5)},
    **{"RESIZE_BILINEAR": (3, 3), "RESIZE_NEAREST_NEIGHBOR": (3, 3), "TRANSPOSE_CONV": (3, 3)},
}


def pack(main: Subgraph, watched: Sequence[Tensor] = ()) -> bytes:
    """The file's contents. `watched` tensors become further outputs, outside the signature."""
    writer = _Writer(main)
    model = schema.ModelT()
    model.version, model.description = 3, "irconv"
    model.subgraphs = [writer.subgraph(part) for part in writer.parts]
    model.buffers = [schema.BufferT(), *map(_Buffer, writer.buffers)]
    model.operatorCodes = [_code(*item) for item in writer.codes]
    numbers, signature = writer.numbers[main], schema.SignatureDefT()
    model.subgraphs[0].outputs += [numbers[x] for x in watched]
    signature.signatureKey, model.signatureDefs = SIGNATURE, [signature]
    signature.inputs, signature.outputs = (
        [_port(x.name, numbers[x]) for x in side] for side in (main.inputs, main.outputs)
    )
    return to_bytes(model, sum((x.count or 0) * x.dtype.itemsize for x in writer.buffers))


def to_bytes(model: Any, size: int) -> bytes:
    """Serialise the schema's object. `size` is about how many bytes its weights have."""
    builder = flatbuffers.Builder(
        size + 2**16 + 2**9 * sum(len(x.tensors) for x in model.subgraphs)
    )
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _Buffer:
    """Reads its weight only as it is written, and aligns it, which the schema's class does not."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def Pack(self, builder: flatbuffers.Builder) -> int:
        buffer = schema.BufferT()
        buffer.data = contiguous(np.asarray(self._tensor.array())).reshape(-1).view(np.uint8)
        builder.Prep(_ALIGNMENT, buffer.data.size)
        return buffer.Pack(builder)


class _Writer:
    """Numbers the subgraphs, tensors, buffers and kinds of operator as it meets them."""

    def __init__(self, main: Subgraph) -> None:
        self.parts = list(main.nested())
        self.numbers: dict[Subgraph, dict[Tensor, int]] = {}
        self.buffers: dict[Tensor, int] = {}
        self.codes: dict[tuple[str, int], int] = {}

    def subgraph(self, part: Subgraph) -> Any:
        used = (x for item in part.operators for x in (*item.inputs, *item.outputs))
        numbers = {x: i for i, x in enumerate(dict.fromkeys([*part.inputs, *used, *part.outputs]))}
        self.numbers[part], graph = numbers, schema.SubGraphT()
        graph.name = f"subgraph_{index}" if (index := self.parts.index(part)) else "main"
        graph.tensors = list(map(self._tensor, numbers))
        graph.inputs = [numbers[x] for x in part.inputs]
        graph.outputs = [numbers[y] for y in part.outputs]
        graph.operators = [self._operator(item, numbers) for item in part.operators]
        return graph

    def _tensor(self, x: Tensor) -> Any:
        tensor = schema.TensorT()
        tensor.name, tensor.type, tensor.hasRank = x.name, _type(x.dtype), True
        tensor.shape = [size if isinstance(size, int) else 1 for size in x.shape]
        if x.count is None:
            tensor.shapeSignature = [size if isinstance(size, int) else -1 for size in x.shape]
        if x.contents is not None and x.count:
            tensor.buffer = self.buffers.setdefault(x, len(self.buffers) + 1)
        if x.grid is not None:
            tensor.quantization = grid = schema.QuantizationParametersT()
            grid.scale, grid.quantizedDimension = x.grid.steps(0).ravel(), x.grid.axis
            grid.zeroPoint = np.full(len(x.grid.scales), x.grid.zero, np.int64)
        return tensor

    def _operator(self, item: Operator, numbers: dict[Tensor, int]) -> Any:
        operator = schema.OperatorT()
        version = _VERSIONS.get(item.code, (1, 1))[any(x.grid for x in item.inputs)]
        operator.opcodeIndex = self.codes.setdefault((item.code, version), len(self.codes))
        operator.inputs = [numbers[x] for x in item.inputs]
        operator.outputs = [numbers[y] for y in item.outputs]
        fields = item.options | {key: self.parts.index(x) for key, x in item.bodies.items()}
        if name := _options_name(item.code):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            operator.builtinOptions = options = getattr(schema, f"{name}T")()
            assert fields.keys() <= vars(options).keys(), item.code
            vars(options).update(
                {key: _type(x) if isinstance(x, np.dtype) else x for key, x in fields.items()}
            )
        return operator


@functools.cache
def _options_name(code: str) -> str | None:
    stem = _OPTIONS.get(code, code.title().replace("_", ""))
    name = f"{stem}Options"
    return name if hasattr(schema.BuiltinOptions, name) else None


def _type(dtype: np.dtype) -> int:
    return getattr(schema.TensorType, dtype.name.upper())


def _code(name: str, version: int) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode, code.version = getattr(schema.BuiltinOperator, name), version
    code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_OLD_CODE)
    return code


def _port(name: str, index: int) -> Any:
    port = schema.TensorMapT()
    port.name, port.tensorIndex = name, index
    return port
