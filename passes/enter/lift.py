"""Lifts a tidy model to the opset that passes know, and starts its provenance.

onnx's own converter is not used: it changes the results of some operators, trusts declared
shapes, and gives up on the whole model at one node that it does not know.
"""

from __future__ import annotations

import collections

import onnx_ir as ir

from irconv.core import modules, provenance
from irconv.core.builder import Builder, value_names
from irconv.core.graph import OPSET, kind, walk
from irconv.core.ports import Labels
from irconv.core.rewriting import attempt
from irconv.core.shapes.inference import infer_model
from irconv.passes import refusal
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.enter.old_opsets import RESPELLINGS, REWRITES, obstacle


def lift(model: ir.Model, strict: bool = True) -> ir.Model:
    """Lift in place. If `strict`, inconsistent shapes raise a `ShapeError`."""
    Labels.of(model)
    declared = DeclaredOutputs.of(model)
    provenance.record(model)
    modules.record(model)
    opset, nodes = model.opset_imports.get("", OPSET), list(walk(model.graph))
    model.opset_imports[""] = max(opset, OPSET)
    _refuse_obstacles(nodes, opset)

    # Which rewrite a node needs depends on its form in the source, and how to do it on shapes.
    pending = [(node, rule) for node in nodes for rule in REWRITES.for_node(node, opset)]
    for node in nodes:
        node.version = None
        for respell in RESPELLINGS.for_node(node, opset):
            respell(Builder(model, node), node)
    _give_outputs_nodes(model)
    infer_model(model, strict)
    changed = [attempt(model, node, rule) for node, rule in pending if node.graph is not None]
    if declared.fill_ranks(model) or any(changed):
        infer_model(model)
    return model


def _refuse_obstacles(nodes: list[ir.Node], opset: int) -> None:
    problems = collections.defaultdict(list)
    for node in nodes:
        if problem := obstacle(node, opset):
            problems[f"{kind(node)} with {problem}"].append(provenance.node_origin(node))
    if problems:
        heading = f"These forms of opset {opset} have no equivalent in today's ONNX:"
        raise refusal.error(heading, problems, "Export the model at a newer opset.")


def _give_outputs_nodes(model: ir.Model) -> None:
    """Give each output of each graph a node of its own in that graph, as the passes expect."""
    value_names(model)
    for graph in list(model.graphs()):
        for index, value in enumerate(graph.outputs):
            producer = value.producer()
            if producer is None or producer.graph is not graph or value in graph.outputs[:index]:
                anchor = ir.node("Identity", [], outputs=[ir.Value(name=value.name)])
                graph.outputs[index] = Builder(model, anchor, graph).alias(value)
                provenance.inherit(graph.outputs[index], value)
