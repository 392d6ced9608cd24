"""Layers with weights, other than convolutions."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.literals import call, number, one_or_all, tuple_of, unless
from irconv.backends.torch.printer import Printer, lowering, unusual_dtype
from irconv.core import limits, provenance, weights
from irconv.core.graph import dims, is_constant, is_float, rank, required, scalar
from irconv.core.operators import ATTENTION, LINEAR, RMS_NORM, is_placeholder, unusual_scale
from irconv.core.support import limit

_FIXED = [limits.COMPUTED_WEIGHTS, limits.MIXED_DTYPES]


def _epsilon(epsilon: float) -> object:
    return unless(number(epsilon), 1e-5)


def _is_bare(gain: ir.Value, shift: ir.Value | None = None) -> bool:
    """A norm that had no parameters in the source gets none to train."""
    return is_placeholder(gain, 1) and is_placeholder(shift, 0)


@lowering(LINEAR)
def linear(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> str:
    if p.upcasts or not all(is_constant(value) for value in (weight, bias) if value):
        return call("F.linear", p[x], p[weight], bias and p[bias])
    code = call(
        "nn.Linear", *dims(weight)[::-1], bias=unless(bool(bias), True), dtype=unusual_dtype(x)
    )
    return f"{p.layer(node, 'linear', code, weight=weight, bias=bias)}({p[x]})"


@lowering("BatchNormalization", unless=[*_FIXED, limits.rank_outside(2, 5)])
def batch_norm(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    *,
    epsilon: float,
    momentum: float,
) -> str:
    name = f"nn.BatchNorm{max(rank(x) - 2, 1)}d"
    update = unless(round(1 - momentum, 6) if provenance.is_trained(mean) else 0.1, 0.1)
    held = {} if _is_bare(gain, shift) else {"weight": gain, "bias": shift}
    settings = {"eps": _epsilon(epsilon), "momentum": update, "affine": unless(bool(held), True)}
    code = call(name, *dims(gain), **settings, dtype=unusual_dtype(x))
    layer = p.layer(node, "norm", code, **held, running_mean=mean, running_var=variance)
    return f"{layer}({p[x]})"


@limit("a single pixel")
def _SINGLE_PIXEL(node: ir.Node) -> bool:
    return all(size == 1 for size in dims(required(node))[2:])


@limit("a batch that the data may leave empty")
def _NO_SAMPLES(node: ir.Node) -> bool:
    return 0 in limits.emptied_axes(required(node))


@lowering(
    "InstanceNormalization", unless=[*_FIXED, limits.FEATURE_MAP_RANK, _SINGLE_PIXEL, _NO_SAMPLES]
)
def instance_norm(
    p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, shift: ir.Value, *, epsilon: float
) -> str:
    if _is_bare(gain, shift):
        return call("F.instance_norm", p[x], eps=_epsilon(epsilon))
    name = f"nn.InstanceNorm{rank(x) - 2}d"
    code = call(name, *dims(gain), eps=_epsilon(epsilon), affine=True, dtype=unusual_dtype(x))
    return f"{p.layer(node, 'norm', code, weight=gain, bias=shift)}({p[x]})"


@lowering("GroupNormalization", unless=[*_FIXED, _SINGLE_PIXEL], reads=["stash_type"])
def group_norm(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value,
    *,
    epsilon: float,
    num_groups: int,
) -> str:
    # PyTorch's channels-last kernel loses the variance beside a large mean.
    data = f"{p[x]}.contiguous()" if p.job.moves_channels and rank(x) > 3 else p[x]
    if _is_bare(gain, shift):
        return call("F.group_norm", data, num_groups, eps=_epsilon(epsilon))
    code = call(
        "nn.GroupNorm", num_groups, *dims(gain), eps=_epsilon(epsilon), dtype=unusual_dtype(x)
    )
    return f"{p.layer(node, 'norm', code, weight=gain, bias=shift)}({data})"


@lowering("LayerNormalization", unless=[limits.BROADCAST_GAIN], reads=["axis", "stash_type"])
def layer_norm(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value | None = None,
    *,
    epsilon: float,
) -> str:
    shape = weights.shape_of(gain)
    if _is_bare(gain, shift):
        return call("F.layer_norm", p[x], tuple_of(shape), eps=_epsilon(epsilon))
    if not all(is_constant(value) for value in (gain, shift) if value):
        return call(
            "F.layer_norm",
            p[x],
            tuple_of(shape),
            p[gain],
            shift and p[shift],
            eps=_epsilon(epsilon),
        )
    size = one_or_all(shape) if len(shape) == 1 else tuple_of(shape)
    bias = unless(bool(shift), True)
    code = call("nn.LayerNorm", size, eps=_epsilon(epsilon), bias=bias, dtype=unusual_dtype(x))
    return f"{p.layer(node, 'norm', code, weight=gain, bias=shift)}({p[x]})"


@lowering(RMS_NORM, unless=[limits.COMPUTED_WEIGHTS])
def rms_norm(p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, *, epsilon: float) -> str:
    if _is_bare(gain):
        return call("F.rms_norm", p[x], tuple_of(dims(gain)), eps=number(epsilon))
    code = call("nn.RMSNorm", *dims(gain), eps=number(epsilon), dtype=unusual_dtype(x))
    return f"{p.layer(node, 'norm', code, weight=gain)}({p[x]})"


@lowering(ATTENTION, unless=[limits.NAN_ROWS], reads=["scale", "shut_rows"])
def attention(
    p: Printer,
    node: ir.Node,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None = None,
    *,
    causal: int,
    groups: int,
) -> str:
    scale = unusual_scale(node)
    return call(
        "F.scaled_dot_product_attention",
        p[q],
        p[k],
        p[v],
        attn_mask=mask
        and p[mask] + f".to({p[q]}.dtype)" * (is_float(mask) and not is_constant(mask)),
        is_causal=unless(bool(causal), False),
        scale=unless(scale and number(scale), None),
        enable_gqa=unless(groups > 1, False),
    )


@limit("a slope that is not one per channel")
def _NOT_PER_CHANNEL(node: ir.Node) -> bool:
    x, slope = required(node), required(node, 1)
    aligned = enumerate((*[1] * (rank(x) - rank(slope)), *dims(slope)))
    return any(size != 1 for axis, size in aligned if axis != 1)


@lowering("PRelu", unless=[limits.COMPUTED_WEIGHTS, limits.INTEGERS, _NOT_PER_CHANNEL])
def prelu(p: Printer, node: ir.Node, x: ir.Value, slope: ir.Value) -> str:
    slope = weights.reshape(slope, [-1])
    code = call("nn.PReLU", unless(dims(slope)[0], 1), dtype=unusual_dtype(x))
    return f"{p.layer(node, 'prelu', code, weight=slope)}({p[x]})"


@lowering("Dropout", unless=[limits.computed("ratio", 1)], reads=["seed"])
def dropout(p: Printer, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> str:
    code = call("nn.Dropout", ratio and number(scalar(ratio)))
    return f"{p.layer(node, 'dropout', code)}({p[x]})"
