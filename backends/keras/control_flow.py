"""If and Loop as layers around nested models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.keras import models, snippets
from irconv.backends.keras.computed import shape_of
from irconv.backends.keras.printer import Printer, dtype_name, lowering
from irconv.backends.printer.calls import call
from irconv.core import blocks, weights
from irconv.core.graph import captures, is_tensor, made_by, subgraphs
from irconv.core.ops.support import limit
from irconv.core.training import Kind

_MOST_TRIPS = 2**31 - 1  # the most that every Keras back end can count


@limit("a subgraph with a port of unknown rank")
def _UNRANKED_PORTS(node: ir.Node) -> bool:
    ports = [*node.outputs, *(v for g in subgraphs(node) for v in (*g.inputs, *g.outputs))]
    return not all(map(is_tensor, ports))


def _model(p: Printer, wanted: str, graph: ir.Graph, inputs: Sequence[ir.Value]) -> str:
    name = p.script.definitions.claim(wanted)
    models.function(p.script, name, blocks.of_body(graph).items, inputs, graph.outputs)
    return f"{name}()"


def _bind(p: Printer, node: ir.Node, name: str, nested: Sequence[str], *arguments: str) -> None:
    p.script.helpers[snippets.NESTED] = None
    p.script.classes[name] = snippets.CONTROL_FLOW[name]
    results = [f"({shape_of(value)}, {dtype_name(value)})" for value in node.outputs]
    layer = call(name, *results, models=f"[{', '.join(nested)}]")
    p.bind(node.outputs, call(layer, *arguments), may_inline=False)


@lowering("If", unless=[_UNRANKED_PORTS], outputs=None)
def branch(
    p: Printer, node: ir.Node, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> None:
    read = [*captures(then_branch), *captures(else_branch), *p.script.ties.hoisted([node])]
    if made_by(condition, Kind.MODE):
        inputs = list(dict.fromkeys(read)) or p.inputs[:1]
        bodies = {"in_training": then_branch, "in_inference": else_branch}
        nested = [_model(p, name, body, inputs) for name, body in bodies.items()]
        _bind(p, node, "IfTraining", nested, f"[{', '.join([p[value] for value in inputs])}]")
        return
    inputs = list(dict.fromkeys([condition, *read]))
    nested = [_model(p, "if_true", then_branch, inputs), _model(p, "if_false", else_branch, inputs)]
    _bind(p, node, "If", nested, *[p[value] for value in inputs])


@lowering("Loop", unless=[_UNRANKED_PORTS], outputs=None)
def loop(
    p: Printer,
    node: ir.Node,
    trips: ir.Value | None,
    condition: ir.Value | None = None,
    *initial: ir.Value,
    body: ir.Graph,
) -> None:
    p.script.is_eager = True
    fixed = [*captures(body), *p.script.ties.hoisted(body)]
    step = _model(p, "step", body, [*body.inputs, *fixed])
    trips = trips or weights.from_array(np.array(_MOST_TRIPS))
    condition = condition or weights.from_array(np.array(True))
    lists = (f"[{', '.join([p[value] for value in values])}]" for values in (initial, fixed))
    p.script.classes["Loop"] = snippets.LOOP
    name = "Loop" if p.script.training is None else "TrainableLoop"
    _bind(p, node, name, [step], p[trips], p[condition], *lists)
