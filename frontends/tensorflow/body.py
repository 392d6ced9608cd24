"""The editable form of a TensorFlow graph or function, and helpers for its nodes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

Library = dict[str, FunctionDef]

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
SHAPE_LIKE = 8  # a constant with up to this many elements may be a shape, an axis or a bound


def tensor_name(text: str) -> str:
    """Normalise a node input: `x` becomes `x:0`, and a control input `^x` stays."""
    return text if ":" in text or text.startswith("^") else f"{text}:0"


def node_name(tensor: str) -> str:
    """The node in a tensor name or a control input: `x` for `x:1` and `^x`."""
    return tensor.removeprefix("^").partition(":")[0]


def short(tensor: str) -> str:
    """The tensor's name without the default suffix `:0`."""
    return tensor.removesuffix(":0")


def unique_name(wanted: str, taken: Collection[str]) -> str:
    """`wanted` if it is free, else `wanted_2`, ... Unlike in a `Namespace`, case counts."""
    names = (f"{wanted}_{count}" if count > 1 else wanted for count in itertools.count(1))
    return next(name for name in names if name not in taken)


def operands(node: NodeDef) -> list[str]:
    """The node's data inputs, without its control inputs."""
    return [name for name in node.input if not name.startswith("^")]


def controls(node: NodeDef) -> list[str]:
    return [name for name in node.input if name.startswith("^")]


def called(node: NodeDef) -> list[Any]:
    """The function references in a node's attributes, including nested ones."""
    single = [item.func for item in node.attr.values() if item.HasField("func")]
    direct = [*single, *(func for item in node.attr.values() for func in item.list.func)]
    return [*direct, *(inner for func in direct for inner in called(func))]


def become(node: NodeDef, operator: str, inputs: Sequence[str], **dtypes: int) -> None:
    """Rewrite the node in place as another operator. It keeps its name."""
    node.op, node.input[:] = operator, inputs
    node.ClearField("attr")
    node.ClearField("experimental_type")
    for name, dtype in dtypes.items():
        node.attr[name].type = dtype


def become_constant(node: NodeDef, contents: np.ndarray, dtype: int | None = None) -> None:
    tensor = tf.make_tensor_proto(contents, dtype)
    become(node, "Const", [], dtype=tensor.dtype)
    node.attr["value"].tensor.CopyFrom(tensor)


def become_placeholder(node: NodeDef, dtype: int, shape: Any) -> None:
    proto = tf.TensorShape(shape).as_proto()
    become(node, "Placeholder", [], dtype=dtype)
    node.attr["shape"].shape.CopyFrom(proto)


