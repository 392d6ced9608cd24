"""Reads, cuts and repacks a TFLite model, using the object API of its schema."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.lite.python import schema_py_generated as schema

from irconv.core.errors import SourceError, UnsupportedError

_TYPES = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_NUMBERS = {"FLOAT16", "FLOAT32", "FLOAT64", "BOOL", "COMPLEX64", "COMPLEX128"}
_NUMBERS |= {f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}


def read(contents: bytes) -> Any:
    """Parse a file. Inlines external buffers, widens 4-bit weights and normalises scales."""
    model = schema.ModelT.InitFromPackedBuf(contents)
    for buffer in model.buffers:
        if buffer.offset > 1:  # a large file keeps its weights after the flatbuffer
            buffer.data = np.frombuffer(contents, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    for graph in model.subgraphs:
        graph.operators, graph.tensors = graph.operators or [], graph.tensors or []
        for tensor in graph.tensors:
            tensor.name = (tensor.name or b"tensor").decode(errors="replace")
            tensor.shape = indices(tensor.shape)
            _settle_scales(tensor)
            if tensor.type == schema.TensorType.INT4 and is_stored(model, tensor):
                pairs = model.buffers[tensor.buffer].data.view(np.int8)
                numbers = np.stack([pairs << 4, pairs], axis=1).ravel() >> 4
                _store(model, tensor, numbers[: math.prod(tensor.shape)], schema.TensorType.INT8)
    return model


def indices(vector: Any) -> list[int]:
    """A flatbuffer vector as a list of ints. The schema gives None for an empty one."""
    return [] if vector is None else [int(index) for index in vector]


def _settle_scales(tensor: Any) -> None:
    grid = tensor.quantization
    if grid is None or grid.detailsType:
        return
    if grid.scale is None or not len(grid.scale) or is_float(tensor):
        tensor.quantization = None
        return
    zeros = np.array(indices(grid.zeroPoint) or [0], np.int64)
    grid.zeroPoint = np.broadcast_to(zeros, len(grid.scale)).copy()
    if len(tensor.shape) < 2:  # older files give a bias its kernel's axis
        grid.quantizedDimension = 0


def _store(model: Any, tensor: Any, contents: np.ndarray, element: int) -> None:
    model.buffers.append(schema.BufferT(np.ascontiguousarray(contents).ravel().view(np.uint8)))
    tensor.buffer, tensor.type = len(model.buffers) - 1, element


def operator_names(model: Any) -> list[str]:
    """The operator name for each `opcodeIndex`, including custom operators."""
    found = []
    for code in model.operatorCodes or ():
        builtin = _OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
        custom = (code.customCode or b"").decode(errors="replace")
        found.append(custom if builtin == "CUSTOM" else builtin)
    return found


def flex_nodes(model: Any) -> Iterator[NodeDef]:
    """A TensorFlow node for each of the three names that a Flex operator can state."""
    codes = operator_names(model)
    for item in (item for graph in model.subgraphs for item in graph.operators):
        if (code := codes[item.opcodeIndex]).startswith("Flex"):
            try:
                options = flexbuffers.GetRoot(bytes(item.customOptions)).AsVector
                stated, node = options[0].AsString, NodeDef.FromString(options[1].AsStringBytes)
            except Exception as error:  # flexbuffers has no error class of its own
                raise SourceError(f"The options of its {code} operator are corrupt.") from error
            for operator in dict.fromkeys([code.removeprefix("Flex"), stated, node.op or stated]):
                yield NodeDef(name=code, op=operator, attr=node.attr)


def is_float(tensor: Any) -> bool:
    return "FLOAT" in _TYPES.get(tensor.type, "")


def is_stored(model: Any, tensor: Any) -> bool:
    """Whether the tensor is a constant with data in the file."""
    data = model.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def dtype(tensor: Any) -> np.dtype | None:
    """The tensor's NumPy dtype, or None for strings and other non-numeric types."""
    name = _TYPES.get(tensor.type, "")
    return np.dtype(name.lower()) if name in _NUMBERS else None


