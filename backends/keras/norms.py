"""Normalisation layers. A gain or a shift that the layer cannot hold is applied after it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras import snippets, ties
from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.calls import call, number, one_or_all, unless
from irconv.backends.summing import has_large_maps
from irconv.core import provenance, weights
from irconv.core.graph import rank
from irconv.core.ops import limits
from irconv.core.ops.operators import LEAST_SPREAD, RMS_NORM, STANDARDISE, is_placeholder
from irconv.core.training import Kind

_FIXED = [
    limits.COMPUTED_WEIGHTS,
    limits.MIXED_DTYPES,
    limits.rank_outside(2, 5),
    limits.FREE_CHANNELS,
]


@dataclass(frozen=True)
class _Affine:
    """A norm's gain and shift, split into what the layer holds and what is applied after it."""

    held: dict[str, ir.Value]
    gain: ir.Value | None  # the gain and the shift that are applied after the layer
    shift: ir.Value | None

    @classmethod
    def of(
        cls, p: Printer, gain: ir.Value, shift: ir.Value | None, trains: bool | None = None
    ) -> _Affine:
        """Pass `trains` if the layer's running statistics already decide its `trainable`."""
        left = {"gamma": None if is_placeholder(gain, 1) else gain}
        left["beta"] = None if is_placeholder(shift, 0) else shift
        held = {}
        for role, weight in left.items():
            if weight is not None:
                trains = parameters.trains(weight) if trains is None else trains
                if not p.can_hold(weight, trains):
                    break
                held[role], left[role] = weight, None
        return cls(held, left["gamma"], left["beta"])

    @property
    def settings(self) -> dict[str, object]:
        roles = {"center": "beta", "scale": "gamma"}
        return {name: unless(role in self.held, True) for name, role in roles.items()}

    def bind(self, p: Printer, node: ir.Node, code: str) -> None:
        if self.gain or self.shift:
            code = p.let(code, may_inline=False)
            code = f"{code} * {p[self.gain]}" if self.gain else code
            code = f"{code} + {p[self.shift]}" if self.shift else code
        p.bind(node.outputs[:1], code)


def _epsilon(epsilon: float) -> object:
    return unless(number(epsilon), 1e-3)


@lowering("BatchNormalization", unless=_FIXED)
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
) -> None:
    """Freeze statistics with `trainable`, since `training=False` would spread to later layers."""
    is_stated = provenance.behaviour(node, Kind.BATCH_STATISTICS) or provenance.is_trained(mean)
    updates = bool(is_stated) and not provenance.behaviour(node, Kind.FIXED_STATISTICS)
    if p.is_standalone(mean) or p.is_standalone(variance):
        if updates:
            raise ties.refusal([mean, variance])
        tensors = p[x], p[mean], p[variance]
        code = call("ops.batch_normalization", *tensors, -1, epsilon=number(epsilon))
        outside = [None if is_placeholder(w, fill) else w for w, fill in ((gain, 1), (shift, 0))]
        _Affine({}, *outside).bind(p, node, code)
        return
    affine = _Affine.of(p, gain, shift, updates)
    decay = unless(number(momentum) if is_stated else 0.99, 0.99)
    settings = {"momentum": decay, "epsilon": _epsilon(epsilon), **affine.settings}
    held = affine.held | {"moving_mean": mean, "moving_variance": variance}
    code = p.stock(x, "BatchNormalization", **settings)
    layer, operand = p.with_weights(node, "norm", code, held, trains=updates), p[x]
    if updates and (earlier := p.updates.add(node, mean)) is not None:
        p.script.helpers[snippets.AFTER] = None
        operand = call("after", p[earlier], operand)
    affine.bind(p, node, call(layer, operand))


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
) -> None:
    affine = _Affine.of(p, gain, shift)
    width = 1 if num_groups == -1 else weights.shape_of(gain)[0] // num_groups
    # A single group spans all trailing axes, which TensorFlow sums accurately.
    is_large = num_groups != 1 and has_large_maps(x, range(1, rank(x) - 1), width)
    settings = {"axis": unless(1 if is_large else -1, -1), "epsilon": _epsilon(epsilon)}
    code = p.stock(x, "GroupNormalization", num_groups, **settings, **affine.settings)
    layer = p.with_weights(node, "norm", code, affine.held)
    if is_large:
        p.script.helpers[snippets.CHANNELS_FIRST] = None
    affine.bind(p, node, call("channels_first", layer, p[x]) if is_large else call(layer, p[x]))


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
) -> None:
    axes = unless(one_or_all(range(axis % rank(x) - rank(x), 0)), -1)
    affine = _Affine.of(p, gain, shift)
    code = p.stock(x, "LayerNormalization", axis=axes, epsilon=_epsilon(epsilon), **affine.settings)
    affine.bind(p, node, call(p.with_weights(node, "norm", code, affine.held), p[x]))


@lowering(RMS_NORM, unless=[limits.COMPUTED_WEIGHTS])
def rms_norm(p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, *, epsilon: float) -> None:
    affine = _Affine.of(p, gain, None)
    if affine.held:
        code = p.stock(x, "RMSNormalization", epsilon=unless(number(epsilon), 1e-6))
        code = call(p.with_weights(node, "norm", code, {"scale": gain}), p[x])
    else:
        code = call("ops.rms_normalization", p[x], epsilon=number(epsilon))
    affine.bind(p, node, code)


@lowering(STANDARDISE)
def standardise(
    p: Printer, node: ir.Node, x: ir.Value, mean: ir.Value, variance: ir.Value, *, invert: int
) -> str:
    if p.is_standalone(mean) or p.is_standalone(variance):
        spread = f"ops.maximum(ops.sqrt({p[variance]}), {LEAST_SPREAD})"
        return f"{p[x]} * {spread} + {p[mean]}" if invert else f"({p[x]} - {p[mean]}) / {spread}"
    axes = one_or_all(range(-rank(mean), 0)) if rank(mean) else "None"
    code = p.stock(x, "Normalization", axis=unless(axes, -1), invert=unless(bool(invert), False))
    p.script.helpers[snippets.WITH_STATISTICS] = None
    held = {"mean": mean, "variance": variance}
    return call(p.with_weights(node, "norm", code, held, trains=True), p[x])
