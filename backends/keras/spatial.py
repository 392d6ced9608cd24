"""Convolutions, pools and resizing, all channels last."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras.layers import call_with_bias
from irconv.backends.keras.printer import Printer, lowering, shares_weights
from irconv.backends.printer import arguments
from irconv.backends.printer.calls import call, one_or_all, tuple_of, unless
from irconv.core import weights
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    only_reader,
    operand,
    present,
    rank,
    required,
)
from irconv.core.ops import limits, resizing, windows
from irconv.core.ops.operators import NEAREST, plain_kind, resized_axes
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.support import limit
from irconv.core.ops.windows import Spread, Window


def _padding(is_same: bool) -> object:
    return unless("'same'" if is_same else "'valid'", "'valid'")


def _pointwise_after(p: Printer, depthwise: ir.Node) -> ir.Node | None:
    """The 1x1 convolution that follows, if the two can become one SeparableConv."""
    node = only_reader(depthwise.outputs[0])
    if node is None or plain_kind(node) != "Conv" or not p.prints(node):
        return None
    if not all(map(is_constant, present(node)[1:])) or attribute(node, "group", 1) != 1:
        return None
    if not p.can_hold(required(node, 1), parameters.trains(required(depthwise, 1))):
        return None
    window = Window.of(node)
    plain = max(window.kernel) == 1 and not (window.is_strided or window.is_padded)
    return node if plain and not (shares_weights(node) or shares_weights(depthwise)) else None


@lowering(
    "Conv",
    unless=[*limits.CHANNELS_LAST_CONV, limits.GROUPS_WITH_COMPUTED_WEIGHTS],
    reads=windows.ATTRIBUTES,
)
@lowering(
    "ConvTranspose", unless=limits.CHANNELS_LAST_CONV_TRANSPOSE, reads=windows.SPREAD_ATTRIBUTES
)
def convolution(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    kernel: ir.Value,
    bias: ir.Value | None = None,
    *,
    group: int,
) -> str | None:
    transposed = plain_kind(node) == "ConvTranspose"
    geometry = Spread.of(node) if transposed else Window.of(node)
    settings = {
        "strides": unless(one_or_all(geometry.strides), 1),
        "padding": _padding(geometry.is_padded),
        "dilation_rate": unless(one_or_all(geometry.dilations), 1),
    }
    order = (*range(2, rank(kernel)), 1, 0)
    depthwise = group > 1 and dims(kernel)[1] == 1
    if p.is_standalone(kernel) or not all(is_constant(value) for value in (kernel, bias) if value):
        name = "ops.conv_transpose" if transposed else "ops.conv"
        if p.is_standalone(kernel):
            filters = p[weights.transpose(kernel, order)]
        else:
            filters = f"ops.transpose({p[kernel]}, {order})"
        if depthwise:
            name = "ops.depthwise_conv"
            filters = f"ops.reshape({filters}, {(*geometry.kernel, group, -1)})"
        if group > 1 and not depthwise:  # the function has no groups
            data = p.with_last_size(x, group * weights.shape_of(kernel)[1])
            pairs = f"zip(ops.split({data}, {group}, -1), ops.split({filters}, {group}, -1))"
            each = call(name, "part", "kernel", **settings)
            code = f"ops.concatenate([{each} for part, kernel in {pairs}], axis=-1)"
        else:
            code = call(name, p[x], filters, **settings)
        return f"{code} + {p[bias]}" if bias else code

    outer, inner, *_ = weights.shape_of(kernel)
    kernel, size = weights.transpose(kernel, order), one_or_all(geometry.kernel)
    name = f"Conv{geometry.rank}D{'Transpose' if transposed else ''}"
    given = [inner if transposed else outer, size]
    if depthwise:
        kernel = weights.reshape(kernel, [*geometry.kernel, group, -1])
        name, given = f"Depthwise{name}", [size]
        settings["depth_multiplier"] = unless(outer // group, 1)
    else:
        settings["groups"] = unless(group, 1)
    held, last = {"depthwise" if depthwise else "kernel": kernel}, node
    if depthwise and not bias and (pointwise := _pointwise_after(p, node)):
        p.absorbed.add(pointwise)
        held["pointwise"] = weights.transpose(required(pointwise, 1), order)
        name, given = f"SeparableConv{geometry.rank}D", [dims(held["pointwise"])[-1], size]
        last, bias = pointwise, operand(pointwise, 2)

    def make(own: ir.Value | None, activation: object) -> str:
        uses_bias = unless(bool(own), True)
        code = p.stock(x, name, *given, **settings, activation=activation, use_bias=uses_bias)
        layer = p.with_weights(node, "conv", code, held | {"bias": own})
        return call(layer, p.with_last_size(x, outer if transposed else inner * group))

    call_with_bias(p, last, kernel, bias, make)
    return None


@lowering("MaxPool", unless=limits.CHANNELS_LAST_POOL, reads=[*windows.ATTRIBUTES, "storage_order"])
@lowering(
    "AveragePool",
    unless=limits.CHANNELS_LAST_POOL,
    reads=[*windows.ATTRIBUTES, "count_include_pad"],
)
def pool(p: Printer, node: ir.Node, x: ir.Value) -> str:
    window = Window.of(node)
    size = one_or_all(window.kernel)
    strides = unless(one_or_all(window.strides), size)
    padding = _padding(window.is_padded or any(window.overhang))
    name = f"{plain_kind(node)}ing{window.rank}D"
    return p.layer(x, name, size, strides=strides, padding=padding)


@lowering(
    "DepthToSpace",
    "SpaceToDepth",
    unless=[limits.SINGLE_PIXEL_BLOCKS, limits.DEPTH_LAST],
    reads=["mode"],
)
def blocks(p: Printer, node: ir.Node, x: ir.Value, *, blocksize: int) -> str:
    name = "depth_to_space" if plain_kind(node) == "DepthToSpace" else "space_to_depth"
    return call(f"ops.{name}", p[x], blocksize)


@limit("sampling that Keras does not have")
def _UNUSUAL_SAMPLING(node: ir.Node) -> bool:
    plan = Resizing.of(node)
    if plan is None or plan.mode == "nearest":
        return plan is None or plan.repeats is None or len(plan.before) > 3
    bilinear = plan.mode == "linear" and len(plan.before) == 2 and plan.coordinates == "half_pixel"
    return not (bilinear and plan.follows_sizes)


@lowering(
    "Resize",
    unless=[_UNUSUAL_SAMPLING, limits.INTEGERS, limits.HALVES, limits.DOUBLES],
    reads=resizing.ATTRIBUTES,
)
def resize(p: Printer, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> str:
    plan = Resizing.of(node)
    assert plan is not None
    if plan.factors:
        smooth = unless("'nearest'" if plan.mode == "nearest" else "'bilinear'", "'nearest'")
        name = f"UpSampling{rank(x) - 2}D"
        return p.layer(x, name, one_or_all(plan.factors), interpolation=smooth)
    size = arguments.resize_target(p, node)
    if all(isinstance(side, int) for side in size):
        return p.layer(x, "Resizing", *size)
    return call("ops.image.resize", p[x], tuple_of(size))


@limit("other than linear resizing between fixed sizes")
def _NOT_LINEAR(node: ir.Node) -> bool:
    plan = Resizing.of(node)
    if plan is None or plan.mode != "linear" or not plan.follows_sizes:
        return True
    is_fixed = all(isinstance(size, int) and size > 1 for size in (*plan.before, *plan.after))
    return not is_fixed or plan.coordinates not in ("align_corners", "half_pixel")


@lowering(
    "Resize",
    unless=[_NOT_LINEAR, limits.INTEGERS, limits.HALVES],
    reads=resizing.ATTRIBUTES,
)
def resize_linear(p: Printer, node: ir.Node, x: ir.Value, *how: ir.Value | None) -> str:
    plan = Resizing.of(node)
    assert plan is not None
    corners = unless(plan.coordinates == "align_corners", False)
    return call(p.helper("resize_linear"), p[x], tuple_of(plan.after), align_corners=corners)


@lowering(NEAREST, reads=["channels_last"])
def nearest(p: Printer, node: ir.Node, x: ir.Value, sizes: ir.Value, *, centred: int) -> None:
    wanted = zip(resized_axes(node), p.sizes(sizes), strict=True)
    by_axis = f"{{{', '.join(f'{axis}: {size}' for axis, size in wanted)}}}"
    code = call(p.helper("resize_nearest"), p[x], by_axis, shift=unless(centred / 2, 0.0))
    p.compute(node.outputs, code)
