"""Gives an exported graph the source's names, for its ports and for shared weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from irconv.core import provenance
from irconv.core.errors import SourceError
from irconv.core.names import Namespace
from irconv.frontends.pytorch.calls import Shape


def name_ports(model: ir.Model, shapes: Mapping[str, Shape]) -> None:
    """`shapes` has an entry for each of the graph's inputs, in their order."""
    graph = model.graph
    if not graph.outputs:
        raise SourceError("forward returns no tensor.")
    if len(graph.inputs) != len(shapes):
        raise SourceError("forward must take each tensor as a parameter of its own.")
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.outputs[index] = ir.node("Identity", [value], graph=graph).outputs[0]
            graph.outputs[index].type = value.type
    count, taken = len(graph.outputs), Namespace(shapes)
    outputs = [taken.claim("output" if count == 1 else f"output_{i}") for i in range(count)]
    ports = dict(zip((*graph.inputs, *graph.outputs), (*shapes, *outputs), strict=True))

    values = ir.convenience.create_value_mapping(graph)
    taken = Namespace([*values, *ports.values()])
    for name in ports.values():
        if name in values and values[name] not in ports:
            values[name].name = taken.claim(name)
    for value, name in ports.items():
        value.name = name
    for value, shape in zip(graph.inputs, shapes.values(), strict=True):
        value.shape = ir.Shape(shape)
    for value in graph.outputs:  # the exporter's own words for free sizes mean nothing to a user
        if value.shape is not None:
            value.shape = ir.Shape([d if isinstance(d, int) else None for d in value.shape])


def share_weights(model: ir.Model, state: Mapping[str, Any]) -> None:
    """A tensor that several modules hold becomes one constant, under its first name."""
    held = model.graph.initializers
    first: dict[object, str] = {}
    for name, tensor in state.items():
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided or not tensor.numel():
            continue
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        original = first.setdefault(place, name)
        if original == name or name not in held:
            continue
        if original in held:
            held[name].replace_all_uses_with(held[original], replace_graph_outputs=True)
            del held[name]
        else:
            held[name].name = original


def mark_buffers(model: ir.Model, parameters: Collection[str]) -> None:
    """Mark the constants that the source never trains."""
    for name, value in model.graph.initializers.items():
        if name not in parameters:
            provenance.mark_buffer(value)


def add_idle_inputs(model: ir.Model, settings: Mapping[str, Any]) -> None:
    """The export has used up the Python values of --fix, but the build still looks for them."""
    held = model.graph.initializers
    for name, setting in settings.items():
        if name not in held:
            element = ir.DataType.from_numpy(np.asarray(setting).dtype)
            model.graph.inputs.append(ir.Value(name=name, type=ir.TensorType(element)))
