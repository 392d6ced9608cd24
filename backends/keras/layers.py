"""Layers with weights, other than convolutions."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.keras.elementwise import ACTIVATIONS
from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.literals import number, one_or_all, unless
from irconv.core import limits, weights
from irconv.core.graph import attribute, dims, kind, only_reader, rank, required
from irconv.core.operators import LINEAR
from irconv.core.support import limit

_FIXED = [
    limits.COMPUTED_WEIGHTS,
    limits.MIXED_DTYPES,
    limits.rank_outside(2, 5),
    limits.FREE_CHANNELS,
]
# Verification looks at what enters a saturating activation, so those stay layers of their own.
_FUSED = {name: text for name, text in ACTIVATIONS.items() if name not in ("Sigmoid", "Tanh")}
_FUSED["Gelu"] = "gelu"


def with_activation(
    p: Printer, node: ir.Node, name: str, /, *arguments: object, **settings: object
) -> None:
    """Print a layer that has an `activation` argument, with the activation after it if any."""
    x, y = required(node), node.outputs[0]
    after = only_reader(y)
    fusable = after and kind(after) in _FUSED and attribute(after, "approximate") != "tanh"
    if after and fusable and p.prints(after) and not after.outputs[0].is_graph_output():
        p.absorbed.add(after)
        y, settings = after.outputs[0], {"activation": repr(_FUSED[kind(after)]), **settings}
    p.bind([y], p.layer(x, name, *arguments, **settings))


@lowering(LINEAR, unless=[limits.COMPUTED_WEIGHTS, limits.rank_outside(2, 32)])
def dense(
    p: Printer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> None:
    name = p.holding(node, "dense", weights.transpose(weight, (1, 0)), bias)
    with_activation(p, node, "Dense", dims(weight)[0], use_bias=None if bias else False, name=name)


@lowering("BatchNormalization", unless=_FIXED, reads=["momentum"])
def batch_norm(
    p: Printer, node: ir.Node, x: ir.Value, *statistics: ir.Value, epsilon: float
) -> str:
    name = p.holding(node, "norm", *statistics)
    return p.layer(x, "BatchNormalization", epsilon=unless(number(epsilon), 1e-3), name=name)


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
    name = p.holding(node, "norm", gain, shift)
    return p.layer(
        x, "GroupNormalization", num_groups, epsilon=unless(number(epsilon), 1e-3), name=name
    )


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
    return p.layer(
        x,
        "LayerNormalization",
        axis=unless(one_or_all(range(axis % rank(x) - rank(x), 0)), -1),
        epsilon=unless(number(epsilon), 1e-3),
        center=None if shift else False,
        name=p.holding(node, "norm", gain, shift),
    )


@limit("a slope that differs within the batch")
def _PER_SAMPLE(node: ir.Node) -> bool:
    x, slope = required(node), required(node, 1)
    return rank(x) < 2 or (rank(slope) == rank(x) and dims(slope)[0] != 1)


@lowering("PRelu", unless=[limits.COMPUTED_WEIGHTS, limits.INTEGERS, _PER_SAMPLE])
def prelu(p: Printer, node: ir.Node, x: ir.Value, slope: ir.Value) -> str:
    shape = (*[1] * rank(x), *weights.shape_of(slope))[1 - rank(x) :]
    shared = [axis for axis, size in enumerate(shape, 1) if size == 1]
    name = p.holding(node, "prelu", weights.reshape(slope, shape))
    return p.layer(x, "PReLU", shared_axes=shared or None, name=name)
