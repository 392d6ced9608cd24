"""Finds the layers of a lowered graph: the nodes that use weights, in a framework-neutral form."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import (
    array,
    attribute,
    is_constant,
    is_float,
    kind,
    only_reader,
    operand,
    present,
    required,
    static_shape,
)
from irconv.core.names import is_made_up
from irconv.core.ops.operators import LINEAR, is_placeholder
from irconv.matching import movement

Names = Callable[[ir.Value], list[str]]

DENSE, SCALE, PORT = "dense", "scale", "port"
RECURRENT = ("GRU", "LSTM", "RNN")
BATCH_NORM = "BatchNormalization"
NORMS = (
    *(BATCH_NORM, "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("RMSNormalization", "irconv.RmsNorm"),
)
_OPERANDS_ARE_SETTINGS = ("Clip", "Dropout", "Pad", "Range", "Resize")
_PLAIN_EINSUM = re.compile(r"([\w.]+?)(\w+),\2(\w+)->\1\3")


@dataclass(frozen=True)
class Part:
    """One tensor of a layer. In the user's model its numbers are tags."""

    array: np.ndarray
    names: list[str]  # of the stored weights that it draws on

    def picked(self, index: np.ndarray, axis: int = 0) -> Part:
        return replace(self, array=self.array.take(index, axis))


@dataclass(frozen=True)
class Path:
    """The operators between two layers, as far as they tell sibling layers apart."""

    offset: int = 0  # in what Concats have joined
    marks: frozenset[str] = frozenset()


@dataclass(eq=False)
class Layer:
    """A node with its weights, or an input or output of the model."""

    family: str  # layers of one family can stand for each other
    node: ir.Node | None  # None for a port
    parts: dict[str, Part]  # by role; the first is the main one
    input: ir.Value | None
    outputs: list[ir.Value]
    backward: bool = False  # the second direction of a recurrent node
    norm: Layer | None = None  # a BatchNorm of the user's that the source has folded in
    parents: dict[Layer, Path] = field(default_factory=dict)
    children: dict[Layer, Path] = field(default_factory=dict)
    label: str = ""  # of a port
    epsilon: float | None = None  # of a BatchNorm that the graph spells as a Mul and an Add

    @property
    def main(self) -> Part:
        return next(iter(self.parts.values()))

    @property
    def kind(self) -> str:
        if self.epsilon is not None:
            return BATCH_NORM
        return PORT if self.node is None else kind(self.node)

    @property
    def signature(self) -> tuple[object, ...]:
        """The family and the main weight's shape. Paired layers have the same."""
        return (self.family, *(self.main.array.shape if self.parts else ()))

    @property
    def weights(self) -> list[str]:
        """The names of the stored weights that it uses."""
        return list(dict.fromkeys(name for part in self.parts.values() for name in part.names))

    @property
    def name(self) -> str:
        """The name that the model's author knows, taken from its weights or else its node."""
        if self.node is None:
            return self.label
        origin = provenance.node_origin(self.node)
        if (first := next((n for n in self.weights if not is_made_up(n)), None)) is None:
            return ".".join(origin.scope) or origin.name
        stem = re.sub(r"[./][^./]*$", "", first.removesuffix(":0").removesuffix("/read"))
        return stem if self.is_stock or self.family in (SCALE, "PRelu") else first

    @property
    def is_stock(self) -> bool:
        """Whether the operator always has weights. Those of others may be plain constants."""
        return (
            self.family in (DENSE, "ConvTranspose", "Embedding", *RECURRENT) or self.kind in NORMS
        )


def find(graph: ir.Graph, names: Names) -> list[Layer]:
    """The layers in the graph's order. `names` gives the stored weights behind a constant."""
    finder, idle = _Finder(graph, names), set(constant_nodes(graph))
    found: list[Layer] = []
    for node in graph:
        if node not in finder.absorbed and node not in idle:
            found += finder.layers_of(node)
    return found


def constant_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that depend on no input. In the user's graph, they compute with weights."""
    known: set[ir.Value] = set()
    for node in graph:
        if all(is_constant(value) or value in known for value in present(node)):
            known.update(node.outputs)
            yield node


