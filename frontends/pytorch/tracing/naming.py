"""Ties an exported graph to its source: the names of ports and weights, and the state dict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from irconv.core import modules, provenance
from irconv.core.errors import SourceError
from irconv.core.names import Namespace
from irconv.core.wording import listed, unknown_name
from irconv.frontends.pytorch.calls import Shape
from irconv.frontends.pytorch.loading.modules import Runnable
from irconv.frontends.pytorch.ports.outputs import Outputs, default_names
from irconv.frontends.pytorch.tensors import array, memory_key


def name_ports(model: ir.Model, shapes: Mapping[str, Shape], chosen: Sequence[str] = ()) -> None:
    """Name the ports. `shapes` has each input, in order, and `chosen` names the last outputs."""
    graph = model.graph
    if not graph.outputs:
        raise SourceError("forward returns no tensor.")
    if len(graph.inputs) != len(shapes):
        raise SourceError("The trace has other inputs than those of --input.")
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.outputs[index] = ir.node("Identity", [value], graph=graph).outputs[0]
            graph.outputs[index].type = value.type
    taken = Namespace([*shapes, *chosen])
    outputs = [*map(taken.claim, default_names(len(graph.outputs) - len(chosen))), *chosen]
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
    # The exporter's symbols, such as s77, mean nothing to a user, so none is left.
    graph.metadata_props["pkg.torch.export.ExportedProgram.range_constraints"] = "{}"
    for value in graph.outputs:
        if value.shape is not None:
            value.shape = ir.Shape([d if isinstance(d, int) else None for d in value.shape])


def share_weights(model: ir.Model, state: Mapping[str, Any]) -> None:
    """Merge tied weights into one constant, under the first of their names."""
    held = model.graph.initializers
    first: dict[object, str] = {}
    for name, tensor in state.items():
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided or not tensor.numel():
            continue
        original = first.setdefault(memory_key(tensor), name)
        if original == name or name not in held:
            continue
        if original in held:
            held[name].replace_all_uses_with(held[original], replace_graph_outputs=True)
            del held[name]
        else:
            held[name].name = original


def check_outputs(model: ir.Model, wanted: Sequence[str], outputs: Outputs) -> None:
    """Refuse an `--output-tensor` that is neither a path nor a tensor of the named graph."""
    known = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name in wanted:
        if name not in known and outputs.available:
            error = unknown_name("--output-tensor", "tensor", name, [*outputs.available, *known])
            raise error.reworded(f"{error}\nforward returns {listed(outputs.available, 20)}.")


def mark_buffers(model: ir.Model, runnable: Runnable) -> None:
    """Mark the source's buffers, so that they do not become parameters."""
    for name, _ in runnable.named_buffers():
        if name in model.graph.initializers:
            provenance.mark_buffer(model.graph.initializers[name])


def record_state(model: ir.Model, runnable: Runnable) -> None:
    """For a trainable build, mark all but the parameters, and record the whole state dict."""
    trained = dict(runnable.named_parameters())
    for name, value in model.graph.initializers.items():
        if name not in trained:
            provenance.mark_buffer(value)
    is_program = isinstance(runnable, ExportedProgram)
    state = runnable.state_dict if is_program else runnable.state_dict()
    parameters = {memory_key(tensor): tensor.requires_grad for tensor in runnable.parameters()}
    read = {name for name, value in model.graph.initializers.items() if value.uses()}
    entries: dict[str, modules.Entry] = {}
    firsts: dict[object, str] = {}
    for key, tensor in state.items():  # type: ignore[union-attr]
        if torch.is_tensor(tensor) and tensor.layout == torch.strided:
            first = firsts.setdefault(memory_key(tensor), key) if tensor.numel() else key
            is_buffer = memory_key(tensor) not in parameters
            is_frozen = not parameters.get(memory_key(tensor), True)
            contents = ir.tensor(array(tensor))
            entries[key] = modules.Entry(contents, first, is_buffer, first in read, is_frozen)
    modules.set_state(model, entries)
