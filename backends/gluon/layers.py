"""Convolutions, pools, normalisations and resizing."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from irconv import backend as b
from irconv.backend import call, dims, limits, number, one_or_all, rank, unless

from .printer import Printer, lowering

_STORED = [limits.COMPUTED_WEIGHTS]
_CONV = [*_STORED, limits.FEATURE_MAP_RANK, limits.UNEVEN_PADS]
_POOL = [limits.FEATURE_MAP_RANK, limits.INTEGERS, limits.DILATION, limits.UNEVEN_PADS]


@lowering("Conv", unless=_CONV, reads=b.WINDOW_ATTRIBUTES)
@lowering("ConvTranspose", unless=[*_CONV, limits.DILATION], reads=b.SPREAD_ATTRIBUTES)
@lowering("ConvTranspose", unless=[*_CONV, limits.IMAGE_RANK], reads=b.SPREAD_ATTRIBUTES)
def convolution(
    p: Printer, node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None = None, *, group: int
) -> str:
    transposed = b.kind(node) == "ConvTranspose"
    geometry = b.Spread.of(node) if transposed else b.Window.of(node)
    pairs = (geometry.crops if isinstance(geometry, b.Spread) else geometry.pads) or ()
    outer, inner = dims(w)[0], dims(w)[1] * group
    code = call(
        f"nn.Conv{geometry.rank}D{'Transpose' if transposed else ''}",
        inner if transposed else outer,
        one_or_all(geometry.kernel),
        strides=unless(one_or_all(geometry.strides), 1),
        padding=unless(one_or_all([before for before, _ in pairs]), 0),
        output_padding=unless(one_or_all([before - after for before, after in pairs]), 0),
        dilation=unless(one_or_all(geometry.dilations), 1),
        groups=unless(group, 1),
        use_bias=None if bias else False,
        in_channels=outer if transposed else inner,
    )
    return p.layer(node, "conv", code, weight=w, bias=bias)


@b.limit("ceil_mode and a last window that may start in the padding")
def _DROPPED_WINDOW(node: ir.Node) -> bool:
    window = b.Window.of(node)
    axes = zip(window.sizes, window.spans, window.strides, window.reach or (), strict=False)
    return any(window.overhang) and any(
        (size + sum(pads) - span) % stride if isinstance(size, int) else stride > span - pads[0]
        for size, span, stride, pads in axes
    )


@lowering(
    "MaxPool",
    "AveragePool",
    unless=[*_POOL, limits.WIDE_PADS, _DROPPED_WINDOW],
    reads=[*b.WINDOW_ATTRIBUTES, "storage_order"],
)
def pool(p: Printer, node: ir.Node, x: ir.Value, *, count_include_pad: int = 1) -> str:
    window = b.Window.of(node)
    code = call(
        f"nn.{'Max' if b.kind(node) == 'MaxPool' else 'Avg'}Pool{window.rank}D",
        one_or_all(window.kernel),
        strides=unless(one_or_all(window.strides), one_or_all(window.kernel)),
        padding=unless(one_or_all([before for before, _ in window.pads or ()]), 0),
        ceil_mode=unless(any(window.overhang), False),
        count_include_pad=unless(bool(count_include_pad) or not window.is_padded, True),
    )
    return p.layer(node, "pool", code)


@b.limit("a map that may be too large for one running total")
def _LARGE_MAP(node: ir.Node) -> bool:
    return b.has_large_maps(x := b.required(node), range(2, rank(x)))


@lowering("GlobalAveragePool", unless=[limits.FEATURE_MAP_RANK, _LARGE_MAP])
def global_pool(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return p.layer(node, "global_pool", call(f"nn.GlobalAvgPool{rank(x) - 2}D"))


def _shares_in_part(node: ir.Node) -> bool:
    """Whether another node shares only some of these weights. Gluon can tie all or none."""
    users = (user for weight in node.inputs[1:] if weight for user in weight.consumers())
    return any((b.kind(user), user.inputs[1:]) != (b.kind(node), node.inputs[1:]) for user in users)


@lowering(b.LINEAR, unless=[*_STORED, limits.INTEGERS, limits.rank_outside(2, 6)])
def dense(p: Printer, node: ir.Node, x: ir.Value, w: ir.Value, bias: ir.Value | None = None) -> str:
    flatten = unless(rank(x) == 2, True)
    if p.is_trainable and _shares_in_part(node):
        sizes = {"num_hidden": dims(w)[0], "no_bias": None if bias else True}
        return call("F.FullyConnected", p[x], p[w], bias and p[bias], **sizes, flatten=flatten)
    settings = {"use_bias": None if bias else False, "flatten": flatten}
    code = call("nn.Dense", dims(w)[0], **settings, in_units=dims(w)[1])
    return p.layer(node, "dense", code, weight=w, bias=bias)


@b.limit("other axes than the last, or no shift")
def _UNUSUAL_LAYER_NORM(node: ir.Node) -> bool:
    return [value and rank(value) for value in node.inputs[1:]] != [1, 1]


@lowering("BatchNormalization", unless=[*_STORED, limits.rank_outside(2, 5)], reads=["momentum"])
@lowering("InstanceNormalization", unless=_STORED)
@lowering(
    "LayerNormalization",
    unless=[*_STORED, limits.BROADCAST_GAIN, _UNUSUAL_LAYER_NORM],
    reads=["axis", "stash_type"],
)
def norm(p: Printer, node: ir.Node, x: ir.Value, *state: ir.Value, epsilon: float) -> str:
    name = b.kind(node).removesuffix("alization")
    code = call(
        f"nn.{name}",
        momentum=unless(number(b.attribute(node, "momentum", 0.9)), 0.9),
        epsilon=unless(number(epsilon), 1e-5),
        scale=unless(name == "InstanceNorm", False),
        use_global_stats=unless(bool(b.behaviour(node, b.Kind.FIXED_STATISTICS)), False),
        in_channels=dims(state[0])[0],
    )
    if name == "InstanceNorm" and _LARGE_MAP.applies(node):  # this one compensates its sums
        code = call("nn.GroupNorm", dims(state[0])[0], epsilon=unless(number(epsilon), 1e-5))
    keys = "gamma", "beta", "running_mean", "running_var"
    return p.layer(node, "norm", code, **dict(zip(keys, state, strict=False)))


@lowering("LRN", unless=[limits.EVEN_SIZE, limits.IMAGE_RANK])
def local_response(
    p: Printer, node: ir.Node, x: ir.Value, *, size: int, alpha: float, beta: float, bias: float
) -> str:
    settings = {"alpha": number(alpha), "beta": number(beta), "knorm": number(bias)}
    return call("F.LRN", p[x], **settings, nsize=size)


@lowering("PRelu", unless=[limits.INTEGERS])
def prelu(p: Printer, node: ir.Node, x: ir.Value, slope: ir.Value) -> str:
    aligned = (*[1] * (rank(x) - rank(slope)), *dims(slope))
    if b.is_constant(slope) and rank(x) > 1 and {aligned[0], *aligned[2:]} == {1}:
        code = call("nn.PReLU", in_channels=unless(aligned[1], 1))
        return p.layer(node, "prelu", code, alpha=b.reshape_weight(slope, [-1]))
    return f"F.relu({p[x]}) + F.broadcast_mul(F.minimum({p[x]}, 0), {p[slope]})"


@lowering("Dropout", unless=[limits.computed("ratio", 1)], reads=["seed"])
def dropout(p: Printer, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> str:
    rate = b.array(ratio).item() if ratio else 0.5
    return p.layer(node, "dropout", call("nn.Dropout", number(rate)))


@lowering(b.Kind.SHARED_DROPOUT.value)
def shared_dropout(
    p: Printer, node: ir.Node, x: ir.Value, *, rate: float, shared: Sequence[int] = ()
) -> str:
    axes = b.tuple_of(axis % rank(x) for axis in shared)
    return p.layer(node, "dropout", call("nn.Dropout", number(rate), axes=unless(axes, "()")))


@lowering(b.Kind.STOP_GRADIENT.value)
def stop_gradient(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"F.stop_gradient({p[x]})"


@b.limit("sampling that MXNet does not have")
def _UNUSUAL_SAMPLING(node: ir.Node) -> bool:
    if (plan := b.Resizing.of(node)) is None or plan.mode != "linear":
        return plan is None or plan.repeats is None
    # For a result of one pixel MXNet takes the first, where `half_pixel` takes the middle.
    shrinks = any(new == 1 != old for old, new in zip(plan.before, plan.after, strict=True))
    known = ["align_corners"] if shrinks else ["align_corners", "half_pixel"]
    return not (plan.coordinates in known and plan.follows_sizes and len(plan.before) == 2)


@lowering("Resize", unless=[_UNUSUAL_SAMPLING, limits.INTEGERS], reads=b.RESIZE_ATTRIBUTES)
def resize(p: Printer, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> str:
    plan, code = b.Resizing.of(node), p[x]
    assert plan is not None
    if plan.repeats:
        if plan.repeats == plan.repeats[:1] * 2:
            return call("F.UpSampling", code, scale=plan.repeats[0], sample_type="'nearest'")
        return code + "".join(f".repeat({n}, axis={i})" for i, n in enumerate(plan.repeats, 2))
    # A size that is read from another tensor would keep the model from being hybridized.
    maps = (y for y in (*p.expressions, *p.inputs) if rank(y) == 4 and dims(y)[2:] == plan.after)
    size: dict[str, object]
    if plan.factors:
        size = dict(zip(("scale_height", "scale_width"), plan.factors, strict=True))
    elif not all(isinstance(n, int) for n in plan.after) and (like := next(maps, None)):
        size = {"like": p[like], "mode": "'like'"}
    else:
        size = dict(zip(("height", "width"), b.resize_target(p, node), strict=True))
    corners = unless(plan.coordinates == "align_corners", True)
    return call("F.contrib.BilinearResize2D", code, **size, align_corners=corners)
