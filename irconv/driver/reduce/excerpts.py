"""Models made of some of another's nodes. What the others computed for them become inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core.graph import walk
from irconv.core.ops import schemas
from irconv.driver import plugin_operators
from irconv.passes.enter.lift import lift
from irconv.verification.graph_files import LARGEST_INLINE

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Excerpt:
    """Some of a model's nodes, and the tensors that they return."""

    nodes: Sequence[onnx.NodeProto]
    outputs: Sequence[str]

    @property
    def size(self) -> int:
        """The number of nodes, with those in subgraphs."""
        return sum(1 for _ in all_nodes(self.nodes))

    def without(self, start: int, stop: int) -> Excerpt:
        """What the dropped nodes read becomes an output, so that the others all stay needed."""
        kept = [*self.nodes[:start], *self.nodes[stop:]]
        needed = {*self.outputs, *_read(self.nodes[start:stop])}
        return Excerpt(kept, [name for node in kept for name in node.output if name in needed])

    def with_fewest_outputs(self) -> Excerpt:
        """Return only the tensors that no node reads."""
        read = set(_read(self.nodes))
        return Excerpt(self.nodes, [name for name in self.outputs if name not in read])

    def bodies(self) -> Iterator[Excerpt]:
        """Each branch and loop body as a model of its own."""
        for graph in (graph for node in self.nodes for graph in subgraphs(node)):
            made = {name for node in graph.node for name in node.output}
            if outputs := [value.name for value in graph.output if value.name in made]:
                yield Excerpt(list(graph.node), list(dict.fromkeys(outputs)))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The node's branches or its loop body."""
    return [item.g for item in node.attribute if item.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _read(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return list(dict.fromkeys(name for node in all_nodes(nodes) for name in node.input if name))


class Original:
    """A tidy model, in which no two values share a name. Its weights stay in a file in `folder`."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        path = folder / "original.onnx"
        ir.save(model, path, external_data="weights.data", size_threshold_bytes=LARGEST_INLINE)
        self._proto = onnx.load(path, load_external_data=False)
        graph = self._proto.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._declared = {info.name: info for info in (*graph.value_info, *graph.output)}
        self._types = _types(model)
        self.input_names = [value.name for value in graph.input]
        self.whole = Excerpt(list(graph.node), [value.name for value in graph.output])

    def inputs(self, excerpt: Excerpt) -> list[str]:
        """The tensors that the excerpt reads but does not compute."""
        if excerpt is self.whole:
            return self.input_names
        nodes = list(all_nodes(excerpt.nodes))
        own = {name for node in nodes for name in node.output}
        own |= {value.name for node in nodes for graph in subgraphs(node) for value in graph.input}
        read = _read(excerpt.nodes)
        return [name for name in read if name not in own and name not in self._constants]

    def model(self, excerpt: Excerpt, feed: Feed | None = None) -> onnx.ModelProto:
        """`feed` tells the types that inference does not."""
        made = [name for node in excerpt.nodes for name in node.output]
        used = dict.fromkeys([*_read(excerpt.nodes), *excerpt.outputs])
        inner = (set(made) - set(excerpt.outputs)) & set(self._declared)
        graph = onnx.helper.make_graph(
            excerpt.nodes,
            "reduced",
            [self._port(name, (feed or {}).get(name)) for name in self.inputs(excerpt)],
            [self._port(name, None) for name in excerpt.outputs],
            [self._constants[name] for name in used if name in self._constants],
            value_info=[self._declared[name] for name in made if name in inner],
        )
        domains = {"", *(node.domain for node in all_nodes(excerpt.nodes))}
        opsets = [item for item in self._proto.opset_import if item.domain in domains]
        return onnx.ModelProto(ir_version=self._proto.ir_version, opset_import=opsets, graph=graph)

    def _port(self, name: str, seen: np.ndarray | None) -> onnx.ValueInfoProto:
        known = self._types.get(name, onnx.TypeProto())
        if isinstance(seen, np.ndarray) and not known.tensor_type.HasField("shape"):
            element = onnx.helper.np_dtype_to_tensor_dtype(seen.dtype)
            known = onnx.helper.make_tensor_type_proto(element, seen.shape)
        return onnx.ValueInfoProto(name=name, type=known if known.ByteSize() else None)


def _types(model: ir.Model) -> dict[str, onnx.TypeProto]:
    """This changes the model. Formulas of free sizes become words."""
    with contextlib.suppress(Exception):  # it may be the failure itself; what was inferred holds
        plugin_operators.expand(lift(model, strict=False))
    values = [value for graph in model.graphs() for value in graph.inputs]
    values += [value for node in walk(model.graph) for value in node.outputs]
    values += model.graph.initializers.values()
    types = {str(value.name): schemas.type_proto(value) for value in values}
    words: dict[str, str] = {}
    for dim in (dim for known in types.values() for dim in known.tensor_type.shape.dim):
        if dim.dim_param and not (dim.dim_param.isidentifier() and dim.dim_param[0] != "_"):
            dim.dim_param = words.setdefault(dim.dim_param, f"size{len(words)}")
    return types
