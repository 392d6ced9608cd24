"""Linear layers, experts, attention with its masks and positions, and PReLU."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.calls import call, number, unless
from irconv.backends.printer.sizes import Size
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import weights
from irconv.core.graph import dims, is_constant, is_float, rank, required
from irconv.core.ops import limits
from irconv.core.ops.operators import (
    ATTENTION,
    BINCOUNT,
    CAUSAL_MASK,
    GROUPED_LINEAR,
    LINEAR,
    LOG_BUCKETS,
    ROTARY,
    unusual_scale,
)
from irconv.core.ops.support import limit


@lowering(LINEAR)
def linear(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> str:
    if not p.upcasts and is_constant(weight):
        settings = {"bias": unless(bool(bias), True), "dtype": unusual_dtype(x)}
        code = call("nn.Linear", *dims(weight)[::-1], **settings)
        if layer := p.stock(node, "linear", code, {"weight": weight, "bias": bias}):
            return f"{layer}({p[x]})"
    return call("F.linear", p[x], p[weight], bias and p[bias])


@lowering(GROUPED_LINEAR)
def grouped_linear(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, sizes: ir.Value
) -> str:
    return call(p.snippet("grouped_linear"), p[x], p[weight], p[sizes])


@lowering(BINCOUNT)
def bincount(p: Printer, node: ir.Node, x: ir.Value, *, bins: int) -> str:
    return call("torch.bincount", p[x], minlength=bins)


@lowering(ROTARY, reads=["width"])
def rotary(p: Printer, node: ir.Node, *tensors: ir.Value, interleaved: int) -> str:
    name = p.snippet("apply_rotary_pairs" if interleaved else "apply_rotary")
    return call(name, *[p[x] for x in tensors])


@lowering(LOG_BUCKETS)
def log_buckets(p: Printer, node: ir.Node, x: ir.Value, *, buckets: int, max_distance: int) -> str:
    return call(p.snippet("position_buckets"), p[x], buckets=buckets, max_distance=max_distance)


@lowering(CAUSAL_MASK)
def causal_mask(
    p: Printer, node: ir.Node, queries: ir.Value, keys: ir.Value, *, window: int | None = None
) -> str:
    names = ["length"] if queries is keys else ["length", "total"]
    code = ", ".join(p.axis_size(p[x], 1) for x in (queries, keys)[: len(names)])
    sizes = p.let(code, len(names), may_inline=False).split(", ")
    for variable, name in zip(sizes, names, strict=True):
        p.body.hint(variable, name)
    past = Size(sizes[1]) - Size(sizes[0]) if sizes[1:] else 0
    ones: str = call("torch.ones", sizes[0], sizes[-1], dtype="torch.bool", device=p.device)
    band = f".triu({past + (1 - window)})" if window else ""
    if past or window:
        p.body.hint(ones := p.let(ones), "mask")
    return call(f"{ones}.tril", unless(past, 0)) + band


@lowering(
    ATTENTION, unless=[limits.NAN_ROWS, limits.ABSORBED_ROWS], reads=["scale", "fully_masked_rows"]
)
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
    dropout: float = 0.0,
) -> str:
    scale = unusual_scale(node)
    tensors, bias = [p[q], p[k], p[v]], mask and p[mask]
    if mask and is_float(mask) and not is_constant(mask):
        bias = f"{bias}.to({p[q]}.dtype)"
    return call(
        "F.scaled_dot_product_attention",
        *tensors,
        attn_mask=bias,
        dropout_p=f"{number(dropout)} if self.training else 0.0" if dropout else None,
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
    if layer := p.stock(node, "prelu", code, {"weight": slope}):
        return f"{layer}({p[x]})"
    return call("F.prelu", p[x], p[slope])
