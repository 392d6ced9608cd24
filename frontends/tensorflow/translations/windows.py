"""Convolutions, pools and patches, with TensorFlow's padding at every size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates


class _Layout:
    """The channel and spatial axes of the node that is being translated."""

    def __init__(self, b: Builder) -> None:
        self.b, self.count = b, 3 if "3D" in b.operator else 2
        self.is_first = b.attribute("data_format", "NHWC").startswith("NC")
        self.channels = 1 if self.is_first else self.count + 1
        self.spatial = [axis for axis in range(1, self.count + 2) if axis != self.channels]
        self.padding = b.attribute("padding")

    def sizes(self, x: Tensor) -> list[Any]:
        return [x.shape[axis] if x.has_rank else None for axis in self.spatial]

    def steps(self, name: str, given: Tensor | None = None) -> list[int]:
        """The spatial part of an attribute such as `strides`, or of the input that holds it."""
        every = self.b.attribute(name) if given is None else given.ints(name)
        every = every or [1] * (self.count + 2)
        require(every[0] == every[self.channels] == 1, "It slides over the batch or the channels.")
        return [every[axis] for axis in self.spatial]

    def explicit_pads(self) -> list[int]:
        pairs = self.b.attribute("explicit_paddings")
        return [pairs[2 * axis + side] for side in (0, 1) for axis in self.spatial]

    def enter(self, x: Tensor) -> Tensor:
        return x if self.is_first else self.b.Transpose(x, perm=[0, self.channels, *self.spatial])

    def leave(self, y: Tensor) -> Tensor:
        return y if self.is_first else self.b.Transpose(y, perm=[0, *range(2, self.count + 2), 1])

    def kernel(self, weights: Tensor) -> Tensor:
        return self.b.Transpose(weights, perm=[self.count + 1, self.count, *range(self.count)])


def _window(kernel: Tensor) -> list[int]:
    sizes = kernel.shape[:-2]
    require(None not in sizes, "The size of its kernel is free.")
    return [size or 0 for size in sizes]


def _spans(window: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * rate + 1 for size, rate in zip(window, dilations, strict=True)]


def _fixed_pads(
    layout: _Layout, x: Tensor, spans: list[int], strides: list[int]
) -> list[int] | None:
    """ONNX's `pads`, or None if they depend on a free size."""
    if layout.padding != "SAME":
        return layout.explicit_pads() if layout.padding == "EXPLICIT" else [0] * 2 * layout.count
    totals = []
    for size, span, stride in zip(layout.sizes(x), spans, strides, strict=True):
        if size is None and stride > 1 and span > 1:
            return None
        totals.append(max(span - 1 - ((size or 1) - 1) % stride, 0))
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _pad_same(
    layout: _Layout, x: Tensor, spans: list[int], strides: list[int], fill: float
) -> Tensor:
    b = layout.b
    remainders = b.Mod(b.Gather(b.Shape(x), layout.spatial) - 1, strides)
    totals = b.Max(np.array(spans) - 1 - remainders, 0)
    zeros = ([0, 0], []) if layout.is_first else ([0], [0])
    before, after = ([zeros[0], side, zeros[1]] for side in (totals / 2, totals - totals / 2))
    return b.Pad(x, b.vector(*(part for part in (*before, *after) if part != [])), fill)