@dataclass
class Body:
    """An editable graph. Weights are placeholders in it, so nothing copies or folds them."""

    nodes: dict[str, NodeDef] = field(default_factory=dict)
    library: Library = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)  # nodes that a function runs in any case
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(graph: GraphDef) -> Body:
        """Copy a GraphDef, with every input in the form `node:index`."""
        body = Body(library={item.signature.name: item for item in graph.library.function})
        for node in graph.node:
            body.adopt(node).input[:] = map(tensor_name, node.input)
        return body

    def adopt(self, original: NodeDef) -> NodeDef:
        """Add a copy of a node, without its device placement."""
        node = self.nodes[original.name] = NodeDef()
        node.CopyFrom(original)
        node.ClearField("device")
        node.attr.pop("_class", None)
        return node

    def add(self, wanted: str) -> NodeDef:
        """Add an empty node. Its name gets a number if `wanted` is taken."""
        name = unique_name(wanted, self.nodes)
        return self.nodes.setdefault(name, NodeDef(name=name))

    def add_constant(self, wanted: str, contents: np.ndarray) -> str:
        become_constant(node := self.add(wanted), contents)
        return f"{node.name}:0"

    def extend(self, graph: tf.Graph, replacements: dict[str, str]) -> None:
        """Adopt the nodes that were added to this body's import, and redirect tensors to them."""
        for operation in graph.get_operations() if replacements else ():
            if operation.name not in self.nodes:
                node = self.adopt(operation.node_def)
                node.input[:] = [tensor_name(name) for name in node.input]
        self.redirect(replacements)
        self.prune()

    def find(self, *operators: str) -> list[NodeDef]:
        return [node for node in self.nodes.values() if node.op in operators]

    def producer(self, tensor: str) -> NodeDef:
        """The node that computes the tensor, looking through Identity nodes."""
        node = self.nodes[node_name(tensor)]
        while node.op in ("Identity", "IdentityN"):
            tensor = node.input[int(tensor.partition(":")[2] or 0)]
            node = self.nodes[node_name(tensor)]
        return node

    def constant(self, tensor: str) -> np.ndarray | None:
        """The tensor's contents, or None unless a Const produces it."""
        node = self.producer(tensor)
        return tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None

    def readers(self) -> dict[str, list[NodeDef]]:
        """Map each node's name to the nodes that read its outputs."""
        found: dict[str, list[NodeDef]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for tensor in operands(node):
                found[node_name(tensor)].append(node)
        return found

    def redirect(self, replacements: dict[str, str]) -> None:
        """Replace tensors wherever they are read, also among the outputs."""
        for node in self.nodes.values() if replacements else ():
            if any(name in replacements for name in node.input):
                node.input[:] = [replacements.get(name, name) for name in node.input]
        self.outputs = [replacements.get(name, name) for name in self.outputs]

    def upstream(
        self, ends: Iterable[str], control: bool = False, given: Collection[str] = ()
    ) -> dict[str, NodeDef]:
        """The nodes that `ends` depend on, in topological order. The search stops at `given`."""
        found: dict[str, NodeDef] = {}
        seen: set[str] = set()
        pending = [(node_name(end), False) for end in ends if end not in given][::-1]
        while pending:
            name, is_ready = pending.pop()
            node = self.nodes[name]
            if is_ready:
                found[name] = node
            elif name not in seen:
                seen.add(name)
                inputs = node.input if control else operands(node)
                pending.append((name, True))
                pending += [(node_name(t), False) for t in reversed(inputs) if t not in given]
        return found

    def downstream(self, starts: Iterable[NodeDef], skipping: Collection[str] = ()) -> set[str]:
        """The names of these nodes and all that depend on them, up to the operators `skipping`."""
        readers, found, pending = self.readers(), set(), list(starts)
        while pending:
            if (node := pending.pop()).name not in found and node.op not in skipping:
                found.add(node.name)
                pending += readers[node.name]
        return found

    def prune(self) -> None:
        """Drop the nodes and weights that no port or effect needs, and sort the rest."""
        self.nodes = self.upstream([*self.inputs, *self.outputs, *self.effects], control=True)
        self.weights = {name: item for name, item in self.weights.items() if name in self.nodes}

    def functions(self, nodes: Iterable[NodeDef]) -> Library:
        """The library functions that the nodes call, directly or indirectly."""
        found: Library = {}
        pending = list(nodes)
        while pending:
            node = pending.pop()
            for name in (node.op, *(func.name for func in called(node))):
                if name in self.library and name not in found:
                    found[name] = self.library[name]
                    pending += found[name].node_def
        return found

    def with_callees(self, nodes: Collection[NodeDef]) -> Iterator[NodeDef]:
        """The nodes, followed by those of every function that they call."""
        yield from nodes
        for function in self.functions(nodes).values():
            yield from function.node_def

    def imported(self, nodes: Collection[NodeDef] | None = None) -> tf.Graph:
        """Import the nodes into a `tf.Graph`, which infers their shapes."""
        chosen = self.nodes.values() if nodes is None else nodes
        definition = GraphDef(node=chosen)
        definition.versions.producer = tf.version.GRAPH_DEF_VERSION
        definition.library.function.extend(self.functions(chosen).values())
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(definition, name="")
        return graph


def first_cause(error: object) -> str:
    """The line of an error that gives its cause, without TensorFlow's node history."""
    lines = str(getattr(error, "message", error)).strip().splitlines() or [repr(error)]
    causes = [line for line in lines if line[:1].strip() and not line.endswith(":")]
    return next((line for line in causes if "defined at" not in line), lines[0])[:400]


def session(graph: tf.Graph) -> Any:
    """A session without graph optimisation, on the CPU, where TF32 cannot change results."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(graph=graph, config=config)
