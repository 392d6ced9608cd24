"""irconv's own operators. Each has its name, shape rule, family and expansion here.

To add one, give it a name and an `@_define` below. Shape inference, the families, ONNX files and
the targets that lack it then know it. A pass builds it, and a back end may add a lowering.
For an elementwise function, an entry in `formulas.FORMULAS` is enough.

`ChannelsLast<Op>` needs no definition. It is an operator of `families.SPATIAL` whose first input
and first output have their channels last. Its other inputs and its attributes keep ONNX's order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes, provenance, training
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
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import Shape, ShapeRule, Symbols

DOMAIN = "irconv"
ADAPTIVE_POOL = "irconv.AdaptiveAveragePool"
ATTENTION = "irconv.Attention"
BINCOUNT = "irconv.Bincount"
CAUSAL_MASK = "irconv.CausalMask"
GROUPED_LINEAR = "irconv.GroupedLinear"
LINEAR = "irconv.Linear"
LOG_BUCKETS = "irconv.LogBuckets"
NEAREST = "irconv.Nearest"
PIXEL_UNSHUFFLE = "irconv.PixelUnshuffle"
QUANTISE = "irconv.Quantise"
REPEAT = "irconv.Repeat"
RMS_NORM = "irconv.RmsNorm"
ROLL = "irconv.Roll"
ROTARY = "irconv.Rotary"
SELECT_SCATTER = "irconv.SelectScatter"
SILU = "irconv.Silu"
STACK = "irconv.Stack"
STANDARDISE = "irconv.Standardise"

LEAST_SPREAD = 1e-7  # Standardise divides by at least this
SWAP_HEADS = 0, 2, 1, 3  # between (batch, heads, length, size) and (batch, length, heads, size)
_CHANNELS_LAST = "irconv.ChannelsLast"


class NodeBuilder(Protocol):
    """A `Builder`. That class infers shapes by the rules here, so it cannot be imported."""

    model: ir.Model

    def __getattr__(self, name: str) -> Callable[..., ir.Value]: ...


Expansion = Callable[[NodeBuilder, ir.Node], ir.Value]
Family = Literal["unary", "broadcasting", "training"]  # the groups of these names in `families`


@dataclass(frozen=True)
class Definition:
    """One of irconv's operators. It has one output."""

    expand: Expansion  # builds the result from standard operators
    attributes: Sequence[str] = ()
    shape: ShapeRule | None = None  # by default that of its family, else the first input's shape
    family: Family | None = None
    dtype: ir.DataType | None = None  # by default the first input's


DEFINITIONS: dict[str, Definition] = {}


def _define(name: str, **fields: Any) -> Callable[[Expansion], Expansion]:
    """Register an expansion, with the other fields of its `Definition`."""

    def register(expand: Expansion) -> Expansion:
        DEFINITIONS[name] = Definition(expand, **fields)
        return expand

    return register


