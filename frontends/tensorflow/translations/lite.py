"""TFLite's own operators. The others become TensorFlow's, and are translated as those."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from irconv.frontends.tensorflow.translations.arithmetic import floor_modulo
from irconv.frontends.tensorflow.translations.builder import END, Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates

_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def separate_activation(graph: Any, node: Any) -> None:
    """Give a fused activation a node of its own. tf2onnx does so for a few pairs only."""
    b = Builder(graph, node)
    name = b.attribute("fused_activation_function", "NONE")
    if name == "NONE" or "LSTM" in b.operator:  # there it is a part of the cell
        return
    require(name == "RELU" or name in _BOUNDS, f"Its fused activation is {name}.")
    node.set_attr("fused_activation_function", "NONE")
    result = b.outputs[0]
    bounds = [b.tensor(bound, result.dtype).name for bound in _BOUNDS.get(name, ())]
    operator, inputs = "Clip" if bounds else "Relu", [result.name, *bounds]
    added = graph.insert_new_node_on_output(operator, result.name, inputs=inputs)
    graph.copy_shape(result.name, added.output[0])


@translates("TFL_RELU_N1_TO_1", "TFL_RELU_0_TO_1")
def clip(b: Builder, x: Tensor) -> Tensor:
    return b.Clip(x, *_BOUNDS[b.operator.removeprefix("TFL_")])


@translates("TFL_FLOOR_DIV")
def floor_divide(b: Builder, x: Tensor, y: Tensor) -> Tensor | None:
    """LiteRT divides floats in float64, so no quotient is rounded up to a whole number."""
    if x.is_integer:
        return None
    ratio = x / y
    is_short = b.Abs(floor_modulo(b, x, y)) > b.Abs(y) * 0.5
    return b.Floor(ratio) - b.cast(b.Equal(b.Floor(ratio), ratio) & is_short, x.dtype)


@translates("TFL_LOG")
def log(b: Builder, x: Tensor) -> Tensor | None:
    """LiteRT's sums stop at the largest float, so its softplus, log(exp(x) + 1), stays finite."""
    if x.dtype != np.float32 or not x.made_by("TFL_ADD"):
        return None
    return b.Log(b.Min(x, np.finfo(np.float32).max))


@translates("TFL_GELU")
def gelu(b: Builder, x: Tensor) -> Tensor:
    if b.attribute("approximate"):
        gate = b.Tanh((x + b.Pow(x, b.tensor(3, x.dtype)) * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = b.Erf(x / math.sqrt(2))
    return x * 0.5 * (gate + 1)


@translates("TFL_SOFTMAX")
def softmax(b: Builder, x: Tensor) -> Tensor:
    """tf2onnx multiplies the result by beta, not the input."""
    beta = b.attribute("beta")
    return b.Softmax(x if beta == 1 else x * beta, axis=-1)


@translates("TFL_FULLY_CONNECTED")
def dense(b: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """tf2onnx drops the bias where it flattens the input."""
    require(b.attribute("weights_format") == "DEFAULT", "Its weights are shuffled.")
    if not b.attribute("keep_num_dims"):
        width = weights.shape[1]
        if not x.has_rank or x.shape[1:] != [width]:
            x = b.Reshape(x, b.vector(-1, b.size(weights, 1)))
    y = b.MatMul(x, b.Transpose(weights, perm=[1, 0]))
    return y if bias is None else y + bias


@translates("TFL_DEQUANTIZE")
def dequantise(b: Builder, x: Tensor) -> Tensor | None:
    """With 16-bit activations, a bias has 64 bits, which ONNX does not dequantise."""
    if x.dtype != np.int64:
        return None
    scale, zero = (np.array(b.attribute(name)) for name in ("scale", "zero_point"))
    return b.tensor((np.array(x.constant("64-bit input")) - zero) * scale, np.float32)


@translates("TFL_EMBEDDING_LOOKUP")
def look_up(b: Builder, ids: Tensor, table: Tensor) -> Tensor:
    return b.Gather(table, b.cast(ids, np.int64))


@translates("TFL_NON_MAX_SUPPRESSION_V4", "TFL_NON_MAX_SUPPRESSION_V5")
def suppress(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor,
    least: Tensor,
    *sigma: Tensor,
) -> list[Tensor]:
    """LiteRT always pads its results, and drops a box whose overlap equals the threshold."""
    is_soft = any(x.constant("sigma") for x in sigma)
    require(not is_soft, "It lowers scores (soft_nms_sigma is not 0).")
    require(overlap.static != 0, "Its threshold of 0 drops boxes that do not overlap.")
    below = overlap * np.nextafter(np.float32(1), np.float32(0))
    limits = b.vector(most), b.Reshape(below, [1]), b.Reshape(least, [1])
    chosen = b.NonMaxSuppression(b.Unsqueeze(boxes, [0]), b.Unsqueeze(scores, [0, 1]), *limits)
    kept = b.Gather(chosen, 2, axis=1)
    pads = b.vector(0, limits[0] - b.Shape(kept))
    columns = [b.cast(kept, np.int32), *(b.Gather(scores, kept) for _ in sigma)]
    return [*(b.Pad(x, pads) for x in columns), b.cast(b.Size(kept), np.int32)]


@translates("TFL_TFLite_Detection_PostProcess")
def detect(b: Builder, offsets: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor] | None:
    """Decode boxes and suppress overlaps. The fast form does so across all classes at once."""
    if b.attribute("use_regular_nms"):
        return None
    require(b.attribute("max_classes_per_detection", 1) == 1, "It gives a box several classes.")
    most = b.attribute("max_detections")
    scales = [b.attribute(f"{side}_scale") for side in "yxhw"]
    offsets = b.slice(offsets, 2, 0, 4) / scales
    sizes = b.slice(anchors, 1, 2, 4)
    centres = b.slice(offsets, 2, 0, 2) * sizes + b.slice(anchors, 1, 0, 2)
    halves = b.Exp(b.slice(offsets, 2, 2, 4)) * sizes * 0.5
    boxes = b.Concat(centres - halves, centres + halves, axis=2)
    scores = b.slice(scores, 2, -b.attribute("num_classes"), END)  # without the background
    best, classes = b.ReduceMax(scores, [2], keepdims=0), b.ArgMax(scores, axis=2, keepdims=0)
    # TFLite keeps a score that equals the threshold, and ONNX does not.
    least = np.nextafter(np.array([b.attribute("nms_score_threshold")], "f"), np.float32(-np.inf))
    overlap = np.array([b.attribute("nms_iou_threshold")], "f")
    chosen = b.NonMaxSuppression(boxes, b.Unsqueeze(best, [1]), [most], overlap, least)
    kept = b.Gather(chosen, 2, axis=1)
    count = b.Shape(kept)
    pads = b.vector(0, most - count)
    columns = (boxes, b.cast(classes, np.float32), best)
    results = [b.Pad(b.Gather(x, kept, axis=1), pads, None, [1]) for x in columns]
    return [*results, b.cast(count, np.float32)]
