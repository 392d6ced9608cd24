"""Layers with weights, other than convolutions."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.keras import snippets
from irconv.backends.keras.elementwise import ACTIVATIONS
from irconv.backends.keras.printer import Printer, lowering, shares_weights
from irconv.backends.printer.literals import call, number, one_or_all, unless
from irconv.backends.summing import has_large_maps
from irconv.core import limits, provenance, weights
from irconv.core.graph import attribute, dims, is_float, kind, only_reader, rank, required
from irconv.core.operators import ATTENTION, LINEAR, RMS_NORM, is_placeholder, unusual_scale
from irconv.core.support import limit

_FIXED = [
    limits.COMPUTED_WEIGHTS,
    limits.MIXED_DTYPES,
    limits.rank_outside(2, 5),
    limits.FREE_CHANNELS,
]
# Verification looks at what enters a saturating activation, so those stay layers of their own,
# unless they are gates.
_FUSED = {name: text for name, text in ACTIVATIONS.items() if name not in ("Sigmoid", "Tanh")}
_FUSED["Gelu"] = "gelu"


def _fused_name(node: ir.Node) -> str | None:
    if kind(node) in ("HardSigmoid", "Sigmoid"):
        gates = (reader := only_reader(node.outputs[0])) is not None and kind(reader) == "Mul"
        return {"HardSigmoid": "hard_sigmoid"}.get(kind(node), "sigmoid") if gates else None
    if kind(node) == "Clip":
        return "relu6" if limits.is_relu6(node) else None
    return None if attribute(node, "approximate") == "tanh" else _FUSED.get(kind(node))


def activation_after(p: Printer, node: ir.Node) -> tuple[ir.Value, object]:
    """A layer's result and its `activation` argument, which takes in the node that follows."""
    after = only_reader(node.outputs[0])
    if after is None or (name := _fused_name(after)) is None:
        return node.outputs[0], unless(None, None)
    if shares_weights(node) or not p.prints(after) or after.outputs[0].is_graph_output():
        return node.outputs[0], unless(None, None)
    p.absorbed.add(after)
    return after.outputs[0], repr(name)


@lowering(LINEAR, unless=[limits.COMPUTED_WEIGHTS, limits.rank_outside(2, 32)])
def dense(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> None:
    (y, activation), (outputs, inputs) = activation_after(p, node), dims(weight)
    code = p.stock(x, "Dense", outputs, activation=activation, use_bias=unless(bool(bias), True))
    layer = p.holding(node, "dense", code, weights.transpose(weight, (1, 0)), bias)
    p.bind([y], call(layer, p.with_last_size(x, inputs)))


def _epsilon(epsilon: float) -> object:
    return unless(number(epsilon), 1e-3)


@lowering("BatchNormalization", unless=_FIXED)
def batch_norm(
    p: Printer, node: ir.Node, x: ir.Value, *statistics: ir.Value, epsilon: float, momentum: float
) -> str:
    inertia = unless(number(momentum) if provenance.is_trained(statistics[0]) else 0.99, 0.99)
    code = p.stock(x, "BatchNormalization", momentum=inertia, epsilon=_epsilon(epsilon))
    return call(p.holding(node, "norm", code, *statistics), p[x])


def _affine(gain: ir.Value, shift: ir.Value | None) -> tuple[dict[str, object], list[ir.Value]]:
    """A norm's arguments and weights. What it lacked in the source, it does not get to train."""
    scales, centres = not is_placeholder(gain, 1), not is_placeholder(shift, 0)
    held = [weight for weight, kept in ((gain, scales), (shift, centres)) if weight and kept]
    return {"center": unless(centres, True), "scale": unless(scales, True)}, held


@lowering("GroupNormalization", "InstanceNormalization", unless=_FIXED, reads=["stash_type"])
def group_norm(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value,
    *,
    epsilon: float,
    num_groups: int = -1,
) -> str:
    settings, held = _affine(gain, shift)
    width = 1 if num_groups == -1 else weights.shape_of(gain)[0] // num_groups
    # A single group spans all trailing axes, which TensorFlow sums accurately.
    is_large = num_groups != 1 and has_large_maps(x, range(1, rank(x) - 1), width)
    settings = {"axis": unless(1 if is_large else -1, -1), "epsilon": _epsilon(epsilon), **settings}
    code = p.stock(x, "GroupNormalization", num_groups, **settings)
    layer = p.holding(node, "norm", code, *held) if held else code
    if not is_large:
        return call(layer, p[x])
    p.script.helpers[snippets.CHANNELS_FIRST] = None
    return call("channels_first", layer, p[x])


@lowering(
    "LayerNormalization",
    unless=[limits.COMPUTED_WEIGHTS, limits.BROADCAST_GAIN],
    reads=["stash_type"],
)
def layer_norm(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    gain: ir.Value,
    shift: ir.Value | None = None,
    *,
    axis: int,
    epsilon: float,
) -> str:
    axes = unless(one_or_all(range(axis % rank(x) - rank(x), 0)), -1)
    settings, held = _affine(gain, shift)
    code = p.stock(x, "LayerNormalization", axis=axes, epsilon=_epsilon(epsilon), **settings)
    return call(p.holding(node, "norm", code, *held) if held else code, p[x])


@lowering(RMS_NORM, unless=[limits.COMPUTED_WEIGHTS])
def rms_norm(p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, *, epsilon: float) -> str:
    if is_placeholder(gain, 1):
        return call("ops.rms_normalization", p[x], epsilon=number(epsilon))
    code = p.stock(x, "RMSNormalization", epsilon=unless(number(epsilon), 1e-6))
    return call(p.holding(node, "norm", code, gain), p[x])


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
        limits.SHUT_ROWS,
    ],
    reads=["scale", "length_first", "shut_rows", "groups"],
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


@lowering("Dropout", unless=[limits.computed("ratio", 1)], reads=["seed"])
def dropout(p: Printer, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> str:
    return p.layer(x, "Dropout", p.number(ratio) if ratio else 0.5)


@limit("a slope that differs within the batch or along a free axis")
def _PER_SAMPLE(node: ir.Node) -> bool:
    x, slope = required(node), required(node, 1)
    aligned = zip(dims(x)[::-1], dims(slope)[::-1], strict=False)
    free = any(size != 1 and size != own for own, size in aligned)
    return free or rank(x) < 2 or (rank(slope) == rank(x) and dims(slope)[0] != 1)


@lowering("PRelu", unless=[limits.COMPUTED_WEIGHTS, limits.INTEGERS, _PER_SAMPLE])
def prelu(p: Printer, node: ir.Node, x: ir.Value, slope: ir.Value) -> str:
    shape = (*[1] * rank(x), *weights.shape_of(slope))[1 - rank(x) :]
    shared = [axis for axis, size in enumerate(shape, 1) if size == 1]
    code = p.stock(x, "PReLU", shared_axes=unless(shared or None, None))
    return call(p.holding(node, "prelu", code, weights.reshape(slope, shape)), p[x])