def check_readable(tensor: Any) -> None:
    """Refuse the encodings of weights that irconv cannot decode."""
    forms = {
        "sparse": tensor.sparsity is not None,
        "quantised in blocks": tensor.quantization is not None and tensor.quantization.detailsType,
        "stored in another file": tensor.externalBuffer,
    }
    if form := next((name for name, holds in forms.items() if holds), None):
        raise UnsupportedError(
            f"The tensor {tensor.name!r} is {form}, which irconv cannot read.\n"
            "Give irconv the model that the file was converted from."
        )


def check_dtype(tensor: Any) -> None:
    """Refuse numeric types that NumPy lacks, such as 4-bit activations."""
    name = _TYPES.get(tensor.type, "unknown")
    if dtype(tensor) is None and name not in ("STRING", "RESOURCE", "VARIANT"):
        raise UnsupportedError(f"The tensor {tensor.name!r} has the dtype {name.lower()}.")


def contents_of(model: Any, tensor: Any) -> np.ndarray:
    """A stored tensor as an array, still quantised if it was."""
    check_readable(tensor)
    if (element := dtype(tensor)) is None:
        name = _TYPES.get(tensor.type, "unknown").lower()
        raise UnsupportedError(f"The weight {tensor.name!r} has the dtype {name}.")
    try:
        return model.buffers[tensor.buffer].data.view(element).reshape(tensor.shape)
    except ValueError as error:
        raise SourceError(f"The weight {tensor.name!r} does not fit its shape.") from error


def float_constants(model: Any) -> Iterator[np.ndarray]:
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        if tensor.type == schema.TensorType.FLOAT32 and is_stored(model, tensor):
            yield model.buffers[tensor.buffer].data.view(np.float32)


def scales_of(tensor: Any) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point of a quantised tensor, shaped to broadcast against it."""
    grid, shape = tensor.quantization, []
    if len(grid.scale) > 1:
        shape = [-1 if axis == grid.quantizedDimension else 1 for axis in range(len(tensor.shape))]
    scale, zero = np.array(grid.scale, np.float32), np.array(grid.zeroPoint, np.int32)
    return scale.reshape(shape), zero.reshape(shape)


def hybrid_weights(model: Any) -> Iterator[tuple[Any, Any, int]]:
    """The (subgraph, operator, slot) of each quantised weight that a float operator reads."""
    names = operator_names(model)
    for graph in model.subgraphs:
        for operator in graph.operators:
            read = {s: graph.tensors[i] for s, i in enumerate(indices(operator.inputs)) if i >= 0}
            quantised = {slot: x for slot, x in read.items() if x.quantization is not None}
            if (
                names[operator.opcodeIndex] != "DEQUANTIZE"
                and any(is_float(graph.tensors[i]) for i in indices(operator.outputs))
                and all(is_stored(model, x) for x in quantised.values())
            ):
                yield from ((graph, operator, slot) for slot in quantised)


def dequantise_weights(model: Any) -> None:
    """Give float operators float weights, so that LiteRT does not round their inputs to int8."""
    made: dict[int, int] = {}
    for graph, operator, slot in list(hybrid_weights(model)):
        weight = graph.tensors[operator.inputs[slot]]
        if id(weight) not in made:
            scale, zero = scales_of(weight)
            contents = (contents_of(model, weight) - zero).astype(np.float32)
            plain = copy.copy(weight)
            plain.quantization = None
            _store(model, plain, contents * scale, schema.TensorType.FLOAT32)
            graph.tensors.append(plain)
            made[id(weight)] = len(graph.tensors) - 1
        operator.inputs[slot] = made[id(weight)]


def fused_lstms(model: Any) -> Iterator[tuple[Any, Any]]:
    """The (subgraph, operator) of each fused LSTM."""
    names = operator_names(model)
    for graph in model.subgraphs:
        for operator in graph.operators:
            if names[operator.opcodeIndex] == "UNIDIRECTIONAL_SEQUENCE_LSTM":
                yield graph, operator


def spell_absent_inputs(graph: Any, operator: Any) -> None:
    """Put an empty tensor for each absent input, and for state that starts at zero.

    tf2onnx would drop the former, which moves the inputs after it, and has no node for the latter.
    """
    made = {*graph.inputs, *(index for item in graph.operators for index in item.outputs)}
    read = [index for item in graph.operators for index in item.inputs]
    name = f"{graph.tensors[operator.outputs[0]].name}/absent"
    graph.tensors.append(schema.TensorT(shape=[0], name=name))
    for slot, index in enumerate(list(operator.inputs)):
        is_state = index >= 0 and graph.tensors[index].isVariable and index not in made
        if is_state and read.count(index) > 1:
            raise UnsupportedError(f"Two operators share the state {graph.tensors[index].name!r}.")
        if index < 0 or is_state:
            operator.inputs[slot] = len(graph.tensors) - 1


def has_int16(model: Any) -> bool:
    """Whether any tensor is quantised to 16 bits."""
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
    return any(x.type == schema.TensorType.INT16 and x.quantization is not None for x in tensors)


def _calls(operator: Any) -> Iterator[tuple[Any, str]]:
    """The fields of an operator's options that hold the index of a subgraph."""
    for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        for field in vars(options):
            if field.endswith("SubgraphIndex") or field == "subgraph":
                yield options, field


