"""Convolutions, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import arguments
from irconv.backends.printer.calls import call, number, one_or_all, tuple_of, unless
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import weights
from irconv.core.graph import attribute, dims, is_constant, kind, rank, required
from irconv.core.ops import limits, resizing, windows
from irconv.core.ops.operators import ADAPTIVE_POOL, NEAREST, PIXEL_UNSHUFFLE
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.support import limit
from irconv.core.ops.windows import Spread, Window
from irconv.core.shapes.symbols import may_be_empty

_CONV = [limits.FEATURE_MAP_RANK, limits.FREE_KERNEL, limits.UNEVEN_PADS]
_POOL = [limits.FEATURE_MAP_RANK, limits.UNEVEN_PADS, limits.WIDE_PADS]


@lowering("Conv", unless=[*_CONV[:-1], limits.UNEVEN_BUT_NOT_SAME], reads=windows.ATTRIBUTES)
@lowering("ConvTranspose", unless=_CONV, reads=windows.SPREAD_ATTRIBUTES)
def convolution(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    kernel: ir.Value,
    bias: ir.Value | None = None,
    *,
    group: int,
) -> str:
    transposed = kind(node) == "ConvTranspose"
    geometry = Spread.of(node) if transposed else Window.of(node)
    pairs = (geometry.crops if isinstance(geometry, Spread) else geometry.pads) or ()
    settings = {
        "stride": unless(one_or_all(geometry.strides), 1),
        "padding": unless(one_or_all([before for before, _ in pairs]), 0),
        "output_padding": unless(one_or_all([before - after for before, after in pairs]), 0),
        "dilation": unless(one_or_all(geometry.dilations), 1),
        "groups": unless(group, 1),
    }
    if not transposed and limits.UNEVEN_PADS.applies(node):
        settings |= {"padding": "'same'", "output_padding": None}
    if is_constant(kernel):
        outer, inner, *_ = weights.shape_of(kernel)
        channels = (outer, inner * group) if transposed else (inner * group, outer)
        own = settings | {"bias": unless(bool(bias), True), "dtype": unusual_dtype(x)}
        name = f"nn.{kind(node)}{geometry.rank}d"
        code = call(name, *channels, one_or_all(geometry.kernel), **own)
        if layer := p.stock(node, "conv", code, {"weight": kernel, "bias": bias}):
            return f"{layer}({p[x]})"
    name = f"F.conv{'_transpose' if transposed else ''}{geometry.rank}d"
    return call(name, p[x], p[kernel], bias and p[bias], **settings)


@limit("a window in three dimensions that may be larger than the data")
def _OVERSIZED(node: ir.Node) -> bool:
    window = Window.of(node)
    sized = zip(window.sizes, window.spans, strict=True)
    return window.rank == 3 and any(
        size < span if isinstance(size, int) else window.is_padded for size, span in sized
    )


@lowering("MaxPool", unless=[*_POOL, limits.INTEGERS], reads=[*windows.ATTRIBUTES, "storage_order"])
@lowering(
    "AveragePool",
    unless=[limits.DILATION, *_POOL, _OVERSIZED, limits.HALVES],
    reads=windows.ATTRIBUTES,
)
def pool(p: Printer, node: ir.Node, x: ir.Value, *, count_include_pad: int = 1) -> str:
    window = Window.of(node)
    return call(
        f"F.{'max' if kind(node) == 'MaxPool' else 'avg'}_pool{window.rank}d",
        p[x],
        one_or_all(window.kernel),
        stride=unless(one_or_all(window.strides), one_or_all(window.kernel)),
        padding=unless(one_or_all([before for before, _ in window.pads or ()]), 0),
        dilation=unless(one_or_all(window.dilations), 1),
        ceil_mode=unless(any(window.overhang), False),
        count_include_pad=unless(bool(count_include_pad) or not window.is_padded, True),
    )


@lowering("GlobalAveragePool", unless=[limits.FEATURE_MAP_RANK])
def global_pool(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"F.adaptive_avg_pool{rank(x) - 2}d({p[x]}, 1)"


@lowering("LRN", unless=[limits.EVEN_SIZE, limits.IMAGE_RANK, limits.HALVES])
def local_response(
    p: Printer, node: ir.Node, x: ir.Value, *, size: int, alpha: float, beta: float, bias: float
) -> str:
    settings = {"alpha": (alpha, 1e-4), "beta": (beta, 0.75), "k": (bias, 1.0)}
    given = {name: unless(number(value), usual) for name, (value, usual) in settings.items()}
    return call("F.local_response_norm", p[x], size, **given)


@lowering("DepthToSpace", "SpaceToDepth", unless=[limits.DEPTH_FIRST], reads=["mode"])
@lowering(PIXEL_UNSHUFFLE, reads=["channels"])
def pixel_shuffle(p: Printer, node: ir.Node, x: ir.Value, *, blocksize: int) -> str:
    name = "F.pixel_shuffle" if kind(node) == "DepthToSpace" else "F.pixel_unshuffle"
    return call(name, p[x], blocksize)


@limit("sampling that F.interpolate does not have")
def _UNUSUAL_SAMPLING(node: ir.Node) -> bool:
    plan = Resizing.of(node)
    if plan is None or not 3 <= rank(required(node)) <= 5:
        return True
    if plan.mode == "nearest":
        return plan.repeats is None
    if plan.mode == "cubic" and (
        len(plan.before) != 2 or attribute(node, "cubic_coeff_a", -0.75) != -0.75
    ):
        return True
    return plan.coordinates not in ("align_corners", "half_pixel") or not plan.follows_sizes


def _repeats_exactly(factor: int) -> bool:
    """Whether `nearest` is exact. PyTorch multiplies by 1 / factor, so 41 / 41 falls below 1."""
    pixels = np.arange(2**12, dtype=np.float32)
    return bool((np.floor(pixels * factor * np.float32(1 / factor)) == pixels).all())


@lowering("Resize", unless=[_UNUSUAL_SAMPLING, limits.INTEGERS], reads=resizing.ATTRIBUTES)
def resize(p: Printer, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> str:
    plan = Resizing.of(node)
    assert plan is not None
    size = (
        {"scale_factor": one_or_all([float(factor) for factor in plan.factors])}
        if plan.factors
        else {"size": tuple_of(arguments.resize_target(p, node))}
    )
    prefix = ["", "bi", "tri"][len(dims(x)) - 3]
    name = plan.mode if plan.mode == "nearest" else prefix + plan.mode
    if name == "nearest" and not all(map(_repeats_exactly, plan.factors or ())):
        name = "nearest-exact"
    mode = unless(repr(name), "'nearest'")
    corners = unless(plan.coordinates == "align_corners", False)
    return call("F.interpolate", p[x], **size, mode=mode, align_corners=corners)


@limit("neither an image nor a volume, or one that may be empty")
def _UNUSUAL_MAP(node: ir.Node) -> bool:
    sizes = dims(required(node))
    return len(sizes) not in (4, 5) or any(size == 0 or may_be_empty(size) for size in sizes[1:])


@limit("the nearest pixel of a reflection, where PyTorch breaks ties the other way")
def _REFLECTED_TIES(node: ir.Node) -> bool:
    return (attribute(node, "mode"), attribute(node, "padding_mode")) == ("nearest", "reflection")


@lowering(
    "GridSample",
    unless=[
        _UNUSUAL_MAP,
        _REFLECTED_TIES,
        limits.INTEGERS,
        limits.HALVES,
        limits.MIXED_DTYPES,
        limits.attribute_outside("mode", "linear", "nearest"),
    ],
)
def grid_sample(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    grid: ir.Value,
    *,
    align_corners: int,
    mode: str,
    padding_mode: str,
) -> str:
    return call(
        "F.grid_sample",
        p[x],
        p[grid],
        mode=unless(repr("nearest" if mode == "nearest" else "bilinear"), "'bilinear'"),
        padding_mode=unless(repr(padding_mode), "'zeros'"),
        align_corners=bool(align_corners),  # PyTorch warns if it is left out
    )


@lowering(NEAREST)
def nearest(p: Printer, node: ir.Node, x: ir.Value, sizes: ir.Value, *, centred: int) -> str:
    mode = unless(repr("nearest-exact" if centred else "nearest"), "'nearest'")
    return call("F.interpolate", p[x], size=tuple_of(p.sizes(sizes)), mode=mode)


@lowering(ADAPTIVE_POOL)
def adaptive_pool(p: Printer, node: ir.Node, x: ir.Value, *, sizes: Sequence[int]) -> str:
    after = [int(size) or p.size(x, axis) for axis, size in enumerate(sizes, 2)]
    return call(f"F.adaptive_avg_pool{len(sizes)}d", p[x], one_or_all(after))
