"""Convolutions and pools, of every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import ints, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, channel_axis
from irconv.frontends.keras.graph.registry import each_rank, lowering
from irconv.frontends.keras.layers.activations import activate

_CONVOLUTION = "filters kernel_size strides padding data_format dilation_rate activation use_bias"
_POOL = "pool_size strides padding data_format"


def _spans(layer: Any) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation_rate, strict=True)]


def _padded(
    b: LayerBuilder, layer: Any, x: ir.Value, spans: Sequence[int], fill: float | None = None
) -> tuple[ir.Value, dict[str, Any]]:
    """The input and its padding attributes. A Pad node is added if no attribute will do."""
    if layer.padding == "valid":
        return x, {}
    if layer.padding == "causal":
        return x, {"pads": [spans[0] - 1, 0]}
    pairs = list(zip(spans, layer.strides, strict=True))
    if all(1 in pair for pair in pairs):  # then it is the same at every size
        return x, {"pads": [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]}
    is_dilated = np.any(np.not_equal(getattr(layer, "dilation_rate", 1), 1))
    # onnxruntime takes no dilation with `auto_pad`, and would pad by less than nothing.
    if not is_dilated and all(stride <= span for span, stride in pairs):
        return x, {"auto_pad": "SAME_UPPER"}
    totals = [
        b.Max(b.Sub(span - 1, b.Mod(b.Sub(b.size(x, axis), 1), stride)), 0)
        for axis, (span, stride) in enumerate(pairs, start=2)
    ]
    before = [b.Div(total, 2) for total in totals]
    after = [b.Sub(total, part) for total, part in zip(totals, before, strict=True)]
    if (pads := ints(b.vector(*before, *after))) is not None:
        return x, {"pads": pads}
    return b.pad(x, list(zip(before, after, strict=True)), fill), {}


def _geometry(layer: Any) -> dict[str, Any]:
    return {
        "kernel_shape": tuple(layer.kernel_size),
        "strides": tuple(layer.strides),
        "dilations": tuple(layer.dilation_rate),
    }


def _kernel(b: LayerBuilder, kernel: ir.Value) -> ir.Value:
    count = rank(kernel) - 2
    return b.Transpose(kernel, perm=[count + 1, count, *range(count)])


def _depthwise(b: LayerBuilder, layer: Any, x: ir.Value, variable: Any, bias: Any) -> ir.Value:
    *window, channels, multiplier = variable.shape
    kernel = b.Reshape(b.weight(variable, x), [*window, 1, channels * multiplier])
    kernel = _kernel(b, kernel)
    x, padding = _padded(b, layer, x, _spans(layer))
    return b.Conv(x, kernel, b.optional(bias, x), group=channels, **_geometry(layer), **padding)


def _finished(b: LayerBuilder, layer: Any, y: ir.Value) -> ir.Value:
    return activate(b, layer.activation, b.channels_back(layer, y))


@lowering(*each_rank("Conv{}"), reads=f"{_CONVOLUTION} groups lora_rank lora_alpha")
def convolution(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    x, padding = _padded(b, layer, b.channels_first(layer, x), _spans(layer))
    operands = x, _kernel(b, b.kernel(layer, x)), b.optional(layer.bias, x)
    return _finished(b, layer, b.Conv(*operands, group=layer.groups, **_geometry(layer), **padding))


@lowering(*each_rank("DepthwiseConv{}"), reads=f"{_CONVOLUTION} depth_multiplier")
def depthwise(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    kernel = layer.depthwise_kernel if b.keras.is_2 else layer.kernel
    return _finished(b, layer, _depthwise(b, layer, b.channels_first(layer, x), kernel, layer.bias))


@lowering(*each_rank("SeparableConv{}"), reads=f"{_CONVOLUTION} depth_multiplier")
def separable(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    y = _depthwise(b, layer, b.channels_first(layer, x), layer.depthwise_kernel, None)
    kernel, bias = _kernel(b, b.weight(layer.pointwise_kernel, x)), b.optional(layer.bias, x)
    return _finished(b, layer, b.Conv(y, kernel, bias, kernel_shape=[1] * (rank(x) - 2)))


@lowering(*each_rank("Conv{}Transpose"), reads=f"{_CONVOLUTION} output_padding")
def transposed(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    spans = _spans(layer)
    extras = np.broadcast_to(np.array(layer.output_padding, object), len(spans))
    crops = [_crops(layer.padding, *x) for x in zip(spans, layer.strides, extras, strict=True)]
    y = b.ConvTranspose(
        b.channels_first(layer, x),
        _kernel(b, b.weight(layer.kernel, x)),
        b.optional(layer.bias, x),
        pads=[before for before, _ in crops] + [max(after, 0) for _, after in crops],
        output_padding=[max(-after, 0) for _, after in crops],
        **_geometry(layer),
    )
    return _finished(b, layer, y)


def _crops(padding: str, span: int, stride: int, extra: int | None) -> tuple[int, int]:
    """The amounts to crop from both ends of the full result. A negative amount pads."""
    if padding == "valid":
        return 0, -(max(stride - span, 0) if extra is None else extra)
    total = span - (stride if extra is None else span % 2 + extra)
    return max(total, 0) // 2, total - max(total, 0) // 2


@lowering(*each_rank("MaxPooling{}", "AveragePooling{}"), reads=_POOL)
def pool(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    is_max = type(layer).__name__.startswith("Max")
    window = {"kernel_shape": tuple(layer.pool_size), "strides": tuple(layer.strides)}
    x = b.channels_first(layer, x)
    padded, padding = _padded(b, layer, x, layer.pool_size, -np.inf if is_max else None)
    y = b.op("MaxPool" if is_max else "AveragePool", padded, **window, **padding)
    if padded is not x and not is_max:  # the padding does not count
        ones, _ = _padded(b, layer, b.full(b.slice(x, 1, 0, 1), 1), layer.pool_size)
        y = b.Div(y, b.AveragePool(ones, **window))
    return b.channels_back(layer, y)


@lowering(
    *each_rank("GlobalMaxPooling{}", "GlobalAveragePooling{}"),
    reads="data_format keepdims",
    mask=lambda *_: None,
)
def global_pool(b: LayerBuilder, layer: Any, x: ir.Value, *, mask: Any = None) -> ir.Value:
    operator = "Max" if "Max" in type(layer).__name__ else "Average"
    steps, keepdims = [2 if channel_axis(layer) == 1 else 1], int(layer.keepdims)
    if mask is not None:
        kept = b.Unsqueeze(b.tensor(mask), [2 if channel_axis(layer) == -1 else 1])
        kept = kept if b.keras.is_2 else b.cast(kept, np.bool_)
        shares = b.cast(kept, x)
        terms = b.Mul(x, shares) if b.keras.is_2 else b.Where(kept, x, 0)
        total = b.ReduceSum(terms, steps, keepdims=keepdims)
        return b.Div(total, b.ReduceSum(shares, steps, keepdims=keepdims))
    if rank(x) == 3:  # a sequence is no feature map, and must not be moved as one
        reduction = "ReduceMax" if operator == "Max" else "ReduceMean"
        return b.op(reduction, x, steps, keepdims=keepdims)
    y = b.op(f"Global{operator}Pool", b.channels_first(layer, x))
    return b.channels_back(layer, y) if layer.keepdims else b.Flatten(y)
