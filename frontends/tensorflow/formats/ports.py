"""Cuts a graph to the inputs and outputs that the user named, or to the obvious ones."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from irconv.core.errors import SourceError, UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.specs import InputSpec, fixed_contents, parse_input
from irconv.core.wording import unknown_name
from irconv.frontends.tensorflow.body import (
    Body,
    become,
    become_constant,
    become_placeholder,
    node_name,
    short,
)
from irconv.frontends.tensorflow.formats import port_hints
from irconv.frontends.tensorflow.formats.loading import StoredModel
from irconv.frontends.tensorflow.graph import branches, folding, functions
from irconv.frontends.tensorflow.to_onnx import conversion


@dataclass
class PortChoice:
    """The ports that were chosen for a graph, with their shapes and fixed values."""

    inputs: dict[str, str]  # tensors, by the names of their ports
    outputs: dict[str, str]
    fixed: dict[str, np.ndarray] = field(default_factory=dict)  # the fields below: by tensor
    shapes: dict[str, list[int | str | None]] = field(default_factory=dict)  # from --input
    own_shapes: dict[str, list[int | None]] = field(default_factory=dict)  # as stored
    specs: dict[str, tf.TensorSpec] = field(default_factory=dict)
    reshapes: bool = False  # whether a shape that was asked for overrules the graph's


def choose(body: Body, stored: StoredModel, reading: Reading) -> PortChoice:
    """Choose the ports, and cut the body down to the nodes between them."""
    signature = stored.signature
    tensors = _tensors(body) | checked_tensors(signature.outputs | signature.inputs, body)
    asked = [parse_input(text, tensors) for text in reading.inputs]
    for flag, names in (("--output-tensor", reading.output_tensors), ("--fix", reading.fix)):
        for name in names:
            if name not in tensors:
                raise unknown_name(flag, "tensor", name, dict.fromkeys(map(short, tensors)))
    named = [tensors[name] for name in (*(spec.name for spec in asked), *reading.fix)]
    for tensor, count in collections.Counter(named).items():
        if count > 1:
            raise UsageError(f"{short(tensor)!r} is named more than once in --input and --fix.")

    outputs = {short(n): signature.outputs.get(n, tensors[n]) for n in reading.output_tensors}
    outputs = outputs or signature.outputs or port_hints.obvious_outputs(body)
    choice = PortChoice({short(spec.name): tensors[spec.name] for spec in asked}, outputs)
    order = [f"{node.name}:0" for node in body.find("Placeholder", "PlaceholderWithDefault")]
    choice.specs = _specs(body, [*named, *order])
    for spec in asked:
        _apply(spec, tensors[spec.name], choice)
    for name, given in reading.fix.items():
        choice.fixed[tensors[name]] = _contents(name, given, choice.specs[tensors[name]])
    served = {tensor: name for name, tensor in signature.inputs.items()}

    stand_ins = cut(body, choice)
    for tensor, contents in choice.fixed.items():
        become_constant(body.nodes[node_name(stand_ins[tensor])], contents)
    body.inputs = [stand_ins[tensor] for tensor in choice.inputs.values()]
    _take_defaults(body, choice, {} if asked else served)
    port_hints.refuse_pipelines(body)
    conversion.refuse_unknown(body)
    if not reading.trust:
        functions.refuse_untrusted(body, body.nodes.values())
    branches.take_constant_branches(body)

    read = body.upstream(body.outputs)
    rest = [t for t in dict.fromkeys([*served, *order]) if t not in body.inputs]
    rest = [t for t in rest if node_name(t) in read and read[node_name(t)].op == "Placeholder"]
    port_hints.check_inputs(body, {served.get(t, short(t)): t for t in rest}, are_named=bool(asked))
    choice.inputs |= {served.get(tensor, short(tensor)): tensor for tensor in rest}
    body.inputs += rest
    choice.outputs = conversion.rename_clashes(choice.outputs, choice.inputs)
    for name, tensor in choice.inputs.items():
        if choice.specs[tensor].shape.rank is None:
            raise UsageError(
                f"The graph does not tell the shape of the input {name!r}.\n"
                f"Give it in the form --input {name}:Nx224x224x3, where a word stays free."
            )
    return choice


def _tensors(body: Body) -> dict[str, str]:
    """Map every spelling of a tensor's name (`x`, `x:0`) to its full name."""
    found: dict[str, str] = {}
    for name, node in body.nodes.items():
        count = functions.result_count(node, body.library)
        found |= {f"{name}:{index}": f"{name}:{index}" for index in range(count)}
        if count:
            found[name] = f"{name}:0"
    return found


