"""Lifts a tidy model to the opset that passes know, and starts its provenance."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder, value_names
from irconv.core.graph import OPSET, walk
from irconv.core.ports import Labels
from irconv.core.shapes import infer_model
from irconv.passes.enter.tidy import forget_shapes, gather_constants


def lift(model: ir.Model) -> ir.Model:
    """The model is used up."""
    labels = Labels.of(model)
    provenance.record(model)
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        model = _convert(model)
    model.meta["labels"] = labels
    _give_outputs_nodes(model)
    infer_model(model, strict=True)
    return model


def _convert(model: ir.Model) -> ir.Model:
    """onnx's converter works on a copy, so it gets the large weights as inputs, without data."""
    graph, count = model.graph, len(model.graph.inputs)
    old = ir.convenience.create_value_mapping(graph)
    held = {n: t for n, t in graph.initializers.tensor_items() if t.size > weights.SMALL}
    graph.inputs.extend(graph.initializers.pop(name) for name in held)
    lifted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    for value in lifted.graph.inputs[count:]:
        value.const_value = held[str(value.name)]
        lifted.graph.register_initializer(value)
    while len(lifted.graph.inputs) > count:
        lifted.graph.inputs.pop()
    gather_constants(lifted)
    forget_shapes(lifted)

    for name, value in ir.convenience.create_value_mapping(lifted.graph).items():
        if name in old:
            value.meta.update(old[name].meta)
    for node in reversed(
        list(walk(lifted.graph))
    ):  # a node that the converter added serves the next
        known = (old[v.name].producer() for v in node.outputs if v.name in old)
        if source := next(known, None) or next(iter(node.successors()), None):
            provenance.set_node_origin(node, provenance.node_origin(source))
    return lifted


def _give_outputs_nodes(model: ir.Model) -> None:
    """Passes rely on each output of each graph being made there, for that output alone."""
    value_names(model)
    for graph in list(model.graphs()):
        for index, value in enumerate(graph.outputs):
            producer = value.producer()
            if producer is None or producer.graph is not graph or value in graph.outputs[:index]:
                anchor = ir.node("Identity", [], outputs=[ir.Value(name=value.name)])
                graph.outputs[index] = Builder(model, anchor, graph).alias(value)
                provenance.inherit(graph.outputs[index], value)
