"""Normalises a model within its own opset. The result is the reference for verification."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core.errors import SourceError
from irconv.core.graph import OPSET, kind, walk
from irconv.core.names import Namespace
from irconv.passes.enter.declared import DeclaredOutputs, input_size_names, size_name
from irconv.passes.enter.inlining import inline_functions

_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": np.bytes_}


def tidy(model: ir.Model) -> None:
    """Inline functions, sort, make every constant an initializer and forget declared shapes."""
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer was an input
    DeclaredOutputs.of(model)
    _drop_absent_outputs(model)
    inline_functions(model)
    model.graph.sort()
    _state_used_domains(model)
    _gather_constants(model, _make_names_unique(model.graph))
    _name_nodes(model.graph)
    _name_free_sizes(model)
    _forget_shapes(model.graph)


def _drop_absent_outputs(model: ir.Model) -> None:
    """Drop trailing outputs without a name, since their number can change what a node does."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            while kind(node) not in ("If", "Loop", "Scan", "Split") and not node.outputs[-1].name:
                node.resize_outputs(len(node.outputs) - 1)


def _state_used_domains(model: ir.Model) -> None:
    stated = {"": OPSET} | model.opset_imports
    used = dict.fromkeys(["", *(node.domain for node in walk(model.graph))])
    model.opset_imports.clear()
    model.opset_imports.update({domain: stated.get(domain, 1) for domain in used})


def _make_names_unique(main: ir.Graph) -> Namespace:
    """Rename duplicates across all graphs. The first keeps its name, the main graph's first."""
    values = dict.fromkeys(
        value
        for graph in (main, *main.subgraphs())
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(value for node in graph for value in node.outputs),
        )
    )
    names, seen = Namespace(value.name for value in values if value.name), set()
    for value in values:
        if not value.name or value.name in seen:
            value.name = names.claim(value.name or "unused")
        seen.add(value.name)
    return names


def _gather_constants(model: ir.Model, names: Namespace) -> None:
    """Make every constant an initializer of the main graph, and none of them an input."""
    main, found = model.graph, {}
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)
    for graph in list(main.subgraphs()):
        for value in list(graph.initializers.values()):
            if value.is_graph_input():
                graph.inputs.remove(value)
            found[value] = graph.initializers.pop(str(value.name)).const_value
    for node in list(walk(main)):
        if kind(node) == "Constant" and node.graph is not None:
            found[node.outputs[0]] = _tensor_of(node)
            node.graph.remove(node)
    for old, tensor in found.items():
        new = ir.Value(name=old.name, const_value=tensor)
        main.register_initializer(new)
        for reader, index in old.uses():
            reader.replace_input_with(index, new)
        for graph in model.graphs() if old.is_graph_output() else ():
            for index in [i for i, value in enumerate(graph.outputs) if value is old]:
                graph.outputs[index] = new if graph is main else _alias(new, graph, names)
    for value in main.initializers.values():
        assert value.const_value is not None
        value.type = ir.TensorType(value.const_value.dtype)
        value.shape = ir.Shape(value.const_value.shape.numpy())


def _tensor_of(constant: ir.Node) -> ir.TensorProtocol:
    if len(constant.attributes) != 1:
        raise SourceError(f"The Constant {constant.outputs[0].name!r} must have one value.")
    ((name, item),) = constant.attributes.items()
    if name == "value":
        return item.value
    element = _CONSTANT_DTYPES[name.removeprefix("value_").removesuffix("s")]
    contents = np.array(item.value, element)
    return ir.StringTensor(contents) if element is np.bytes_ else ir.tensor(contents)


def _alias(value: ir.Value, graph: ir.Graph, names: Namespace) -> ir.Value:
    """Add an Identity, since a subgraph cannot return an outer value directly."""
    result = ir.Value(name=names.claim(str(value.name)), type=value.type)
    ir.node("Identity", [value], outputs=[result], graph=graph)
    return result


def _name_nodes(graph: ir.Graph) -> None:
    """Give every node a unique name. Provenance takes the prefix `node_` to mean made up."""
    names = Namespace()
    for node in walk(graph):
        node.name = names.claim(node.name or f"node_{node.op_type}")


def _name_free_sizes(model: ir.Model) -> None:
    """Give every free size of the inputs an identifier, the same one only where the source does."""
    known = input_size_names(model)
    names = Namespace(known.values())
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                dim
                if isinstance(dim, int) and dim >= 0
                else known.get(size_name(dim) or "") or names.claim(f"d{axis}" if axis else "N")
                for axis, dim in enumerate(value.shape)
            )


def _forget_shapes(graph: ir.Graph) -> None:
    """Declared shapes go stale when a file is edited. Only unknown operators keep theirs."""
    for node in walk(graph):
        if node.domain == "com.microsoft" or onnx.defs.has(node.op_type, node.domain):
            for value in node.outputs:
                value.shape = None
        if kind(node) in ("Loop", "Scan"):
            counters = 2 if kind(node) == "Loop" else 0  # scalars, or vectors of one element
            for value in node.attributes["body"].value.inputs[counters:]:
                value.shape = None