def spell_out(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Build the result of one of irconv's operators from standard ones."""
    if not is_channels_last(node):
        return DEFINITIONS[kind(node)].expand(b, node)
    x = required(node)
    first = b.Transpose(x, perm=axes.to_first(rank(x)))
    result = b.op(plain_kind(node), first, *node.inputs[1:], **attributes(node))
    return b.Transpose(result, perm=axes.to_last(rank(x)))


def channels_last_twin(operator: str) -> str:
    """The name of the channels-last form of a standard operator."""
    return _CHANNELS_LAST + operator


def is_channels_last(node: ir.Node) -> bool:
    """Whether the node is the channels-last form of a standard operator."""
    return kind(node).startswith(_CHANNELS_LAST)


def plain_kind(node: ir.Node) -> str:
    """`Conv` for both Conv and its channels-last twin."""
    return kind(node).removeprefix(_CHANNELS_LAST)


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


def _linear_shape(node: ir.Node, symbols: Symbols) -> Shape:
    return [*dims(required(node))[:-1], dims(required(node, 1))[0]]


@_define(LINEAR, shape=_linear_shape)
def _linear(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """`x @ weight.T + bias`, for `x` of any rank. The bias is optional."""
    x, weight, bias = required(node), required(node, 1), operand(node, 2)
    if rank(x) == 2:
        return b.Gemm(x, weight, bias, transB=1)
    product = b.MatMul(x, b.Transpose(weight, perm=[1, 0]))
    return product if bias is None else b.Add(product, bias)


def _grouped_shape(node: ir.Node, symbols: Symbols) -> Shape:
    return [dims(required(node))[0], dims(required(node, 1))[1]]


@_define(GROUPED_LINEAR, shape=_grouped_shape)
def _grouped_linear(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """The first `sizes[0]` rows of `x` times `weight[0].T`, the next times `weight[1].T`, ...

    Each group is cut into blocks of the mean size, of which there are at most two for each group.
    One batched product of these takes at most twice the work, and no shape depends on the data.
    """
    x, weight, sizes = present(node)
    rows, groups = b.Squeeze(b.size(x, 0)), b.Squeeze(b.size(weight, 0))
    height = b.Max(b.Div(b.Add(rows, b.Sub(groups, 1)), groups), 1)
    room = b.Mul(b.Div(b.Add(sizes, b.Sub(height, 1)), height), height)  # in whole blocks
    padding = b.CumSum(b.Sub(room, sizes), 0, exclusive=1)  # ahead of each group

    def group_of(places: ir.Value, lengths: ir.Value) -> ir.Value:
        is_past = b.GreaterOrEqual(b.Unsqueeze(places, [1]), b.CumSum(lengths, 0))
        return b.Min(b.ReduceSum(b.cast(is_past, np.int64), [1], keepdims=0), b.Sub(groups, 1))

    starts = b.Mul(b.Range(0, b.Min(rows, b.Mul(groups, 2)), 1), height)
    owners = group_of(starts, room)
    firsts = b.Unsqueeze(b.Sub(starts, b.Gather(padding, owners)), [1])
    blocks = b.Gather(x, b.Min(b.Add(firsts, b.Range(0, height, 1)), b.Sub(rows, 1)))
    products = b.MatMul(blocks, b.Transpose(b.Gather(weight, owners), perm=[0, 2, 1]))
    own = b.Range(0, rows, 1)
    places = b.Add(own, b.Gather(padding, group_of(own, sizes)))
    return b.Gather(b.Reshape(products, b.vector(-1, b.size(weight, 1))), places)


@_define(BINCOUNT, attributes=["bins"], shape=lambda node, symbols: [attribute(node, "bins")])
def _bincount(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """How often each of 0 to `bins - 1` occurs in an int64 vector that holds no other number."""
    hits = b.Equal(b.Unsqueeze(required(node), [1]), list(range(attribute(node, "bins"))))
    return b.ReduceSum(b.cast(hits, np.int64), [0], keepdims=0)


@_define(QUANTISE, attributes=["scale", "zero", "low", "high"], family="unary")
def _quantise(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """`clip(round(x / scale) + zero, low, high)`, in floats."""
    scale, zero, low, high = (attribute(node, name) for name in ("scale", "zero", "low", "high"))
    return b.Clip(b.Add(b.Round(b.Div(required(node), scale)), zero), low, high)


@_define(ROLL, attributes=["shifts", "axes"])
def _roll(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Shift the elements along each axis. Those that leave at the end come back at the start."""
    x = required(node)
    for shift, axis in zip(attribute(node, "shifts"), attribute(node, "axes"), strict=True):
        size = b.Squeeze(b.size(x, axis))
        x = b.Gather(x, b.Mod(b.Sub(b.Range(0, size, 1), shift), b.Max(size, 1)), axis=axis)
    return x


def _repeated_shape(node: ir.Node, symbols: Symbols) -> Shape:
    shape = list(dims(required(node)))
    shape[attribute(node, "axis")] *= attribute(node, "times")
    return shape


@_define(REPEAT, attributes=["times", "axis"], shape=_repeated_shape)
def _repeat(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Each element `times` times in a row, along one axis."""
    x, times, axis = required(node), attribute(node, "times"), attribute(node, "axis")
    places = b.Range(0, b.Mul(b.Squeeze(b.size(x, axis)), times), 1)
    return b.Gather(x, b.Div(places, times), axis=axis)


def _stacked_shape(node: ir.Node, symbols: Symbols) -> Shape:
    shape, axis = dims(required(node)), attribute(node, "axis")
    return [*shape[:axis], len(node.inputs), *shape[axis:]]


@_define(STACK, attributes=["axis"], shape=_stacked_shape)
def _stack(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Tensors of one shape, side by side on a new axis."""
    axis = attribute(node, "axis")
    return b.Concat(*(b.Unsqueeze(x, [axis]) for x in present(node)), axis=axis)


@_define(SELECT_SCATTER, attributes=["axis"])
def _select_scatter(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """The first input, with the second in place of its entry at an index, which is the third."""
    (x, entry, index), axis = present(node), attribute(node, "axis")
    updates = b.Unsqueeze(entry, [axis])
    return b.ScatterElements(x, b.Expand(index, b.Shape(updates)), updates, axis=axis)


@_define(LOG_BUCKETS, attributes=["buckets", "max_distance"])
def _log_buckets(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """T5's bucket for each distance: its own if it is small, and else one on a log scale."""
    distance, buckets = required(node), attribute(node, "buckets")
    exact = buckets // 2
    logarithm = b.Log(b.Div(b.cast(distance, np.float32), exact))
    share = b.Div(logarithm, math.log(attribute(node, "max_distance") / exact))
    far = b.Min(b.Add(b.cast(b.Mul(share, buckets - exact), distance), exact), buckets - 1)
    return b.Where(b.Less(distance, exact), distance, far)


def _broadcast_shape(node: ir.Node, symbols: Symbols) -> Shape:
    return symbols.broadcast_shapes(*map(dims, present(node)))


@_define(ROTARY, attributes=["interleaved", "width"], shape=_broadcast_shape)
def _rotary(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """`x * cos + turned * sin`, where each pair (a, b) on the last axis turns into (-b, a).

    A pair has one element in each half of that axis, or two neighbours if `interleaved`.
    """
    (x, cos, sin), places = present(node), np.arange(attribute(node, "width"))
    partners = places ^ 1 if attribute(node, "interleaved") else np.roll(places, len(places) // 2)
    signs = b.constant(np.sign(places - partners), x)
    return b.Add(b.Mul(x, cos), b.Mul(b.Mul(b.Gather(x, partners, axis=-1), signs), sin))


def _causal_shape(node: ir.Node, symbols: Symbols) -> Shape:
    return [dims(x)[1] for x in present(node)]


@_define(CAUSAL_MASK, attributes=["window"], shape=_causal_shape, dtype=ir.DataType.BOOL)
def _causal_mask(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Whether each query sees each key: its own and those before, up to `window` in all.

    Both inputs are (batch, length), and give only their lengths. They end at the same token.
    """
    rows, columns = (b.Range(b.Neg(b.Squeeze(b.size(x, 1))), 0, 1) for x in present(node))
    distance = b.Sub(b.Unsqueeze(rows, [1]), columns)
    is_past, window = b.GreaterOrEqual(distance, 0), attribute(node, "window")
    return b.And(is_past, b.Less(distance, window)) if window else is_past


@_define(SILU, family="unary")
def _silu(b: NodeBuilder, node: ir.Node) -> ir.Value:
    return b.Mul(required(node), b.Sigmoid(required(node)))


@_define(RMS_NORM, attributes=["epsilon"])
def _rms_norm(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """`x / sqrt(mean(x^2) + epsilon) * gain`, over the last axis."""
    x, gain = present(node)
    wide = b.cast(x, dtypes.widened(dtype(x)))
    power = b.Add(b.ReduceMean(b.Mul(wide, wide), [-1]), attribute(node, "epsilon"))
    return b.Mul(b.cast(b.Div(wide, b.Sqrt(power)), x), gain)


@_define(STANDARDISE, attributes=["invert"])
def _standardise(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """Keras's Normalization layer, over the last axes."""
    x, mean, variance = present(node)
    deviation = b.Max(b.Sqrt(variance), LEAST_SPREAD)
    if attribute(node, "invert"):
        return b.Add(b.Mul(x, deviation), mean)
    return b.Div(b.Sub(x, mean), deviation)


def _attention_shape(node: ir.Node, symbols: Symbols) -> Shape:
    order = SWAP_HEADS if attribute(node, "length_first") else range(rank(required(node)))
    q, k, v = (axes.permute(dims(x), order) for x in present(node)[:3])
    rows = [q[:-1], *(dims(mask)[:-1] for mask in present(node)[3:])]
    rows += [(own[0], 1, 1) if attribute(node, "groups") > 1 else (*own[:-2], 1) for own in (k, v)]
    return axes.permute([*symbols.broadcast_shapes(*rows), v[-1]], order)


@_define(
    ATTENTION,
    attributes=["scale", "causal", "fully_masked_rows", "length_first", "groups", "dropout"],
    shape=_attention_shape,
)
def _attention(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """`softmax(q @ k.T * scale + mask) @ v`. The mask is optional; a false in it stands for -inf.

    - `causal`: a query sees no later key.
    - `fully_masked_rows`: "zero" or "nan", for a query that sees no key. If absent, either will do.
    - `length_first`: the tensors are (batch, length, heads, size).
    - `groups`: this many consecutive heads of `q` share one head of `k` and `v`.
    - `dropout`: the rate at which attention weights are dropped in training.
    """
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
        scores = b.stop_gradient_at(scores, -np.inf)
    weights = b.Softmax(scores, axis=-1)
    if attribute(node, "fully_masked_rows") == "zero":
        weights = b.Where(b.IsNaN(weights), 0, weights)
    if rate := attribute(node, "dropout"):
        weights = b.Dropout(weights, b.constant(rate, np.float32))
    return b.transpose(b.MatMul(weights, v), order)


def unusual_scale(node: ir.Node) -> float | None:
    """An Attention's scale, unless it is the usual `1 / sqrt(head size)`."""
    scale, q = attribute(node, "scale"), required(node)
    size = dims(q)[-1]
    slack = dtypes.epsilon(dtype(q)) if dtypes.is_half(dtype(q)) else 5e-7  # two rounded factors
    usual = isinstance(size, int) and abs(scale * size**0.5 - 1) <= slack
    return None if usual else scale


def _unshuffled_shape(node: ir.Node, symbols: Symbols) -> Shape:
    (batch, channels, *sizes), block = dims(required(node)), attribute(node, "blocksize")
    return [batch, channels * block**2, *(size // block for size in sizes)]


@_define(PIXEL_UNSHUFFLE, attributes=["blocksize", "channels"], shape=_unshuffled_shape)
def _pixel_unshuffle(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """SpaceToDepth in PyTorch's channel order, where each channel's pixels lie side by side."""
    block = attribute(node, "blocksize")
    order = interleaving(block**2, attribute(node, "channels"))
    return b.Gather(b.SpaceToDepth(required(node), blocksize=block), order, axis=1)


def interleaving(runs: int, length: int) -> list[int]:
    """The indices that take the first of each run of channels, then the second of each, ..."""
    return [run * length + place for place in range(length) for run in range(runs)]


def resized_axes(node: ir.Node) -> range:
    """The spatial axes of a Nearest."""
    is_last = attribute(node, "channels_last", 0)
    return range(2 - is_last, rank(required(node)) - is_last)


def _nearest_shape(node: ir.Node, symbols: Symbols) -> Shape:
    wanted: Shape = as_dims(node.inputs[1]) or [None] * len(resized_axes(node))
    sizes = dict(zip(resized_axes(node), wanted, strict=True))
    return [sizes.get(axis, size) for axis, size in enumerate(dims(required(node)))]


@_define(NEAREST, attributes=["centred", "channels_last"], shape=_nearest_shape)
def _nearest(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """PyTorch's nearest resizing of all spatial axes, to the sizes in the second input.

    Pixel `i` is read from `(i + centred / 2) * old size / new size`, computed in float32.
    """
    x = required(node)
    for index, axis in enumerate(resized_axes(node)):
        before, after = b.Squeeze(b.size(x, axis)), b.Gather(node.inputs[1], index)
        step = b.cast(b.Div(*(b.cast(n, np.float64) for n in (before, after))), np.float32)
        places = b.Add(b.cast(b.Range(0, after, 1), np.float32), attribute(node, "centred") / 2)
        x = b.Gather(x, b.Min(b.cast(b.Mul(places, step), np.int64), b.Sub(before, 1)), axis=axis)
    return x


def _adaptive_pool_shape(node: ir.Node, symbols: Symbols) -> Shape:
    pairs = zip(dims(required(node)), (0, 0, *attribute(node, "sizes")), strict=True)
    return [int(after) or before for before, after in pairs]


@_define(ADAPTIVE_POOL, attributes=["sizes"], shape=_adaptive_pool_shape)
def _adaptive_pool(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """PyTorch's adaptive average pool. A size of 0 keeps its axis as it is."""
    x = required(node)
    for axis, size in enumerate(attribute(node, "sizes"), 2):
        x = _pooled(b, x, axis, int(size)) if size else x
    return x


def _pooled(b: NodeBuilder, x: ir.Value, axis: int, after: int) -> ir.Value:
    before, steps = b.Squeeze(b.size(x, axis)), np.arange(after, dtype=np.int64)[:, None]
    starts = b.Div(b.Mul(before, b.constant(steps)), after)
    ends = b.Div(b.Add(b.Mul(before, b.constant(steps + 1)), after - 1), after)
    places = b.Add(starts, b.Range(0, b.Add(b.Div(before, after), 2), 1))
    inside, counts = b.Less(places, ends), b.cast(b.Squeeze(b.Sub(ends, starts), [1]), x)
    for _ in range(axis + 1, rank(x)):
        inside, counts = b.Unsqueeze(inside, [-1]), b.Unsqueeze(counts, [-1])
    windows = b.Gather(x, b.Min(places, b.Sub(ends, 1)), axis=axis)
    return b.Div(b.ReduceSum(b.Where(inside, windows, 0), [axis + 1], keepdims=0), counts)


def _formula(b: NodeBuilder, node: ir.Node) -> ir.Value:
    """A function of `formulas.FORMULAS`. A repeated subexpression is built once."""
    built = dict[formulas.Formula, ir.Value](zip(formulas.ARGUMENTS, present(node), strict=False))

    def value(part: formulas.Formula) -> ir.Value:
        if not isinstance(part, tuple | str):
            return b.constant(part, required(node))
        if part not in built:
            built[part] = b.op(part[0], *map(value, part[1:]))
        return built[part]

    return value(formulas.FORMULAS[kind(node)])


DEFINITIONS |= {
    name: Definition(_formula, family="broadcasting" if formulas.is_binary(formula) else "unary")
    for name, formula in formulas.FORMULAS.items()
}
# StopGradient, SharedDropout and the like pass their input on in inference.
DEFINITIONS |= {
    name.value: Definition(lambda b, node: b.Identity(required(node)), family="training")
    for name in training.OPERATORS
}
