"""irconv's own operators, each defined by its expansion into standard ones.

- `Linear(x, weight, bias?)`: `x @ weight.T + bias`, for `x` of any rank.
- `Silu(x)`: `x * sigmoid(x)`.
- `RmsNorm<epsilon>(x, gain)`: `x / sqrt(mean(x^2) + epsilon) * gain`, over the last axis.
- `Standardise<invert>(x, mean, variance)`: Keras's Normalization, over the last axes.
- `Attention<scale, causal, groups>(q, k, v, mask?)`: `softmax(q @ k.T * scale + mask) @ v`. Where a
  boolean mask is false, and with `causal` where a key comes after its query, the score is -inf.
  A row of nothing else gives what `fully_masked_rows` says,
  "zero" or "nan"; without that attribute it
  does not matter. With `length_first` the tensors are (batch, length, heads, size). So many
  `groups` of heads of `q` in a row share each head of `k` and `v`. In training, the shares
  are dropped at the rate `dropout`.
- `PixelUnshuffle<blocksize, channels>(x)`: SpaceToDepth with each channel's pixels side by side.
- `Nearest<centred>(x, sizes)`: PyTorch's nearest resizing of all spatial axes. A result's pixel
  is the one at its position, plus a half if `centred`, times the ratio of the sizes in float32.
- `AdaptiveAveragePool<sizes>(x)`: PyTorch's pool to these sizes, where 0 keeps an axis as it is.
- `Log1p(x)`, `Atan2(y, x)` and the other functions of `formulas.FORMULAS`.
- `StopGradient(x)`, `SharedDropout(x)` and the others of `training.OPERATORS`: `x`, in inference.
- `ChannelsLast<Op>`: an operator of `families.SPATIAL` whose first input and first output have
  their channels last. Its other inputs and its attributes keep ONNX's order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from irconv.core import axes, kinks, provenance, training
from irconv.core.graph import (
    Dim,
    attribute,
    attributes,
    constant,
    dims,
    dtype,
    is_float,
    kind,
    operand,
    present,
    rank,
    required,
)
from irconv.core.names import is_made_up
from irconv.core.ops import formulas

if TYPE_CHECKING:
    from irconv.core.builder import Builder

DOMAIN = "irconv"
LINEAR, SILU = "irconv.Linear", "irconv.Silu"
RMS_NORM, ATTENTION = "irconv.RmsNorm", "irconv.Attention"
PIXEL_UNSHUFFLE, NEAREST = "irconv.PixelUnshuffle", "irconv.Nearest"
ADAPTIVE_POOL = "irconv.AdaptiveAveragePool"
STANDARDISE, LEAST_SPREAD = "irconv.Standardise", 1e-7
SWAP_HEADS = 0, 2, 1, 3
_TWIN = "irconv.ChannelsLast"


def channels_last_twin(operator: str) -> str:
    return _TWIN + operator


def is_channels_last(node: ir.Node) -> bool:
    return kind(node).startswith(_TWIN)


def plain_kind(node: ir.Node) -> str:
    """`Conv` for both Conv and its channels-last twin."""
    return kind(node).removeprefix(_TWIN)


def channels_first_dims(node: ir.Node, value: ir.Value) -> tuple[Dim, ...]:
    """The shape of the node's first input or output, in ONNX's order."""
    if is_channels_last(node):
        return axes.permute(dims(value), axes.to_first(rank(value)))
    return dims(value)


def is_placeholder(value: ir.Value | None, fill: int) -> bool:
    """Whether a norm's gain or shift is there only because ONNX demands one."""
    if value is None or provenance.is_trained(value):
        return value is None
    origin = provenance.weight_origin(value)
    unnamed = origin is None or not origin.is_exact or is_made_up(origin.name)
    known = constant(value) if unnamed else None
    return known is not None and bool((known == fill).all())


def unusual_scale(node: ir.Node) -> float | None:
    """An Attention's scale, unless it is one over the root of the heads' size."""
    scale, q = attribute(node, "scale"), required(node)
    size, slack = dims(q)[-1], 1e-3 if dtype(q) == np.float16 else 5e-7  # two rounded factors
    usual = isinstance(size, int) and abs(scale * size**0.5 - 1) <= slack
    return None if usual else scale


def interleaving(runs: int, length: int) -> list[int]:
    """The indices that take the first of each run of channels, then the second of each, ..."""
    return [run * length + place for place in range(length) for run in range(runs)]


def expand(b: Builder, node: ir.Node) -> ir.Value:
    """The body of the node's function, which serves every size and can hold no initializers."""
    if kind(node) in (NEAREST, ADAPTIVE_POOL):
        required(node).shape = ir.Shape([f"size_{axis}" for axis in range(rank(required(node)))])
    if kind(node) == ATTENTION:
        for x in present(node):
            x.shape = ir.Shape([f"{x.name}_{axis}" for axis in range(rank(x))])
    result, body = spell_out(b, node), b.model.graph
    for name in list(body.initializers):
        stored = body.initializers.pop(name)
        literal = ir.node("Constant", [], {"value": stored.const_value})
        body.insert_before(body[0], literal)
        literal.outputs[0].name = name
        stored.replace_all_uses_with(literal.outputs[0])
    return result


