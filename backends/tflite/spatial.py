"""Convolutions, pools and resizing, all channels last. A sequence is an image of one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from irconv.backends.tflite.elementwise import FLOATS_ONLY
from irconv.backends.tflite.graph import Graph, Size, lowering
from irconv.backends.tflite.layers import bias_or_zeros
from irconv.backends.tflite.program import Shape, Tensor
from irconv.core import weights
from irconv.core.graph import dims, is_constant, rank, required
from irconv.core.ops import limits, resizing, windows
from irconv.core.ops.operators import plain_kind
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.support import Limit
from irconv.core.ops.windows import Spread, Window

_SAME, _VALID = 0, 1
_FREE_FILTERS = Limit(
    "a free number of filters",
    lambda node: not all(isinstance(size, int) for size in dims(required(node, 1))),
)
_USUAL = limits.FEATURE_MAP_RANK, limits.FREE_KERNEL, _FREE_FILTERS, *FLOATS_ONLY


def _kernel(g: Graph, kernel: ir.Value, order: Sequence[int]) -> Tensor:
    """The kernel with its axes in this order. That of a sequence gets a height of 1."""
    is_flat = rank(kernel) == 3
    if not is_constant(kernel):
        return g.transpose(g.expand_dims(g[kernel], 2) if is_flat else g[kernel], order)
    shape = list(weights.shape_of(kernel))
    shape[2:2] = [1] * is_flat
    return g[weights.transpose(weights.reshape(kernel, shape), order)]


def _as_image(g: Graph, node: ir.Node, apply: Callable[[Tensor, Shape], Tensor]) -> Tensor:
    """`apply` gets the input and the shape of the result, with at least four axes."""
    x, after = g[required(node)], dims(node.outputs[0])
    if x.rank > 3:
        return apply(x, after)
    return g.squeeze(apply(g.expand_dims(x, 1), (after[0], 1, *after[1:])), 1)


def _by_axis(name: str, numbers: Sequence[int]) -> dict[str, int]:
    """Options such as `strideH` and `strideW`."""
    numbers = [1, *numbers] if len(numbers) == 1 else numbers
    return {name.format(x): n for x, n in zip("WHD", reversed(numbers), strict=False)}


@lowering(
    "Conv", unless=[*_USUAL, limits.GROUPS_IN_3D, limits.EXPLICIT_PADS], reads=windows.ATTRIBUTES
)
def convolution(
    g: Graph,
    node: ir.Node,
    x: ir.Value,
    kernel: ir.Value,
    bias: ir.Value | None = None,
    *,
    group: int,
) -> Tensor:
    window, filters = Window.of(node), g[kernel].shape[0]
    options = _by_axis("stride{}", window.strides) | _by_axis("dilation{}Factor", window.dilations)
    options["padding"] = _SAME if window.is_padded else _VALID
    code, order = ("CONV_2D", [0, 2, 3, 1]) if window.rank < 3 else ("CONV_3D", [2, 3, 4, 1, 0])
    if group > 1 and dims(kernel)[1] == 1:
        code, order = "DEPTHWISE_CONV_2D", [1, 2, 3, 0]
        options["depthMultiplier"] = filters // group  # type: ignore[operator, assignment]
    held = _kernel(g, kernel, order), bias_or_zeros(g, bias, filters)
    return _as_image(g, node, lambda image, shape: g.op(code, [image, *held], shape, **options))


@lowering(
    "ConvTranspose",
    unless=[
        *_USUAL,
        limits.DILATION,
        limits.STRIDE_PAST_KERNEL,
        limits.GROUPS,
        limits.EXPLICIT_PADS,
    ],
    reads=[*windows.SPREAD_ATTRIBUTES, "group"],
)
def transposed(
    g: Graph, node: ir.Node, x: ir.Value, kernel: ir.Value, bias: ir.Value | None = None
) -> Tensor:
    spread, filters = Spread.of(node), dims(kernel)[1]
    assert isinstance(filters, int)
    options = _by_axis("stride{}", spread.strides)
    options["padding"] = _SAME if spread.is_padded else _VALID
    code, order = "TRANSPOSE_CONV", [1, 2, 3, 0]
    if spread.rank == 3:
        code, order = "CONV_3D_TRANSPOSE", [2, 3, 4, 1, 0]
    sizes: list[Size] = [1] * (spread.rank == 1)
    for axis, (span, stride) in enumerate(zip(spread.spans, spread.strides, strict=True), 1):
        size, growth = g.product([g.size(g[x], axis), stride]), span - stride
        if growth and not spread.is_padded:
            size = size + growth if isinstance(size, int) else g.ADD(size, growth)
        sizes.append(size)
    head = g.vector([g.size(g[x], 0), *sizes, filters]), _kernel(g, kernel, order)

    def apply(image: Tensor, shape: Shape) -> Tensor:
        inputs = [*head, image, bias_or_zeros(g, bias, filters)]
        return g.op(code, inputs, shape, image.dtype, **options)

    return _as_image(g, node, apply)


_POOL = limits.rank_outside(3, 4), limits.DILATION, *FLOATS_ONLY, limits.EXPLICIT_PADS


@lowering("MaxPool", unless=_POOL, reads=[*windows.ATTRIBUTES, "storage_order"])
@lowering("AveragePool", unless=_POOL, reads=[*windows.ATTRIBUTES, "count_include_pad"])
def pool(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    window = Window.of(node)
    code = "MAX_POOL_2D" if plain_kind(node) == "MaxPool" else "AVERAGE_POOL_2D"
    options = _by_axis("stride{}", window.strides)
    options["filterHeight"], options["filterWidth"] = (1, *window.kernel)[-2:]
    options["padding"] = _SAME if window.is_padded or any(window.overhang) else _VALID
    if code == "AVERAGE_POOL_2D" and options["padding"] == _VALID:
        for axis, span in enumerate(window.kernel, 1):
            if span > 1 and isinstance(size := g.size(g[x], axis), Tensor):
                # XNNPACK would average a smaller map with pixels that are not there.
                g.require(g.GREATER_EQUAL(size, span))
    return _as_image(g, node, lambda image, shape: g.op(code, [image], shape, **options))


@lowering("LRN", unless=[limits.EVEN_SIZE, limits.IMAGE_RANK, *FLOATS_ONLY])
def local_response(
    g: Graph, node: ir.Node, x: ir.Value, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    options = {"radius": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
    return g.LOCAL_RESPONSE_NORMALIZATION(g[x], **options)


@lowering(
    "DepthToSpace",
    "SpaceToDepth",
    unless=[
        limits.SINGLE_PIXEL_BLOCKS,
        limits.DEPTH_LAST,
        limits.DtypeLimit(["bool", "float64", "int16"]),
    ],
    reads=["mode"],
)
def blocks(g: Graph, node: ir.Node, x: ir.Value, *, blocksize: int) -> Tensor:
    code = "DEPTH_TO_SPACE" if plain_kind(node) == "DepthToSpace" else "SPACE_TO_DEPTH"
    return g.op(code, [g[x]], dims(node.outputs[0]), blockSize=blocksize)


@lowering("Resize", unless=[resizing.NOT_TENSORFLOWS, *FLOATS_ONLY], reads=resizing.ATTRIBUTES)
def resize(g: Graph, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> Tensor:
    plan, stated, listed = Resizing.of(node), resizing.given(node, 3), resizing.listed_axes(node)
    assert plan is not None
    sizes: list[Size] = []
    for axis, side in enumerate(plan.after):
        size = g.size(g[x], axis + 1)
        if isinstance(side, int):
            size = side
        elif plan.factors:
            size = g.product([size, plan.factors[axis]])
        elif stated is not None and axis + 2 in listed:
            size = g.item(g[stated], listed.index(axis + 2))
        sizes.append(size)
    inputs, after = [g[x], g.vector(sizes)], dims(node.outputs[0])
    if plan.mode == "nearest":
        return g.op("RESIZE_NEAREST_NEIGHBOR", inputs, after, halfPixelCenters=True)
    corners, centres = (plan.coordinates == name for name in ("align_corners", "half_pixel"))
    return g.op("RESIZE_BILINEAR", inputs, after, alignCorners=corners, halfPixelCenters=centres)
