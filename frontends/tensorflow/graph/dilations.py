"""Fuses SpaceToBatchND, a convolution and BatchToSpaceND into one dilated convolution."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from irconv.frontends.tensorflow.body import CONVOLUTIONS, Body, NodeDef, become, session
from irconv.frontends.tensorflow.graph import folding

# With only these operators, pads are linear in a size and its remainder. Two periods test them.
_ARITHMETIC = {
    *("Add", "AddV2", "Sub", "FloorMod", "Const", "Identity"),
    *("Concat", "ConcatV2", "Pack", "StridedSlice", "GatherV2"),
}


def join_dilated_convolutions(body: Body, graph: tf.Graph) -> bool:
    """Returns whether any were fused. Unfused chains also convert exactly."""
    readers = body.readers()
    joined = [_join(body, graph, end, readers) for end in body.find("BatchToSpaceND")]
    body.prune()
    return any(joined)


def _join(body: Body, graph: tf.Graph, end: NodeDef, readers: dict[str, list[NodeDef]]) -> bool:
    chain = [body.producer(end.input[0])]
    while len(chain) < 4 and chain[-1].op in ("Squeeze", "ExpandDims", *CONVOLUTIONS):
        chain.append(body.producer(chain[-1].input[0]))
    *inner, start = chain
    form = ["Conv" if node.op in CONVOLUTIONS else node.op for node in inner]
    if start.op != "SpaceToBatchND" or form not in (["Conv"], ["Squeeze", "Conv", "ExpandDims"]):
        return False
    if any(len(readers[node.name]) > 1 or f"{node.name}:0" in body.outputs for node in inner):
        return False
    conv, block = inner[len(inner) // 2], body.constant(start.input[1])
    kernel = graph.get_tensor_by_name(conv.input[1]).shape
    steps = [*conv.attr["strides"].list.i, *_attribute(graph, conv, "dilations")]
    if block is None or not np.array_equal(block, body.constant(end.input[1])):  # type: ignore[arg-type]
        return False
    if conv.attr["padding"].s != b"VALID" or set(steps) != {1} or not kernel.is_fully_defined():
        return False
    pads = _net_pads(body, graph, start, end, int(block.max()))
    if pads is None or np.any(pads < 0):
        return False

    after = kernel.rank - len(inner) // 2 - 1 - len(block)
    rates, pads = [1, *map(int, block), *[1] * after], np.pad(pads, [(1, after), (0, 0)])
    conv_pads = pads
    if len(inner) == 3:
        axis = body.constant(inner[2].input[1])
        squeezed = [item % 4 for item in inner[0].attr["squeeze_dims"].list.i]
        if axis is None or squeezed != [axis.item() % 4] or squeezed == [0]:
            return False
        rates.insert(squeezed[0], 1)
        conv_pads = np.insert(pads, squeezed[0], 0, axis=0)
    channels = 1 if _attribute(graph, conv, "data_format").startswith(b"NC") else len(rates) - 1
    if rates[channels] != 1 or conv_pads[channels].any():
        return False

    windows = [1, *kernel[:-2]]
    windows.insert(channels, 1)
    reach = (np.array(windows) - 1) * rates
    is_same = np.array_equal(conv_pads, np.stack([reach // 2, reach - reach // 2], axis=1))
    dtype, source = end.attr["T"].type, start.input[0]
    if pads.any() and not is_same:
        inputs = [source, body.add_constant(f"{conv.name}/paddings", pads.astype(np.int32))]
        become(pad := body.add(f"{conv.name}/Pad"), "Pad", inputs, T=dtype)
        source = f"{pad.name}:0"
    inner[-1].input[0] = source
    conv.attr["padding"].s = b"SAME" if is_same else b"VALID"
    conv.attr["dilations"].list.i[:] = rates
    for index, node in enumerate(inner):
        node.attr.pop("_output_shapes", None)
        if index:
            inner[index - 1].input[0] = f"{node.name}:0"
    become(end, "Identity", [f"{inner[0].name}:0"], T=dtype)
    return True


def _attribute(graph: tf.Graph, node: NodeDef, name: str) -> bytes:
    """An attribute's value, or its default if an older graph omits it."""
    return graph.get_operation_by_name(node.name).get_attr(name)


def _net_pads(
    body: Body, graph: tf.Graph, start: NodeDef, end: NodeDef, period: int
) -> np.ndarray | None:
    """The pads minus the crops, or None if they vary with the input's size."""
    tensors = [start.input[2], end.input[2]]
    pads, crops = map(body.constant, tensors)
    if pads is not None and crops is not None:
        return pads - crops
    shapes = [f"{n.name}:0" for n in body.find("Shape") if n.input[0] == start.input[0]]
    needed = body.upstream(tensors, given=shapes).values()
    shape = graph.get_tensor_by_name(start.input[0]).shape
    if shape.rank is None or any(n.op not in _ARITHMETIC for n in needed):
        return None
    flow = folding.data_flow(body, [*tensors, *shapes])
    with session(flow) as running:
        found = []
        for step in range(2 * period):
            sizes = [size or 64 * (axis + period) + step for axis, size in enumerate(shape)]
            found.append(np.subtract(*running.run(tensors, dict.fromkeys(shapes, sizes))))
    return found[0] if np.all(np.array(found) == found[0]) else None
