"""Code that differs in training, as an If on the mode."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import LayerBuilder
from irconv.frontends.keras.tracing.splicing import with_inner


def choose(
    b: LayerBuilder, training: Sequence[ir.Value], inference: Sequence[ir.Value]
) -> list[ir.Value]:
    """The branches only hand these values on, until `fill_branches`."""
    mode = b.marked(b.constant(False), Kind.MODE)
    branches = {
        "then_branch": b.subgraph([], lambda _: training),
        "else_branch": b.subgraph([], lambda _: inference),
    }
    results = b.multi("If", len(training), mode, **branches)
    b.choices.append((b.created[-1], f"{b.origin.name}/" if b.origin.scope else ""))
    return results


def fill_branches(b: LayerBuilder) -> None:
    """Move into each branch the nodes of its layer that only it needs."""
    for choice, layer in b.choices:
        own = [node for node in b.graph if str(node.name).startswith(layer)]
        for branch in (item.value for item in choice.attributes.values()):
            inside = set(branch)
            for node in reversed(own):
                readers = {reader for y in node.outputs for reader in y.consumers()}
                is_output = any(y.is_graph_output() for y in node.outputs)
                if readers and readers <= inside and node.graph is b.graph and not is_output:
                    b.graph.remove(node)
                    branch.insert_before(branch[0], node)
                    inside.update(with_inner(node))
