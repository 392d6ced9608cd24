"""Describes a run of nodes regardless of its sizes and names, and picks a class name for it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.core.graph import attribute, dims, is_constant, is_embedding, is_ranked, present
from irconv.core.ops.operators import plain_kind
from irconv.core.provenance import node_origin

_WEIGHT_LAYERS = frozenset({"Conv", "ConvTranspose", "Depthwise", "Embedding", "Linear"})
_WEIGHT_LAYERS |= {"GRU", "LSTM", "RNN"}


def label(node: ir.Node) -> str:
    """The node's kind as a user would name it, such as `Depthwise` or `Embedding`."""
    name = plain_kind(node).rpartition(".")[2]
    if name == "Conv" and attribute(node, "group", 1) > 1 and is_ranked(node):
        return "Depthwise" if dims(present(node)[1])[1] == 1 else name
    if name == "Linear" and node_origin(node).operator == "Conv":
        return "Conv"
    if name == "Gather" and is_ranked(node) and is_embedding(node):
        return "Embedding"
    if name in ("Gemm", "MatMul") and is_constant(node.inputs[1]):
        return "Linear"
    return "Conv" if name == "SeparableConv" else name


def is_weight_layer(node: ir.Node) -> bool:
    """Whether the node is a convolution, linear, embedding or recurrent layer."""
    return label(node) in _WEIGHT_LAYERS


def is_layer(node: ir.Node) -> bool:
    """Whether the node becomes a layer with parameters in the generated source."""
    return is_weight_layer(node) or node.op_type.endswith(("Normalization", "PRelu"))


def weight_layers(nodes: Iterable[ir.Node]) -> tuple[str, ...]:
    """The labels of the weight layers among the nodes, in order."""
    return tuple(name for name in map(label, nodes) if name in _WEIGHT_LAYERS)


def lines(nodes: Iterable[ir.Node]) -> float:
    """Estimate how many lines of source the nodes take."""
    return sum(2 if is_layer(node) else 0.7 for node in nodes)


def form(nodes: Sequence[ir.Node]) -> tuple[object, ...]:
    """A key that is equal for two runs with the same operators and wiring."""
    places = {node: index for index, node in enumerate(nodes)}
    return tuple(
        (label(node), *(places.get(v.producer()) for v in present(node) if not is_constant(v)))  # type: ignore[arg-type]
        for node in nodes
    )


def class_name(nodes: Sequence[ir.Node]) -> str:
    """Guess a class name, such as `Bottleneck`, from what the nodes do."""
    count, layers = collections.Counter(map(label, nodes)), weight_layers(nodes)
    convolutions = count["Conv"] + count["Depthwise"] + count["ConvTranspose"]
    made = {value for node in nodes for value in node.outputs}
    joins = {
        label(node)
        for node in nodes
        if len({value in made for value in present(node) if not is_constant(value)}) == 2
    }
    if any("Attention" in name for name in count) or (count["Softmax"] and count["MatMul"] > 1):
        has_mlp = count["Add"] > 1 and len(layers) > 3 + _has_separate_qkv(nodes)
        return "TransformerLayer" if has_mlp else "Attention"
    if count["LSTM"] + count["GRU"] + count["RNN"]:
        return "RecurrentBlock"
    if "Mul" in joins and len(layers) == 2 and count["GlobalAveragePool"] + count["ReduceMean"]:
        return "SqueezeExcite"
    if not convolutions:
        return "FeedForward" if count["Linear"] else "Block"
    if count["Concat"] and "Concat" not in joins and len(layers) > 3:
        return "Branches"
    if count["Reshape"] and layers == ("Conv", "Depthwise", "Conv"):
        return "ShuffleUnit"
    if "Concat" in joins:
        return "DenseLayer"
    if layers[:2] == ("Conv", "Depthwise") and layers[-1] == "Conv":
        return "InvertedResidual"
    if layers == ("Depthwise", "Conv") and not joins:
        return "SeparableBlock"
    if _adds_branches(nodes):
        return "Bottleneck" if _is_bottleneck(nodes) else "ResidualBlock"
    if count["AveragePool"] + count["MaxPool"]:
        return "Downsample"
    return "Upsample" if count["Resize"] + count["ConvTranspose"] else "ConvBlock"


def _has_separate_qkv(nodes: Sequence[ir.Node]) -> bool:
    """Whether query, key and value have a projection each."""
    read = collections.Counter(node.inputs[0] for node in nodes if is_weight_layer(node))
    return max(read.values(), default=0) > 1


def _adds_branches(nodes: Sequence[ir.Node]) -> bool:
    return any(label(node) == "Add" and not any(map(is_constant, node.inputs)) for node in nodes)


def are_wide(nodes: Iterable[ir.Node]) -> tuple[bool, ...]:
    """For each plain convolution, whether its kernel is larger than 1x1."""
    kernels = (present(node)[1] for node in nodes if label(node) == "Conv" and is_ranked(node))
    return tuple(any(size != 1 for size in dims(kernel)[2:]) for kernel in kernels)


def _is_bottleneck(nodes: Sequence[ir.Node]) -> bool:
    """Whether a wide convolution stands between pointwise ones."""
    wide = are_wide(nodes)
    return len(wide) > 2 and sum(wide) == 1 and not wide[0]
