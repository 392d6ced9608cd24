"""What a run of nodes looks like, whatever its sizes and names, and what to call it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.core.graph import attribute, dims, is_constant, is_embedding, is_ranked, present
from irconv.core.ops.operators import plain_kind
from irconv.core.provenance import node_origin

_MIXERS = frozenset({"Conv", "ConvTranspose", "Depthwise", "Embedding", "Linear"})
_MIXERS |= {"GRU", "LSTM", "RNN"}


def label(node: ir.Node) -> str:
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


def is_mixer(node: ir.Node) -> bool:
    """Whether the node is a layer that mixes features, which is what blocks are built around."""
    return label(node) in _MIXERS


def is_layer(node: ir.Node) -> bool:
    return is_mixer(node) or node.op_type.endswith(("Normalization", "PRelu"))


def mixers(nodes: Iterable[ir.Node]) -> tuple[str, ...]:
    return tuple(name for name in map(label, nodes) if name in _MIXERS)


def lines(nodes: Iterable[ir.Node]) -> float:
    """About how much source the nodes take."""
    return sum(2 if is_layer(node) else 0.7 for node in nodes)


def form(nodes: Sequence[ir.Node]) -> tuple[object, ...]:
    """Equal for two runs with the same operators and wiring."""
    places = {node: index for index, node in enumerate(nodes)}
    return tuple(
        (label(node), *(places.get(v.producer()) for v in present(node) if not is_constant(v)))  # type: ignore[arg-type]
        for node in nodes
    )


def described(nodes: Sequence[ir.Node]) -> str:
    """A class name for what the nodes do."""
    count, layers = collections.Counter(map(label, nodes)), mixers(nodes)
    convolutions = count["Conv"] + count["Depthwise"] + count["ConvTranspose"]
    made = {value for node in nodes for value in node.outputs}
    joins = {
        label(node)
        for node in nodes
        if len({value in made for value in present(node) if not is_constant(value)}) == 2
    }
    if any("Attention" in name for name in count) or (count["Softmax"] and count["MatMul"] > 1):
        return (
            "TransformerLayer"
            if count["Add"] > 1 and len(layers) > 3 + _is_split(nodes)
            else "Attention"
        )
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
        return "Bottleneck" if _narrows(nodes) else "ResidualBlock"
    if count["AveragePool"] + count["MaxPool"]:
        return "Downsample"
    return "Upsample" if count["Resize"] + count["ConvTranspose"] else "ConvBlock"


def _is_split(nodes: Sequence[ir.Node]) -> bool:
    """Whether query, key and value have a projection each."""
    read = collections.Counter(node.inputs[0] for node in nodes if is_mixer(node))
    return max(read.values(), default=0) > 1


def _adds_branches(nodes: Sequence[ir.Node]) -> bool:
    return any(label(node) == "Add" and not any(map(is_constant, node.inputs)) for node in nodes)


def are_wide(nodes: Iterable[ir.Node]) -> tuple[bool, ...]:
    """For each plain convolution, whether it is more than pointwise."""
    kernels = (present(node)[1] for node in nodes if label(node) == "Conv" and is_ranked(node))
    return tuple(any(size != 1 for size in dims(kernel)[2:]) for kernel in kernels)


def _narrows(nodes: Sequence[ir.Node]) -> bool:
    """Whether a wide convolution stands between pointwise ones."""
    wide = are_wide(nodes)
    return len(wide) > 2 and sum(wide) == 1 and not wide[0]