class _Finder:
    def __init__(self, graph: ir.Graph, names: Names) -> None:
        self.absorbed: set[ir.Node] = set()
        self._names = names
        self._batches = {shape[0] for x in graph.inputs if (shape := static_shape(x))}

    def layers_of(self, node: ir.Node) -> Iterator[Layer]:
        operator, x, y = kind(node), required(node), node.outputs[0]
        has_weights = len(node.inputs) > 1 and all(map(is_constant, present(node)[1:4]))
        if operator in RECURRENT and all(is_constant(v) for v in node.inputs[1:4] if v):
            yield from self._directions(node)
        elif operator in ("Conv", "ConvTranspose", LINEAR) and has_weights:
            kernel = array(required(node, 1))
            # So a Linear equals a 1 x 1 convolution, and a Conv1d a Conv2d of one row.
            kernel = kernel.reshape(*kernel.shape[:2], *(n for n in kernel.shape[2:] if n != 1))
            parts = {"weight": Part(kernel, self._names(required(node, 1)))}
            parts |= self._parts(node, bias=2)
            family = "ConvTranspose" if operator == "ConvTranspose" else DENSE
            layer = Layer(family, node, parts, x, [y])
            yield self._with_bias(layer, -1 if operator == LINEAR else 1)
        elif operator == "Einsum" and has_weights and (dense := self._einsum(node)):
            yield dense
        elif operator in NORMS and has_weights:
            parts = self._parts(node, scale=1, bias=2, mean=3, variance=4)
            yield self._with_shift(self._with_affine(Layer(SCALE, node, parts, x, [y]), node))
        elif operator == "Gather" and is_constant(x) and is_float(x):
            yield Layer("Embedding", node, self._parts(node, table=0), required(node, 1), [y])
        elif operator == "Sub" and (standardising := self._standardising(node)):
            yield standardising
        elif operator not in _OPERANDS_ARE_SETTINGS:
            yield from self._plain_constants(node)

    def _parts(self, node: ir.Node, **places: int) -> dict[str, Part]:
        given = {role: operand(node, index) for role, index in places.items()}
        return {role: self._part(value) for role, value in given.items() if value is not None}

    def _part(self, value: ir.Value) -> Part:
        """A constant without its axes of size 1, and without a batch axis of copies."""
        contents = array(value)
        is_batch = contents.ndim > 2 and len(contents) in self._batches
        contents = contents[0] if is_batch and (contents == contents[0]).all() else contents
        return Part(np.atleast_1d(contents.squeeze()), self._names(value))

    def _directions(self, node: ir.Node) -> Iterator[Layer]:
        roles = dict(zip(("kernel", "recurrent kernel", "biases"), node.inputs[1:], strict=False))
        count = len(array(required(node, 1)))
        for index in range(count):
            parts = {}
            for role, value in roles.items():
                if value is not None:
                    names = self._names(value)
                    share = len(names) // count if len(names) % count == 0 else 0
                    own = names[index * share : (index + 1) * share] or names
                    parts[role] = Part(array(value)[index], own)
            if biases := parts.pop("biases", None):
                for half, role in enumerate(("bias", "recurrent bias")):
                    own = [biases.names[half]] if len(biases.names) == 2 else biases.names
                    parts[role] = Part(np.split(biases.array, 2)[half], own)
            yield Layer(kind(node), node, parts, required(node), list(node.outputs), index == 1)

    def _einsum(self, node: ir.Node) -> Layer | None:
        if (plain := _PLAIN_EINSUM.fullmatch(attribute(node, "equation").replace(" ", ""))) is None:
            return None
        kernel = array(required(node, 1))
        matrix = kernel.reshape(math.prod(kernel.shape[: len(plain[2])]), -1).T
        parts = {"weight": Part(matrix, self._names(required(node, 1)))}
        layer = Layer(DENSE, node, parts, required(node), [node.outputs[0]])
        return self._with_bias(layer, -1, len(matrix))

    def _standardising(self, node: ir.Node) -> Layer | None:
        """Match `(x - mean) / deviation`, with a mean and a deviation for each feature."""
        divide = only_reader(node.outputs[0])
        if divide is None or kind(divide) != "Div":
            return None
        held = {"deviation": required(divide, 1), "mean": required(node, 1)}
        if not all(is_constant(value) and is_float(value) for value in held.values()):
            return None
        parts = {role: self._part(value) for role, value in held.items()}
        shapes = {part.array.shape for part in parts.values()}
        if len(shapes) > 1 or not any(part.names for part in parts.values()):
            return None
        self.absorbed.add(divide)
        return Layer(SCALE, node, parts, required(node), [divide.outputs[0]])

    def _plain_constants(self, node: ir.Node) -> Iterator[Layer]:
        """Other weights, such as a layer scale, a position table or a class token."""
        x = next(value for value in present(node) if not is_constant(value))
        for index, value in enumerate(node.inputs):
            if value is None or not (is_constant(value) and is_float(value) and self._names(value)):
                continue
            y = [node.outputs[0]]
            if kind(node) == "Mul":
                yield self._with_shift(Layer(SCALE, node, {"scale": self._part(value)}, x, y))
            elif array(value).size:
                family = kind(node) if kind(node) in ("Add", "PRelu") else f"{kind(node)} {index}"
                yield Layer(family, node, {"weight": self._part(value)}, x, y)

    def _with_affine(self, layer: Layer, norm: ir.Node) -> Layer:
        """Take in the gain and the shift that follow a norm which has none of its own."""
        if not is_placeholder(operand(norm, 2), 0):
            return layer
        roles = {"Mul": "scale"} if is_placeholder(required(norm, 1), 1) else {}
        for operator, role in (roles | {"Add": "bias"}).items():
            step = only_reader(layer.outputs[0])
            if step is None or kind(step) != operator:
                continue
            for part in map(self._part, filter(is_constant, present(step))):
                is_weight = not all(map(is_made_up, part.names))
                if is_weight and part.array.shape == layer.main.array.shape:
                    layer.parts[role], layer.outputs = part, [step.outputs[0]]
                    self.absorbed.add(step)
        return layer

    def _with_shift(self, layer: Layer) -> Layer:
        """Take in an Add that follows a scale."""
        add = only_reader(layer.outputs[0])
        if "bias" in layer.parts or add is None or (shift := self._added(add)) is None:
            return layer
        if (part := self._part(shift)).array.shape == layer.main.array.shape:
            self._absorb(layer, add, part)
        return layer

    def _with_bias(self, layer: Layer, axis: int, features: int | None = None) -> Layer:
        """Take in an Add of one number for each feature, even if reshapes come between."""
        value, shape = layer.outputs[0], static_shape(layer.outputs[0])
        between: list[ir.Node] = []
        while (reader := only_reader(value)) and kind(reader) in movement.KEEP_ALL:
            value, between = reader.outputs[0], [*between, reader]
        if "bias" in layer.parts or not shape or not reader or not (bias := self._added(reader)):
            return layer
        shape = shape if features is None else (math.prod(shape) // features, features)
        grows = static_shape(value) != static_shape(reader.outputs[0])
        if grows or array(bias).size != shape[axis]:
            return layer
        labels = movement.along(shape, axis).reshape(static_shape(layer.outputs[0]))
        for node in between:
            labels = (movement.moved(node, labels) or {}).get(node.outputs[0], labels)
        spots = np.broadcast_to(np.arange(shape[axis]).reshape(array(bias).shape), labels.shape)
        spot_of = np.zeros(shape[axis], np.int64)
        spot_of[labels] = spots
        if (spot_of[labels] == spots).all():
            self._absorb(layer, reader, Part(array(bias).reshape(-1)[spot_of], self._names(bias)))
        return layer

    def _added(self, node: ir.Node) -> ir.Value | None:
        return next(filter(is_constant, present(node)), None) if kind(node) == "Add" else None

    def _absorb(self, layer: Layer, add: ir.Node, bias: Part) -> None:
        layer.parts["bias"], layer.outputs = bias, [add.outputs[0]]
        self.absorbed.add(add)
