"""Applies rewrite rules, each of which replaces one node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from irconv.core import axes, provenance
from irconv.core.builder import Builder, value_names
from irconv.core.graph import (
    is_constant,
    is_ranked,
    is_used,
    kind,
    present,
    required,
    subgraphs,
    transpose_perm,
    walk,
)
from irconv.core.shapes.inference import disconnect, merge

SPARE_SWEEPS = 100  # allowed to `Rules.apply`, beyond one for each node

Results = ir.Value | Sequence[ir.Value | None]
# Gives the values that take the place of the node's outputs, or None to leave the node.
Rule = Callable[[Builder, ir.Node], Results | None]


class Rules:
    """Rules by operator, tried in the order of their definition on nodes whose ranks are known."""

    def __init__(self) -> None:
        self._rules: dict[str, list[Rule]] = {}

    def on(self, *operators: str) -> Callable[[Rule], Rule]:
        """Register the decorated function as a rule for these operators."""

        def register(rule: Rule) -> Rule:
            for operator in operators:
                self._rules.setdefault(operator, []).append(rule)
            return rule

        return register

    def apply(self, model: ir.Model) -> bool:
        """Rewrite until no rule matches, and return whether any did.

        Raises a `RuntimeError` that names the rules, if they keep matching their own results.
        """
        if not self._sweep(model):
            return False
        most = SPARE_SWEEPS + sum(1 for _ in walk(model.graph))  # a change may move a node a sweep
        for _ in range(most):
            if not (applied := self._sweep(model)):
                return True
            if len(applied) > 10 * most:  # the rules multiply nodes
                break
        names = sorted({getattr(rule, "func", rule).__name__ for rule in applied})
        raise RuntimeError(f"The rewrite rules do not settle. Still matching: {', '.join(names)}.")

    def _sweep(self, model: ir.Model) -> list[Rule]:
        """Apply the first rule that matches to each node, and return those that were applied."""
        applied = []
        for node in walk(model.graph):
            if (rules := self._rules.get(kind(node))) and is_ranked(node):
                applied.append(next((rule for rule in rules if attempt(model, node, rule)), None))
        return [rule for rule in applied if rule]


def attempt(model: ir.Model, node: ir.Node, rule: Rule) -> bool:
    """Apply the rule if it matches, and remove any nodes that it built but did not use."""
    b = Builder(model, node)
    results = rule(b, node)
    if results is not None:
        replace(b, node, results)
    prune(model, b.created)
    return results is not None


def replace(b: Builder, node: ir.Node, results: Results) -> None:
    """Replace the node's outputs by `results`, and remove the nodes that become dead."""
    news = [results] if isinstance(results, ir.Value) else list(results)
    fresh = set(b.created)
    for index, old in enumerate(node.outputs):
        if is_used(old):
            new = news[index]
            assert new is not None, f"a rule dropped output {index} of {kind(node)}"
            substitute(b, old, new, rename=new.producer() in fresh)
            fresh.discard(new.producer())
    prune(b.model, [node])


def substitute(b: Builder, old: ir.Value, new: ir.Value, rename: bool = False) -> None:
    """Replace `old` by `new`. That takes over the name if `rename`, or for a graph output."""
    b.adopt(new)
    if not is_constant(new):
        provenance.inherit(new, old)
        if new.producer() is not None:
            merge(new, old)
    for node, index in old.uses():
        node.replace_input_with(index, new)
    if old.is_graph_output():
        if new.producer() is None or new.is_graph_output() or new.graph is not old.graph:
            new = b.alias(new)
            provenance.inherit(new, old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        rename = True
    if rename:
        name, old.name = old.name, value_names(b.model).claim("replaced")
        new.name = name


def prune(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    """Remove the dead nodes among `nodes`, and those that become dead as a result."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        _keep_transposed_sources(node)
        inner = [child for body in subgraphs(node) for child in walk(body)]
        read = [value for dead in (node, *inner) for value in present(dead)]
        for dead in (node, *inner):
            disconnect(dead)
        node.graph.remove(node)
        for value in read:
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not is_used(value):
                del model.graph.initializers[str(value.name)]


def _keep_transposed_sources(node: ir.Node) -> None:
    """Record that a dropped Transpose's result can be found in its input."""
    if kind(node) == "Transpose" and node.inputs and required(node).shape is not None:
        provenance.inherit(required(node), node.outputs[0], axes.inverse(transpose_perm(node)))


def inline(b: Builder, body: ir.Graph, inputs: Sequence[ir.Value | None] = ()) -> list[ir.Value]:
    """Build a copy of a subgraph on other inputs, and give its outputs."""
    return _copy(b, body, dict(zip(body.inputs, inputs, strict=True)))


def _copy(b: Builder, body: ir.Graph, given: Mapping[ir.Value, Any]) -> list[ir.Value]:
    copies = dict(given)

    def copy_of(graph: ir.Graph) -> ir.Graph:
        def build(inner: Builder, *inputs: ir.Value) -> list[ir.Value]:
            return _copy(inner, graph, copies | dict(zip(graph.inputs, inputs, strict=True)))

        blank = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in graph.inputs]
        return b.subgraph(blank, build)

    for node in body:
        graphs = {
            name: copy_of(item.value)
            for name, item in node.attributes.items()
            if item.type == ir.AttributeType.GRAPH
        }
        inputs = [value and copies.get(value, value) for value in node.inputs]
        results = b.multi_like(node, len(node.outputs), *inputs, **graphs)
        for old, new in zip(node.outputs, results, strict=True):
            provenance.inherit(new, old)
            copies[old] = new
    return [copies.get(value, value) for value in body.outputs]
