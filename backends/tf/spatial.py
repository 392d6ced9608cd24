"""Convolutions, pools and resizing, all channels last."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, lowering, tf
from irconv.core import weights
from irconv.core.graph import dims, is_constant, rank
from irconv.core.ops import limits, resizing, windows
from irconv.core.ops.operators import plain_kind
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.windows import Spread, Window


def _kernel(g: Graph, kernel: ir.Value, shape: list[int] | None = None) -> Tensor:
    """The kernel in TensorFlow's axis order, reshaped to `shape` if that is given."""
    order = (*range(2, rank(kernel)), 1, 0)
    if is_constant(kernel):
        moved = weights.transpose(kernel, order)
        return g[weights.reshape(moved, shape) if shape else moved]
    filters = tf.transpose(g[kernel], order)
    return tf.reshape(filters, shape) if shape else filters


def _biased(g: Graph, y: Tensor, bias: ir.Value | None) -> Tensor:
    return y if bias is None else tf.nn.bias_add(y, g[bias])


@lowering("Conv", unless=limits.CHANNELS_LAST_CONV, reads=windows.ATTRIBUTES)
def convolution(
    g: Graph,
    node: ir.Node,
    x: ir.Value,
    kernel: ir.Value,
    bias: ir.Value | None = None,
    *,
    group: int,
) -> Tensor:
    window = Window.of(node)
    padding = "SAME" if window.is_padded else "VALID"
    if group > 1 and dims(kernel)[1] == 1:
        flat = window.rank == 1  # TensorFlow has no depthwise convolution in one dimension
        height = [1] if flat else []
        filters = _kernel(g, kernel, [*height, *window.kernel, group, -1])
        strides, dilations = [1, *window.strides[:1] * 2, 1], [*height, *window.dilations]
        image = tf.expand_dims(g[x], 1) if flat else g[x]
        y = tf.nn.depthwise_conv2d(image, filters, strides, padding, dilations=dilations)
        return _biased(g, tf.squeeze(y, 1) if flat else y, bias)
    convolve = [tf.nn.conv1d, tf.nn.conv2d, tf.nn.convolution][window.rank - 1]
    y = convolve(
        g[x], _kernel(g, kernel), list(window.strides), padding, dilations=list(window.dilations)
    )
    if group > 1 and bias is not None:  # TensorFlow would fuse BiasAdd into a kernel without groups
        return y - tf.negative(g[bias])
    return _biased(g, y, bias)


@lowering(
    "ConvTranspose",
    unless=limits.CHANNELS_LAST_CONV_TRANSPOSE,
    reads=[*windows.SPREAD_ATTRIBUTES, "group"],
)
def transposed(
    g: Graph, node: ir.Node, x: ir.Value, kernel: ir.Value, bias: ir.Value | None = None
) -> Tensor:
    spread, filters = Spread.of(node), _kernel(g, kernel)
    growth = [
        0 if spread.is_padded else span - stride
        for span, stride in zip(spread.spans, spread.strides, strict=True)
    ]
    sizes = tf.shape(g[x])[:-1] * [1, *spread.strides] + [0, *growth]
    shape = tf.concat([sizes, tf.shape(filters)[-2:-1]], 0)
    convolve = getattr(tf.nn, f"conv{spread.rank}d_transpose")
    padding = "SAME" if spread.is_padded else "VALID"
    return _biased(g, convolve(g[x], filters, shape, list(spread.strides), padding), bias)


@lowering("MaxPool", unless=limits.CHANNELS_LAST_POOL, reads=[*windows.ATTRIBUTES, "storage_order"])
@lowering(
    "AveragePool",
    unless=limits.CHANNELS_LAST_POOL,
    reads=[*windows.ATTRIBUTES, "count_include_pad"],
)
def pool(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    window = Window.of(node)
    function = tf.nn.max_pool if plain_kind(node) == "MaxPool" else tf.nn.avg_pool
    padding = "SAME" if window.is_padded or any(window.overhang) else "VALID"
    return function(g[x], list(window.kernel), list(window.strides), padding)


@lowering("LRN", unless=[limits.EVEN_SIZE, limits.IMAGE_RANK, limits.HALVES, limits.DOUBLES])
def local_response(
    g: Graph, node: ir.Node, x: ir.Value, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    return tf.nn.local_response_normalization(g[x], size // 2, bias, alpha / size, beta)


@lowering(
    "DepthToSpace",
    "SpaceToDepth",
    unless=[limits.SINGLE_PIXEL_BLOCKS, limits.DEPTH_LAST],
    reads=["mode"],
)
def blocks(g: Graph, node: ir.Node, x: ir.Value, *, blocksize: int) -> Tensor:
    function = tf.nn.depth_to_space if plain_kind(node) == "DepthToSpace" else tf.nn.space_to_depth
    return function(g[x], blocksize)


@lowering(
    "Resize",
    unless=[resizing.NOT_TENSORFLOWS, limits.INTEGERS, limits.HALVES, limits.DOUBLES],
    reads=resizing.ATTRIBUTES,
)
def resize(g: Graph, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> Tensor:
    plan, stated = Resizing.of(node), resizing.given(node, 3)
    assert plan is not None
    if all(isinstance(side, int) for side in plan.after):
        size = list(plan.after)
    elif plan.factors:
        size = tf.shape(g[x])[1:3] * plan.factors
    else:
        assert stated is not None
        wanted = dict(zip(resizing.listed_axes(node), tf.unstack(g[stated]), strict=True))
        size = tf.cast([wanted.get(axis, g.shape(x)[axis - 1]) for axis in (2, 3)], tf.int32)
    if plan.mode == "nearest":
        return tf.raw_ops.ResizeNearestNeighbor(images=g[x], size=size, half_pixel_centers=True)
    return tf.raw_ops.ResizeBilinear(
        images=g[x],
        size=size,
        align_corners=plan.coordinates == "align_corners",
        half_pixel_centers=plan.coordinates == "half_pixel",
    )
