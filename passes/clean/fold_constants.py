"""Compute what depends on no input.

    s = Shape(x: [2, 3]); y = Mul(s, 4)     ->  y = [8, 12]
    y = If(true) {a} else {b}               ->  y = a

Each node is inferred again just before, so a constant sharpens the shapes that follow it.
Large constants are folded only within a budget of memory and time. The rest is left to run time.
"""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from irconv.core import folding
from irconv.core.builder import Builder, known_sizes
from irconv.core.graph import attribute, kind, scalar, subgraphs
from irconv.core.rewriting import attempt, inline, replace
from irconv.core.shapes.inference import infer_node
from irconv.core.shapes.symbols import ShapeError
from irconv.passes.registry import Goal, Position, graph_pass


@graph_pass("fold-constants", "Compute what depends on no input", position=Position.ANYWHERE)
def run(model: ir.Model, goal: Goal) -> bool:
    return _fold_graph(model, model.graph)


def _fold_graph(model: ir.Model, graph: ir.Graph) -> bool:
    changed = False
    for node in graph:
        try_infer(model, node)
        if kind(node) == "If" and scalar(node.inputs[0]) is not None:
            changed |= _take_branch(model, node)
        elif bodies := subgraphs(node):
            if [body for body in bodies if _fold_graph(model, body)]:
                try_infer(model, node)
                changed = True
        elif not (kind(node) == "Identity" and node.outputs[0].is_graph_output()):
            budget = folding.Budget.of(model.graph)
            results = budget.fold(node, model.opset_imports[""]) or known_sizes(node)
            if results is not None:
                replace(Builder(model, node), node, results)
                changed = True
    return changed


def try_infer(model: ir.Model, node: ir.Node) -> None:
    """Infer the shapes of a node. An error is ignored: its branch may never run."""
    with contextlib.suppress(ShapeError):
        infer_node(model, node)


def _take_branch(model: ir.Model, node: ir.Node) -> bool:
    branch = attribute(node, "then_branch" if scalar(node.inputs[0]) else "else_branch")
    _fold_graph(model, branch)
    return attempt(model, node, lambda b, node: inline(b, branch))