def reachable(model: Any, start: int, operators: Sequence[Any]) -> list[int]:
    """The subgraph `start` and those that its `operators` call, with callers first."""
    order: list[int] = []

    def visit(index: int, own: Sequence[Any], path: set[int]) -> None:
        for callee in (getattr(*call) for operator in own for call in _calls(operator)):
            if callee in path or not 0 <= callee < len(model.subgraphs):
                raise SourceError("Its subgraphs call each other in a cycle, or one is missing.")
            if callee not in order:
                visit(callee, model.subgraphs[callee].operators, path | {callee})
        order.insert(0, index)

    visit(start, operators, {start})
    return order


def extract(model: Any, start: int, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    """The part of a subgraph between `inputs` and `outputs`, as a model that shares weights."""
    main, needed = copy.copy(model.subgraphs[start]), set(outputs)
    operators: list[Any] = []
    for operator in reversed(main.operators):
        if any(index in needed and index not in inputs for index in indices(operator.outputs)):
            operators.insert(0, operator)
            needed.update(indices(operator.inputs))
    main.operators, main.inputs, main.outputs = operators, inputs, outputs
    order = reachable(model, start, operators)
    result = schema.ModelT(model.version, model.operatorCodes, [], buffers=[schema.BufferT()])
    buffers: dict[int, int] = {}
    for index in order:
        graph = _compact(main if index == start else model.subgraphs[index])
        graph.name = f"graph_{len(result.subgraphs)}"
        for options, field in (call for operator in graph.operators for call in _calls(operator)):
            setattr(options, field, order.index(getattr(options, field)))
        for place, tensor in enumerate(graph.tensors):
            if not is_stored(model, tensor) or place in graph.inputs:
                tensor.buffer = 0
                continue
            if tensor.buffer not in buffers:
                buffers[tensor.buffer] = len(result.buffers)
                result.buffers.append(model.buffers[tensor.buffer])
            tensor.buffer = buffers[tensor.buffer]
        result.subgraphs.append(graph)
    return result


def _compact(graph: Any) -> Any:
    """A copy of a subgraph without the tensors that nothing refers to."""
    places: dict[int, int] = {}

    def moved(vector: Any) -> list[int]:
        return [i if i < 0 else places.setdefault(i, len(places)) for i in indices(vector)]

    result = schema.SubGraphT(inputs=moved(graph.inputs), outputs=moved(graph.outputs))
    result.operators = [copy.deepcopy(operator) for operator in graph.operators]
    for operator in result.operators:
        operator.inputs, operator.outputs = moved(operator.inputs), moved(operator.outputs)
        operator.intermediates = moved(operator.intermediates)
    result.tensors = [copy.copy(graph.tensors[index]) for index in places]
    return result


def pack(model: Any) -> bytes:
    """The model as the bytes of a file."""
    size = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
    if size > flatbuffers.Builder.MAX_BUFFER_SIZE - (1 << 26):
        raise SourceError("Its weights are past the 2 GB limit of a TFLite flatbuffer.")
    builder = flatbuffers.Builder(size + size // 64 + (1 << 20))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
