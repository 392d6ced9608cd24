"""The multi-node rewrites that run before operators are translated.

tf2onnx's other rewriters are left out. Its dropout rewriter silently disables dropout, its
custom RNN rewriter writes a Scan that does not run, and its TFLite loop rewriter drops unwritten
rows. The rest either lose the weights' names or match more than they should.
"""

from __future__ import annotations

from typing import Any

from tf2onnx import tfonnx

from irconv.frontends.tensorflow.body import CONVOLUTIONS
from irconv.frontends.tensorflow.to_onnx import rnn_cells
from irconv.frontends.tensorflow.translations import loops
from irconv.frontends.tensorflow.translations.builder import require


def _split_fused(graph: Any, nodes: list[Any]) -> list[Any]:
    """Split Grappler's fused nodes. Refuses those whose attributes tf2onnx would drop."""
    for node in nodes:
        if node.type.startswith("_Fused"):
            parts = {part.decode() for part in node.get_attr_value("fused_ops", ())}
            others = sorted(parts - {"BiasAdd", "Relu", "Relu6", "Elu", "Sigmoid", "Tanh"})
            require(not others, f"The node {node.name!r} has {', '.join(others)} fused in.")
            is_last = not node.get_attr_value("data_format", b"NHWC").startswith(b"NC")
            require(is_last, f"The fused node {node.name!r} has channels first.")
    return tfonnx.rewrite_fused_ops(graph, nodes)


def _join_dilations(graph: Any, nodes: list[Any]) -> list[Any]:
    """Apply tf2onnx's dilation rewriter, but only where it is correct."""

    def is_plain(end: Any) -> bool:
        chain = [end.inputs[0]]
        if chain[0].type == "Squeeze":
            chain += [chain[0].inputs[0], *chain[0].inputs[0].inputs[:1]]
        conv = chain[len(chain) // 2]
        steps = [*conv.get_attr_value("strides", ()), *conv.get_attr_value("dilations", ())]
        return (
            conv.type in CONVOLUTIONS
            and set(steps) == {1}
            and not conv.get_attr_value("data_format", b"NHWC").startswith(b"NC")
            and all(len(graph.find_output_consumers(node.output[0])) == 1 for node in chain)
            and graph.get_shape(end.input[1])
            == [len(conv.get_attr_value("strides")) - 2 - len(chain) // 2]
            and end.inputs[2].is_const()
        )

    ends = [node for node in nodes if node.type == "BatchToSpaceND" and is_plain(node)]
    return tfonnx.rewrite_conv_dilations(graph, ends)


def _join_biases(graph: Any, nodes: list[Any]) -> list[Any]:
    """Fuse biases. tf2onnx's version skips depthwise and mispads transposed convolutions."""
    for add in [node for node in nodes if node.type == "BiasAdd"]:
        conv, readers = add.inputs[0], graph.find_output_consumers(add.input[0])
        if conv.type in CONVOLUTIONS and len(readers) == 1:
            layouts = {node.get_attr_value("data_format", b"NHWC")[:2] for node in (conv, add)}
            if len(conv.input) == 2 and (b"NC" not in layouts or len(layouts) == 1):
                graph.replace_inputs(conv, [*conv.input, add.input[1]])
                graph.replace_inputs(add, add.input[:1])
                add.type = "Identity"
    return nodes


REWRITERS = (
    tfonnx.rewrite_constant_fold,
    _split_fused,
    _join_dilations,
    *rnn_cells.REWRITERS,
    loops.pad_old_stacks,
    tfonnx.rewrite_generic_loop,
    tfonnx.rewrite_cond,
    _join_biases,
    tfonnx.rewrite_ragged_variant_shape,
)