def checked_tensors(ports: dict[str, str], body: Body) -> dict[str, str]:
    """Return a signature's ports after checking that the graph has each tensor."""
    for name, tensor in ports.items():
        if node_name(tensor) not in body.nodes:
            raise SourceError(f"The signature's {name!r} is not a dense tensor of the graph.")
    return ports


def _specs(body: Body, tensors: list[str]) -> dict[str, tf.TensorSpec]:
    found = {}
    for tensor in tensors:
        if (node := body.nodes[node_name(tensor)]).op.startswith("Placeholder"):
            found[tensor] = tf.TensorSpec(node.attr["shape"].shape, node.attr["dtype"].type)
    if inner := [tensor for tensor in tensors if tensor not in found]:
        conversion.refuse_unknown(body, body.upstream(inner).values())
        graph = folding.data_flow(body, inner)
        for result in map(graph.get_tensor_by_name, inner):
            found[result.name] = tf.TensorSpec(result.shape, result.dtype.base_dtype)
    return found


def _apply(spec: InputSpec, tensor: str, choice: PortChoice) -> None:
    own, flag = choice.specs[tensor], f"--input {spec.name}"
    if spec.dtype and (wanted := spec.dtype.numpy().name) != own.dtype.name:
        raise UsageError(f"{flag}: got {wanted}, expected {own.dtype.name}.")
    if spec.shape is None:
        return
    if own.shape.rank not in (None, len(spec.shape)):
        raise UsageError(
            f"{flag}: got {len(spec.shape)} axes, expected {own.shape.rank} as in {own.shape}.\n"
            "If a word holds an x, separate the sizes with commas."
        )
    shape = tf.TensorShape([size if isinstance(size, int) else None for size in spec.shape])
    choice.own_shapes[tensor] = own.shape.as_list() if own.shape.rank else []
    choice.reshapes |= not shape.is_subtype_of(own.shape)
    choice.shapes[tensor], choice.specs[tensor] = spec.shape, tf.TensorSpec(shape, own.dtype)


def _contents(name: str, given: object, spec: tf.TensorSpec) -> np.ndarray:
    is_number = spec.dtype.is_numeric or spec.dtype.is_bool
    dtype = ir.DataType.from_numpy(np.dtype(spec.dtype.as_numpy_dtype)) if is_number else None
    shape = None if spec.shape.rank is None else ir.Shape(spec.shape.as_list())
    element = None if dtype is None else ir.TensorType(dtype)
    return fixed_contents(given, ir.Value(name=name, type=element, shape=shape))


def cut(body: Body, choice: PortChoice) -> dict[str, str]:
    """Replace inputs and fixed tensors by placeholders, and return the placeholder for each."""
    stand_ins = {}
    for tensor in (*choice.inputs.values(), *choice.fixed):
        node, spec = body.nodes[node_name(tensor)], choice.specs[tensor]
        if functions.result_count(node, body.library) > 1:
            node = body.add(node.name)
        shape = choice.fixed[tensor].shape if tensor in choice.fixed else spec.shape
        become_placeholder(node, spec.dtype.as_datatype_enum, shape)
        stand_ins[tensor] = f"{node.name}:0"
    body.inputs, body.outputs = list(stand_ins.values()), list(choice.outputs.values())
    body.redirect(stand_ins)
    body.prune()
    if choice.reshapes:
        functions.forget_shapes(body)
    return stand_ins


def _take_defaults(body: Body, choice: PortChoice, served: Mapping[str, str]) -> None:
    """Use each placeholder's default, unless it is served or the default means training."""
    for node in body.find("PlaceholderWithDefault"):
        tensor, dtype = f"{node.name}:0", node.attr["dtype"].type
        setting, default = port_hints.inference_value(body, tensor), body.constant(node.input[0])
        if tensor in served or (setting is not None and default is not None and default != setting):
            become_placeholder(node, dtype, choice.specs[tensor].shape)
        else:
            become(node, "Identity", list(node.input), T=dtype)
    body.prune()


def zero(placeholder: NodeDef) -> None:
    """Turn a placeholder into a constant of zeros, with 1 for each free size."""
    shape, dtype = tf.TensorShape(placeholder.attr["shape"].shape), placeholder.attr["dtype"].type
    sizes = [] if shape.rank is None else [size or 1 for size in shape]
    blank = b"" if dtype == tf.string else 0
    become_constant(placeholder, np.full(sizes, blank, tf.as_dtype(dtype).as_numpy_dtype), dtype)
