"""Turns each choice between a training tensor and an inference tensor into an If."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from irconv.core import training
from irconv.core.training import Behaviour


def build(graph: ir.Graph, choices: Mapping[ir.Node, Behaviour]) -> None:
    """Replace the choices in place. Nodes that only one side needs move into its branch."""
    places = {node: index for index, node in enumerate(graph)} if choices else {}
    for choice, behaviour in choices.items():
        (old,) = choice.outputs
        sides = [_exclusive(choice, index, places) for index in range(2)]
        off = ir.node("Constant", [], {"value": ir.tensor(np.array(False))})
        mode = ir.node("Identity", off.outputs)
        training.mark(mode, behaviour)
        bodies = {}
        for key, nodes, value in zip(("then", "else"), sides, choice.inputs, strict=True):
            graph.remove(nodes)
            end = ir.node("Identity", [value], outputs=[_like(old, f"{old.name}_{key}")])
            bodies[f"{key}_branch"] = ir.Graph([], end.outputs, nodes=[*nodes, end], name=key)
        node = ir.node("If", mode.outputs, bodies, outputs=[_like(old, str(old.name))])
        for made in (mode, node):
            made.metadata_props.update(choice.metadata_props)
        choice.prepend([off, mode, node])
        old.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        graph.remove(choice, safe=True)
        places[node] = places.pop(choice)
        for moved in (*sides[0], *sides[1]):
            del places[moved]


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape)


def _exclusive(choice: ir.Node, index: int, places: Mapping[ir.Node, int]) -> list[ir.Node]:
    """The nodes that only this input of the choice needs, in graph order."""
    found: dict[ir.Node, None] = {}
    pending: list[tuple[int, ir.Node]] = []
    seen = set()

    def visit(value: ir.Value | None) -> None:
        node = value.producer() if value else None
        if node is None or node.op_type in ("Constant", "If"):
            return
        if node in places and node not in seen:
            seen.add(node)
            heapq.heappush(pending, (-places[node], node))

    visit(choice.inputs[index])
    while pending:  # the last first, so that all readers of a node are decided before it
        _, node = heapq.heappop(pending)
        uses = [use for value in node.outputs for use in value.uses()]
        is_returned = any(value.is_graph_output() for value in node.outputs)
        if not is_returned and all(use.node in found or use == (choice, index) for use in uses):
            found[node] = None
            for value in node.inputs:
                visit(value)
    return list(reversed(found))
