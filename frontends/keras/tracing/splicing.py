"""Moves the nodes of a traced function into the model, and builds its Ifs on the mode."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx import version_converter

from irconv.core.builder import value_names
from irconv.core.graph import OPSET, array, subgraphs, walk
from irconv.core.shapes.inference import infer_node
from irconv.core.shapes.symbols import ShapeError
from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import LayerBuilder


def lift_opset(traced: ir.Model) -> ir.Model:
    """Convert the model from tf2onnx's opset to irconv's."""
    if traced.opset_imports[""] == OPSET:
        return traced
    proto = version_converter.convert_version(ir.to_proto(traced), OPSET)
    return ir.serde.deserialize_model(proto)


class Splice:
    """Moves a traced graph's nodes into the model, each as soon as its inputs are fed."""

    def __init__(
        self, b: LayerBuilder, traced: ir.Model, variable_of: Callable[[ir.Value], Any]
    ) -> None:
        """`variable_of` gives the model's variable for an initializer, or None."""
        self._b, self._graph, self._fed = b, traced.graph, 0
        self._known: dict[ir.Value, ir.Value] = {}
        for value in self._graph.initializers.values():
            if (variable := variable_of(value)) is not None:
                self._known[value] = b.weight(variable)
            else:
                self._known[value] = b.constant(array(value))
                self._known[value].name = f"{b.origin.name}/constant"
        self._outputs = list(self._graph.outputs)
        self._graph.outputs.clear()
        self._rename()
        # By the number of inputs that they wait for.
        self._waiting: dict[int, list[ir.Node]] = defaultdict(list)
        needs = {value: count for count, value in enumerate(self._graph.inputs, start=1)}
        for node in self._graph:
            read = (x for inner in with_inner(node) for x in inner.inputs)
            count = max((needs.get(x, 0) for x in read if x is not None), default=0)
            needs |= dict.fromkeys(node.outputs, count)
            self._waiting[count].append(node)
        self._order = {node: index for index, node in enumerate(self._graph)}
        b.model.opset_imports.update(traced.opset_imports | b.model.opset_imports)

    def outputs_at(self, places: Sequence[int]) -> list[ir.Value]:
        """The outputs at these positions. Their inputs must have been fed."""
        values = (self._known.get(self._outputs[i], self._outputs[i]) for i in places)
        return [self._b.alias(value) if value.producer() is None else value for value in values]

    def feed(self, values: Sequence[ir.Value]) -> None:
        """Supply the next inputs, and move the nodes that were waiting for them."""
        b, first = self._b, self._fed
        self._fed += len(values)
        self._known |= zip(self._graph.inputs[first : self._fed], values, strict=True)
        ready = [node for n in range(first, self._fed + 1) for node in self._waiting.pop(n, ())]
        for node in sorted(ready, key=self._order.__getitem__):
            for inner in with_inner(node):
                for index, operand in enumerate(inner.inputs):
                    if operand in self._known:
                        inner.replace_input_with(index, b.adopt(self._known[operand]))
            self._graph.remove(node)
            b.graph.append(node)
            with contextlib.suppress(ShapeError):
                infer_node(b.model, node)

    def _rename(self) -> None:
        names, prefix = value_names(self._b.model), self._b.origin.name
        for node in walk(self._graph):
            node.doc_string = None
            node.version, node.name = None, names.claim(f"{prefix}/{node.op_type}")
            for index, value in enumerate(node.outputs):
                value.name = value.name and (names.claim(node.name) if index else node.name)
                value.shape = None  # its symbols mean nothing here
        for body in self._graph.subgraphs():
            for value in (*body.inputs, *body.initializers.values()):
                value.name = names.claim(f"{prefix}/state")


def with_inner(node: ir.Node) -> list[ir.Node]:
    """The node and all nodes in its subgraphs."""
    return [node, *(inner for graph in subgraphs(node) for inner in walk(graph))]


def branch_on_mode(
    b: LayerBuilder, training: Sequence[ir.Value], inference: Sequence[ir.Value]
) -> list[ir.Value]:
    """Add an If on the training mode. Its branches stay empty until `fill_branches`."""
    mode = b.marked(b.constant(False), Kind.MODE)
    branches = {
        "then_branch": b.subgraph([], lambda _: training),
        "else_branch": b.subgraph([], lambda _: inference),
    }
    results = b.multi("If", len(training), mode, **branches)
    b.mode_ifs.append((b.created[-1], f"{b.origin.name}/" if b.origin.scope else ""))
    return results


def fill_branches(b: LayerBuilder) -> None:
    """Move the nodes that only one branch of a mode If needs into that branch."""
    for choice, layer in b.mode_ifs:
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
