"""Dense layers, embeddings, attention with its masks and positions, and PReLU."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras.elementwise import ACTIVATIONS
from irconv.backends.keras.printer import Printer, lowering, shares_weights
from irconv.backends.printer.calls import call, number, unless
from irconv.core import provenance, weights
from irconv.core.graph import (
    attribute,
    dims,
    is_embedding,
    is_float,
    kind,
    only_reader,
    rank,
    required,
)
from irconv.core.ops import limits
from irconv.core.ops.operators import (
    ATTENTION,
    CAUSAL_MASK,
    GROUPED_LINEAR,
    LINEAR,
    LOG_BUCKETS,
    ROTARY,
    unusual_scale,
)
from irconv.core.ops.support import limit

# Verification looks at what enters a saturating activation, so those stay layers of their own,
# unless they are gates.
_FUSED = {name: text for name, text in ACTIVATIONS.items() if name not in ("Sigmoid", "Tanh")}
_FUSED["Gelu"] = "gelu"

# Takes a layer's bias and its `activation` argument, and returns the code that calls the layer.
Maker = Callable[[ir.Value | None, object], str]


def _fused_name(node: ir.Node) -> str | None:
    if kind(node) in ("HardSigmoid", "Sigmoid"):
        gates = (reader := only_reader(node.outputs[0])) is not None and kind(reader) == "Mul"
        return {"HardSigmoid": "hard_sigmoid"}.get(kind(node), "sigmoid") if gates else None
    if kind(node) == "Clip":
        return "relu6" if limits.is_relu6(node) else None
    return None if attribute(node, "approximate") == "tanh" else _FUSED.get(kind(node))


def activation_after(p: Printer, node: ir.Node) -> tuple[ir.Value, object]:
    """Fuse a following activation, if any. Return the result and the `activation` argument."""
    after = only_reader(node.outputs[0])
    if after is None or (name := _fused_name(after)) is None:
        return node.outputs[0], unless(None, None)
    if shares_weights(node) or not p.prints(after) or after.outputs[0].is_graph_output():
        return node.outputs[0], unless(None, None)
    p.absorbed.add(after)
    return after.outputs[0], repr(name)


def call_with_bias(
    p: Printer, node: ir.Node, kernel: ir.Value, bias: ir.Value | None, make: Maker
) -> None:
    """Bind a layer's result. A bias that the layer cannot hold is added after it."""
    if bias is None or p.can_hold(bias, parameters.trains(kernel)):
        y, activation = activation_after(p, node)
        p.bind([y], make(bias, activation))
    else:
        product = p.let(make(None, unless(None, None)), may_inline=False)
        p.bind(node.outputs, f"{product} + {p[bias]}")


def _is_tied_head(table: ir.Value) -> bool:
    """Whether the weight is used only as an embedding table and as a tied output head."""
    lookups = [node for node in table.consumers() if kind(node) == "Gather" and is_embedding(node)]
    heads = [node for node, index in table.uses() if (kind(node), index) == (LINEAR, 1)]
    is_both = bool(lookups and heads) and len(lookups) + len(heads) == len(table.uses())
    return is_both and provenance.is_trained(table)


def embedding(p: Printer, node: ir.Node, table: ir.Value) -> str:
    """The layer that holds the table. It is reversible if an output head is tied to it."""
    name = "ReversibleEmbedding" if _is_tied_head(table) else "Embedding"
    code = p.stock(table, name, *dims(table))
    return p.with_weights(node, "embedding", code, {"embeddings": table})