def _padded(
    layout: _Layout, x: Tensor, window: list[int], spans: list[int], strides: list[int], fill: float
) -> tuple[Tensor, dict[str, Any]]:
    """The channels-first input and its padding attributes, which are empty if a Pad was added."""
    if (pads := _fixed_pads(layout, x, spans, strides)) is not None:
        return layout.enter(x), {"pads": pads if any(pads) else None}
    # onnxruntime's auto_pad takes no dilation, and goes negative where a stride is past the window.
    if spans == window and all(span >= s for span, s in zip(spans, strides, strict=True)):
        return layout.enter(x), {"auto_pad": "SAME_UPPER"}
    return layout.enter(_pad_same(layout, x, spans, strides, fill)), {}


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolve(b: Builder, x: Tensor, kernel: Tensor, *bias: Tensor) -> Tensor:
    layout, window = _Layout(b), _window(kernel)
    strides, dilations = layout.steps("strides"), layout.steps("dilations")
    channels = x.shape[layout.channels] if x.has_rank else None
    width, depth = kernel.shape[-2:]
    if b.operator == "DepthwiseConv2dNative":
        require(width and depth, "The number of its channels is free.")
        assert width and depth
        groups = channels or width // (b.attribute("depth_multiplier") or 1)
        kernel = b.Reshape(kernel, [*window, 1, width * depth])
    else:
        groups = channels // width if channels and width else 1
    x, padding = _padded(layout, x, window, _spans(window, dilations), strides, 0)
    settings = {"kernel_shape": window, "strides": strides, "dilations": dilations, **padding}
    return layout.leave(b.Conv(x, layout.kernel(kernel), *bias, group=groups, **settings))


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def convolve_transposed(
    b: Builder, shape: Tensor, kernel: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The result has the size that `shape` asks for. Only TFLite's operator has a bias."""
    layout, window = _Layout(b), _window(kernel)
    strides, dilations = layout.steps("strides"), layout.steps("dilations")
    settings = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    spans = np.array(_spans(window, dilations))
    channels = x.shape[layout.channels] if x.has_rank else None
    depth, width = b.outputs[0].shape[layout.channels], kernel.shape[-2]
    require(not (depth and width) or depth == width, "It has groups.")
    require(channels is None or kernel.shape[-1] in (None, channels), "It has groups.")
    sizes, wanted = layout.sizes(x), layout.sizes(b.outputs[0])
    starts: Any = np.zeros(layout.count, np.int64)
    if layout.padding == "EXPLICIT":
        starts = np.array(layout.explicit_pads()[: layout.count])
    operands = layout.enter(x), layout.kernel(kernel)
    if None not in (*sizes, *wanted):
        excess = (np.array(sizes) - 1) * strides + spans - wanted
        if layout.padding == "SAME":
            starts = np.maximum(excess, 0) // 2
        ends = excess - starts
        pads = [*starts.tolist(), *np.maximum(ends, 0).tolist()]
        extra = np.maximum(-ends, 0).tolist()
        y = layout.leave(b.ConvTranspose(*operands, pads=pads, output_padding=extra, **settings))
    else:
        # The result's size is open by less than a stride: make the longest, and crop.
        extra = np.array(strides) - 1
        if layout.padding == "SAME":
            extra = np.maximum(np.array(strides) - spans, 0)
        y = layout.leave(b.ConvTranspose(*operands, output_padding=extra.tolist(), **settings))
        asked = b.vector(shape)
        lengths = asked if shape.shape == [2] else b.Gather(asked, layout.spatial)
        if layout.padding == "SAME":
            starts = b.Max(spans - 1 - b.Mod(lengths - 1, strides), 0) / 2
        y = b.Slice(y, starts, starts + lengths, layout.spatial)
    return y if bias is None else y + bias


@translates("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(b: Builder, x: Tensor, ksize: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    layout, dtype, is_max = _Layout(b), x.dtype, b.operator.startswith("Max")
    window, strides = layout.steps("ksize", ksize), layout.steps("strides", steps)
    if x.is_integer:
        require(is_max and dtype.itemsize < 8, f"No float holds every {dtype.name} that it pools.")
        x = b.cast(x, np.float32 if dtype.itemsize < 4 else np.float64)
    padded, padding = _padded(layout, x, window, window, strides, -np.inf if is_max else 0)
    settings = {"kernel_shape": window, "strides": strides, **padding}
    y = b.op("MaxPool" if is_max else "AveragePool", padded, **settings)
    if not is_max and not padding:  # the zeros must not count
        inside = _pad_same(layout, b.Expand(b.tensor(1, dtype), b.Shape(x)), window, strides, 0)
        y = y / b.AveragePool(layout.enter(inside), **settings)
    return b.cast(layout.leave(y), dtype)


@translates("ExtractImagePatches")
def extract_patches(b: Builder, x: Tensor) -> Tensor:
    """Gathers the patches. tf2onnx convolves, which spreads infinities and fixes sizes."""
    layout, channels = _Layout(b), x.shape[3]
    window, strides, rates = map(layout.steps, ("ksizes", "strides", "rates"))
    spans = _spans(window, rates)
    if (pads := _fixed_pads(layout, x, spans, strides)) is None:
        x = _pad_same(layout, x, spans, strides, 0)
    elif any(pads):
        x = b.Pad(x, [0, *pads[:2], 0, 0, *pads[2:], 0])
    y = x
    for index in (1, 0):
        corners = b.Range(0, b.size(x, index + 1) - (spans[index] - 1), strides[index])
        places = b.Unsqueeze(corners, [1]) + np.arange(0, spans[index], rates[index])
        y = b.Gather(y, places, axis=index + 1)
    depth = -1 if channels is None else window[0] * window[1] * channels
    return b.Reshape(b.Transpose(y, perm=[0, 1, 3, 2, 4, 5]), [0, 0, 0, depth])