def spell_out(b: Builder, node: ir.Node) -> ir.Value:
    """The node's result from standard operators."""
    x = required(node)
    if kind(node) in training.OPERATORS:
        return b.Identity(x)
    if kind(node) == ATTENTION:
        return _attention(b, node)
    if kind(node) in formulas.FORMULAS:
        arguments = dict(zip(formulas.ARGUMENTS, present(node), strict=False))
        return formulas.build(b, formulas.FORMULAS[kind(node)], arguments)
    if kind(node) == NEAREST:
        return _nearest(b, node)
    if kind(node) == ADAPTIVE_POOL:
        for axis, size in enumerate(attribute(node, "sizes"), 2):
            x = _pooled(b, x, axis, int(size)) if size else x
        return x
    if kind(node) == PIXEL_UNSHUFFLE:
        block = attribute(node, "blocksize")
        order = interleaving(block**2, attribute(node, "channels"))
        return b.Gather(b.SpaceToDepth(x, blocksize=block), order, axis=1)
    if kind(node) == RMS_NORM:
        wide = b.cast(x, np.promote_types(dtype(x), np.float32))
        power = b.Add(b.ReduceMean(b.Mul(wide, wide), [-1]), attribute(node, "epsilon"))
        return b.Mul(b.cast(b.Div(wide, b.Sqrt(power)), x), node.inputs[1])
    if kind(node) == STANDARDISE:
        mean, spread = required(node, 1), b.Max(b.Sqrt(required(node, 2)), LEAST_SPREAD)
        if attribute(node, "invert"):
            return b.Add(b.Mul(x, spread), mean)
        return b.Div(b.Sub(x, mean), spread)
    if kind(node) == SILU:
        return b.Mul(x, b.Sigmoid(x))
    if kind(node) == LINEAR:
        weight, bias = required(node, 1), operand(node, 2)
        if rank(x) == 2:
            return b.Gemm(x, weight, bias, transB=1)
        product = b.MatMul(x, b.Transpose(weight, perm=[1, 0]))
        return product if bias is None else b.Add(product, bias)
    first = b.Transpose(x, perm=axes.to_first(rank(x)))
    result = b.op(plain_kind(node), first, *node.inputs[1:], **attributes(node))
    return b.Transpose(result, perm=axes.to_last(rank(x)))


def _nearest(b: Builder, node: ir.Node) -> ir.Value:
    x = required(node)
    for axis in range(2, rank(x)):
        before, after = b.Squeeze(b.size(x, axis)), b.Gather(node.inputs[1], axis - 2)
        step = b.cast(b.Div(*(b.cast(n, np.float64) for n in (before, after))), np.float32)
        places = b.Add(b.cast(b.Range(0, after, 1), np.float32), attribute(node, "centred") / 2)
        x = b.Gather(x, b.Min(b.cast(b.Mul(places, step), np.int64), b.Sub(before, 1)), axis=axis)
    return x


def _pooled(b: Builder, x: ir.Value, axis: int, after: int) -> ir.Value:
    before, steps = b.Squeeze(b.size(x, axis)), np.arange(after, dtype=np.int64)[:, None]
    starts = b.Div(b.Mul(before, b.constant(steps)), after)
    ends = b.Div(b.Add(b.Mul(before, b.constant(steps + 1)), after - 1), after)
    places = b.Add(starts, b.Range(0, b.Add(b.Div(before, after), 2), 1))
    inside, counts = b.Less(places, ends), b.cast(b.Squeeze(b.Sub(ends, starts), [1]), x)
    for _ in range(axis + 1, rank(x)):
        inside, counts = b.Unsqueeze(inside, [-1]), b.Unsqueeze(counts, [-1])
    windows = b.Gather(x, b.Min(places, b.Sub(ends, 1)), axis=axis)
    return b.Div(b.ReduceSum(b.Where(inside, windows, 0), [axis + 1], keepdims=0), counts)


def _attention(b: Builder, node: ir.Node) -> ir.Value:
    (q, k, v), mask = present(node)[:3], operand(node, 3)
    order = SWAP_HEADS if attribute(node, "length_first") else axes.identity(rank(q))
    if (groups := attribute(node, "groups")) > 1:
        heads = b.Range(0, b.Squeeze(b.size(q, order[1])), 1)
        k, v = (b.Gather(x, b.Div(heads, groups), axis=order[1]) for x in (k, v))
    q, v = b.transpose(q, order), b.transpose(v, order)
    k = b.transpose(k, (*order[:-2], order[-1], order[-2]))
    scores = b.MatMul(b.Mul(q, attribute(node, "scale")), k)
    if attribute(node, "causal"):
        rows, columns = (b.Range(0, b.Squeeze(size), 1) for size in (b.size(q, -2), b.size(k, -1)))
        mask = b.GreaterOrEqual(b.Unsqueeze(rows, [1]), columns)
    if mask is not None:
        bias = mask if is_float(mask) else b.Where(mask, b.constant(0, q), -np.inf)
        scores = b.Add(scores, bias)
    if attribute(node, "fully_masked_rows") == "zero" and training.Training.of(b.model).is_declared:
        scores = kinks.stopped_at(b, scores, -np.inf)
    shares = b.Softmax(scores, axis=-1)
    if attribute(node, "fully_masked_rows") == "zero":
        shares = b.Where(b.IsNaN(shares), 0, shares)
    if rate := attribute(node, "dropout"):
        shares = b.Dropout(shares, b.constant(rate, np.float32))
    return b.transpose(b.MatMul(shares, v), order)