@lowering(LINEAR, unless=[limits.COMPUTED_WEIGHTS, limits.rank_outside(2, 32)])
def dense(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> str | None:
    (outputs, inputs), kernel = dims(weight), weights.transpose(weight, (1, 0))

    def make(held: ir.Value | None, activation: object) -> str:
        use_bias = unless(bool(held), True)
        code = p.stock(x, "Dense", outputs, activation=activation, use_bias=use_bias)
        layer = p.with_weights(node, "dense", code, {"kernel": kernel, "bias": held})
        return call(layer, p.with_last_size(x, inputs))

    if p.is_standalone(weight):
        product = f"{p[x]} @ {p[kernel]}"
    elif _is_tied_head(weight):
        product = call(embedding(p, node, weight), p[x], reverse=True)
    else:
        call_with_bias(p, node, kernel, bias, make)
        return None
    return f"{product} + {p[bias]}" if bias else product


@limit("a fixed number of rows, for which stock operations do")
def _FIXED_ROWS(node: ir.Node) -> bool:
    return isinstance(dims(required(node))[0], int)


@lowering(GROUPED_LINEAR, unless=[_FIXED_ROWS])
def grouped_linear(p: Printer, node: ir.Node, *tensors: ir.Value) -> None:
    p.compute(node.outputs, call(p.helper("grouped_linear"), *[p[x] for x in tensors]))


@lowering(ROTARY, reads=["width"])
def rotary(
    p: Printer, node: ir.Node, x: ir.Value, cos: ir.Value, sin: ir.Value, *, interleaved: int
) -> str:
    name = p.helper("apply_rotary_pairs" if interleaved else "apply_rotary")
    return call(name, p[x], p[cos], p[sin])


@lowering(LOG_BUCKETS)
def log_buckets(p: Printer, node: ir.Node, x: ir.Value, *, buckets: int, max_distance: int) -> str:
    return call(p.helper("position_buckets"), p[x], buckets=buckets, max_distance=max_distance)


@lowering(CAUSAL_MASK)
def causal_mask(
    p: Printer, node: ir.Node, queries: ir.Value, keys: ir.Value, *, window: int | None = None
) -> str:
    return call(p.helper("causal_mask"), p[queries], p[keys], window=window)


@limit("values of another size than the keys")
def _OTHER_VALUES(node: ir.Node) -> bool:
    return dims(required(node))[-1] != dims(required(node, 2))[-1]


@lowering(
    ATTENTION,
    unless=[
        limits.rank_outside(3, 4),
        _OTHER_VALUES,
        limits.DOUBLES,
        limits.HEADS_FIRST,
        limits.FULLY_MASKED_ROWS,
    ],
    reads=["scale", "length_first", "fully_masked_rows", "groups"],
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
) -> str:
    scale = unusual_scale(node)
    return call(
        "ops.dot_product_attention",
        p[q],
        p[k],
        p[v],
        **{"bias" if is_float(mask) else "mask": p[mask]} if mask else {},
        scale=unless(scale and number(scale), None),
        is_causal=unless(bool(causal), False),
    )


@limit("a slope that differs within the batch or along a free axis")
def _PER_SAMPLE(node: ir.Node) -> bool:
    x, slope = required(node), required(node, 1)
    aligned = zip(dims(x)[::-1], dims(slope)[::-1], strict=False)
    free = any(size != 1 and size != own for own, size in aligned)
    return free or rank(x) < 2 or (rank(slope) == rank(x) and dims(slope)[0] != 1)


@lowering("PRelu", unless=[limits.COMPUTED_WEIGHTS, limits.INTEGERS, _PER_SAMPLE])
def prelu(p: Printer, node: ir.Node, x: ir.Value, slope: ir.Value) -> str:
    if p.is_standalone(slope):
        return f"ops.where({p[x]} > 0, {p[x]}, {p[x]} * {p[slope]})"
    shape = (*[1] * rank(x), *weights.shape_of(slope))[1 - rank(x) :]
    shared = [axis for axis, size in enumerate(shape, 1) if size == 1]
    code = p.stock(x, "PReLU", shared_axes=unless(shared or None, None))
    return call(p.with_weights(node, "prelu", code, {"alpha": weights.reshape(slope, shape)}), p[x])
