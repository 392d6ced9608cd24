"""A model as a graph without names, in which constants are settings of the nodes that read them."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import attribute, is_constant, kind, operand, required
from irconv.core.ops import schemas

SHOWN = 8  # elements of a constant that is spelled out
INPUT, OUTPUT = "input", "output"
COMMUTATIVE = {"Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"}
# Attributes whose default, in each element, the schemas cannot state.
_USUAL = {"dilations": 1, "output_padding": 0, "pads": 0, "strides": 1}


@dataclass(frozen=True)
class Setting:
    """An attribute or a constant operand. Equal ones have the same contents."""

    form: str  # an attribute's value, or a tensor's dtype and shape
    digest: bytes = b""
    tensor: ir.TensorProtocol | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.tensor is None or self.tensor.size > SHOWN:
            return self.form
        text = np.array2string(self.tensor.numpy(), 10**6, separator=", ", floatmode="unique")
        return f"{self.form} {' '.join(text.split())}"


@dataclass(eq=False)
class Vertex:
    """A node or a port."""

    kind: str
    name: str
    settings: dict[str, Setting] = field(default_factory=dict)
    operands: dict[str, tuple[Vertex, int]] = field(default_factory=dict)  # with a result's index
    readers: list[tuple[str, Vertex]] = field(default_factory=list)
    upstream: int = 0  # a hash of the vertex and of all that it depends on
    downstream: int = 0  # a hash of the vertex and of every path from it to an output

    @functools.cached_property
    def form(self) -> int:
        """A hash of the operator and its settings, without the values of its constants."""
        return _hash(self.kind, sorted((key, s.form) for key, s in self.settings.items()))

    @functools.cached_property
    def content(self) -> int:
        """A hash of the form and of the values of its constants."""
        return _hash(self.form, sorted((key, s.digest) for key, s in self.settings.items()))

    @property
    def has_weights(self) -> bool:
        """Whether it reads a constant that is more than a number or a shape."""
        tensors = (item.tensor for item in self.settings.values())
        return any(t is not None and t.size > 1 and t.dtype != ir.DataType.INT64 for t in tensors)


class Vertices:
    """The vertices of a model. `all` is in topological order, with a subgraph before its node."""

    def __init__(self, model: ir.Model) -> None:
        self.all: list[Vertex] = []
        self._opset = model.opset_imports[""]
        self._producers: dict[ir.Value, tuple[Vertex, int]] = {}
        self._constant = functools.cache(lambda value: _tensor(value.const_value))
        self.inputs = self._add_graph(model.graph, INPUT)
        symbols: dict[object, str] = {}
        for vertex, value in zip(self.inputs, model.graph.inputs, strict=True):
            sizes = (
                size if isinstance(size, int) else symbols.setdefault(size, f"free{len(symbols)}")
                for size in value.shape or ()
            )
            vertex.settings["shape"] = Setting(f"({', '.join(map(str, sizes))})")
            vertex.settings["dtype"] = Setting(str(value.type).lower())
        self.outputs = [
            self._add(Vertex(OUTPUT, str(y.name)), [("value", y)]) for y in model.graph.outputs
        ]
        self._hash_surroundings()

    def _hash_surroundings(self) -> None:
        places = {v: i for ports in (self.inputs, self.outputs) for i, v in enumerate(ports)}
        for v in self.all:
            given = sorted(
                (slot, producer.upstream, i) for slot, (producer, i) in v.operands.items()
            )
            v.upstream = _hash(v.content, places.get(v), given)
        for v in reversed(self.all):
            uses = sorted((slot, r.operands[slot][1], r.downstream) for slot, r in v.readers)
            v.downstream = _hash(v.content, places.get(v), uses)

    def _add_graph(self, graph: ir.Graph, inputs_kind: str) -> list[Vertex]:
        inputs = []
        for index, value in enumerate(graph.inputs):
            label = inputs_kind if inputs_kind == INPUT else f"{inputs_kind} {index}"
            inputs.append(self._add(Vertex(label, str(value.name)), []))
            self._producers[value] = inputs[-1], 0
        for node in graph:
            self._add_node(node)
        return inputs

    def _add_node(self, node: ir.Node) -> None:
        vertex = Vertex(kind(node), provenance.node_origin(node).name)
        inputs = list(node.inputs)
        if kind(node) in COMMUTATIVE:
            inputs.sort(key=is_constant)
        read = [(f"input {i}", value) for i, value in enumerate(inputs) if value is not None]
        settings = dict(schemas.defaults(kind(node), self._opset))
        for name, item in node.attributes.items():
            if item.type == ir.AttributeType.GRAPH:
                self._add_graph(item.value, f"{name} input")
                read += [(f"{name} output {i}", y) for i, y in enumerate(item.value.outputs)]
            elif item.type == ir.AttributeType.TENSOR:
                vertex.settings[name] = _tensor(item.value)
            elif not _is_implied(node, name):
                settings[name] = attribute(node, name)
        for name, value in settings.items():
            vertex.settings.setdefault(name, Setting(_text(value)))
        self._add(vertex, read)
        self._producers |= {value: (vertex, index) for index, value in enumerate(node.outputs)}

    def _add(self, vertex: Vertex, read: Iterable[tuple[str, ir.Value]]) -> Vertex:
        for slot, value in read:
            if is_constant(value):
                vertex.settings[slot] = self._constant(value)
            else:
                vertex.operands[slot] = self._producers[value]
                self._producers[value][0].readers.append((slot, vertex))
        self.all.append(vertex)
        return vertex


def _is_implied(node: ir.Node, name: str) -> bool:
    value = attribute(node, name)
    if name == "kernel_shape" and kind(node) in ("Conv", "ConvTranspose") and operand(node, 1):
        return value == list(required(node, 1).shape or ())[2:]
    return not node.domain and isinstance(value, list) and set(value) == {_USUAL.get(name)}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, ir.TensorProtocol):
        return _tensor(value).digest.hex()
    return str(np.float32(value)) if isinstance(value, float) else repr(value)


def _tensor(tensor: ir.TensorProtocol) -> Setting:
    is_text = tensor.dtype == ir.DataType.STRING
    contents = repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes()
    form = f"{tensor.dtype.numpy().name}{list(tensor.shape.numpy())}"
    return Setting(form, hashlib.sha256(contents).digest(), tensor)


def _hash(*parts: object) -> int:
    """Python's own hash changes from run to run, and these hashes break ties."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=12).digest())
