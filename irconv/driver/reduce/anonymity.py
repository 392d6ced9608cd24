"""Takes what is private out of an ONNX model: its weights, its names and its notes."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from irconv.core import dtypes
from irconv.driver.reduce.excerpts import all_nodes, subgraphs

MOST_SETTINGS = 16  # elements of a constant that says how to compute, such as a shape

# Every operand of these after the first is a setting, though it may be a float.
_SET_BY_FLOATS = {"Clip", "Dropout", "OneHot", "Pad", "Pow", "Range", "Resize", "Upsample"}
_READ_INTEGER_WEIGHTS = {"DequantizeLinear", "QGemm", "QLinearConv"}
_SCOPES = ("pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy")


def random_like(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random values that keep only the sign of `x`, if it has one, and its power of two."""
    if dtypes.is_text(x.dtype):
        return np.array([f"text{i}" for i in range(x.size)], object).reshape(x.shape)
    if dtypes.is_bool(x.dtype):
        return np.asarray(rng.random(x.shape) < 0.5)
    numbers = np.real(x).astype(np.float64)
    numbers = numbers[np.isfinite(numbers)]
    if dtypes.is_integer(x.dtype):  # rounded down, so that indices stay within their table
        largest = max(np.abs(numbers).max(initial=0), 1)
        drawn = rng.integers(0, 2 ** int(np.log2(largest)), x.shape).astype(np.float64)
    else:
        size = np.abs(numbers).mean() if numbers.any() else 1
        drawn = 2 ** np.floor(np.log2(size)) * rng.uniform(0.1, 1.9, x.shape)
    signs = np.unique(np.sign(numbers[numbers != 0]))
    return np.asarray(drawn * rng.choice(signs if signs.size else [1], x.shape)).astype(x.dtype)


def with_random_weights(
    model: onnx.ModelProto, seed: int, keep_scalars: bool
) -> tuple[onnx.ModelProto, list[str]]:
    """A copy, and a description of each constant that is as it was."""
    model, rng, kept = _copy(model), np.random.default_rng(seed), []
    uses = collections.defaultdict(list)
    for node in all_nodes(model.graph.node):
        for index, name in enumerate(node.input):
            uses[name].append((node.op_type, index))
        for item in node.attribute:
            _randomise_attribute(node, item, rng)
    for tensor in model.graph.initializer:
        x = numpy_helper.to_array(tensor)
        if x.size and (_is_setting(tensor, x, uses[tensor.name]) or (keep_scalars and x.size == 1)):
            readers = dict.fromkeys(operator for operator, _ in uses[tensor.name])
            kept.append(f"{x.tolist()} for {', '.join(readers) or 'an output'}")
        else:
            tensor.CopyFrom(numpy_helper.from_array(random_like(x, rng), tensor.name))
    return model, kept


def _is_setting(tensor: TensorProto, x: np.ndarray, uses: list[tuple[str, int]]) -> bool:
    if x.size > MOST_SETTINGS or any(operator in _READ_INTEGER_WEIGHTS for operator, _ in uses):
        return False
    if tensor.data_type in (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64):
        return True
    return any(operator in _SET_BY_FLOATS and index for operator, index in uses)


def _randomise_attribute(
    node: onnx.NodeProto, item: AttributeProto, rng: np.random.Generator
) -> None:
    """Classical models and custom operators keep their weights and vocabularies in attributes."""
    if item.name.startswith("activation") or node.op_type in ("ConstantOfShape", "Upsample"):
        return
    for tensor in [item.t] if item.HasField("t") else item.tensors:
        tensor.CopyFrom(numpy_helper.from_array(random_like(numpy_helper.to_array(tensor), rng)))
    item.floats[:] = random_like(np.array(item.floats), rng).tolist()
    item.strings[:] = [f"text{i}".encode() for i in range(len(item.strings))]
    if len(item.ints) > MOST_SETTINGS:
        item.ints[:] = random_like(np.array(item.ints), rng).tolist()


def custom_attributes(model: onnx.ModelProto) -> list[tuple[int, str]]:
    """The attributes of custom operators, each with its node's number."""
    nodes = enumerate(all_nodes(model.graph.node))
    return [(number, item.name) for number, n in nodes if n.domain for item in n.attribute]


def without_attribute(model: onnx.ModelProto, number: int, name: str) -> onnx.ModelProto:
    """A copy in which the node of this number lacks the attribute."""
    model = _copy(model)
    attributes = list(all_nodes(model.graph.node))[number].attribute
    attributes.remove(next(item for item in attributes if item.name == name))
    return model


def without_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without doc strings, stack traces or other metadata but the modules' paths."""
    model = _copy(model)
    for part in _parts(model):
        part.ClearField("doc_string")
        if hasattr(part, "metadata_props"):
            scopes = [item for item in part.metadata_props if item.key in _SCOPES]
            part.ClearField("metadata_props")
            part.metadata_props.extend(scopes)
        if isinstance(part, onnx.GraphProto):
            part.name = "reduced"
            part.ClearField("quantization_annotation")
    return model


def without_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """Values and free sizes are numbered, and nodes have no names."""
    model, names, sizes = _copy(model), {"": ""}, dict[str, str]()
    for prefix, values in (("x", model.graph.input), ("w", model.graph.initializer)):
        names |= {value.name: f"{prefix}{number}" for number, value in enumerate(values)}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    for part in _parts(model):
        if isinstance(part, onnx.NodeProto):
            part.ClearField("name")
            part.ClearField("metadata_props")
            part.input[:] = list(map(renamed, part.input))
            part.output[:] = list(map(renamed, part.output))
        elif isinstance(part, onnx.ValueInfoProto | TensorProto):
            part.name = renamed(part.name)
        if isinstance(part, onnx.ValueInfoProto):
            held = part.type
            while (form := held.WhichOneof("value")) in ("sequence_type", "optional_type"):
                held = getattr(held, form).elem_type
            for dim in (dim for dim in held.tensor_type.shape.dim if dim.dim_param):
                dim.dim_param = sizes.setdefault(dim.dim_param, f"size{len(sizes)}")
    return model


def _parts(model: onnx.ModelProto) -> Iterator:
    """Every graph, node, attribute, value and tensor."""
    nodes = list(all_nodes(model.graph.node))
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for node in nodes:
        yield from (node, *node.attribute)
        yield from (item.t for item in node.attribute if item.HasField("t"))


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
