"""Normalisation: a stock layer if that can hold the weights, else the functional form."""

from __future__ import annotations

import ast
from decimal import Decimal

import onnx_ir as ir

from irconv.backends.printer.calls import call, number, one_or_all, tuple_of, unless
from irconv.backends.printer.trees import parsed
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import provenance, weights
from irconv.core.graph import attributes, constant, dims, kind, present, rank, required
from irconv.core.ops import limits
from irconv.core.ops.operators import RMS_NORM, is_placeholder
from irconv.core.ops.support import limit
from irconv.core.training import Kind

_FIXED = [limits.COMPUTED_WEIGHTS, limits.MIXED_DTYPES]
STATISTICS_MODES = Kind.BATCH_STATISTICS, Kind.CUMULATIVE_STATISTICS, Kind.FIXED_STATISTICS

Affine = dict[str, ir.Value | None]  # `weight` and `bias`


def _epsilon(epsilon: float) -> object:
    return unless(number(epsilon), 1e-5)


def _is_identity(value: ir.Value | None, fill: int) -> bool:
    """Whether a gain or a shift has no effect, and is not a parameter of the source."""
    if value is None or is_placeholder(value, fill):
        return True
    origin, known = provenance.weight_origin(value), constant(value)
    is_plain = origin is not None and origin.is_buffer and not origin.trained
    return is_plain and known is not None and bool((known == fill).all())


def _affine(p: Printer, gain: ir.Value, shift: ir.Value | None = None) -> Affine:
    """The norm's weight and bias. It must not gain a parameter that the source lacks."""
    if not p.context.is_trainable:
        is_bare = is_placeholder(gain, 1) and is_placeholder(shift, 0)
        return {"weight": None if is_bare else gain, "bias": None if is_bare else shift}
    return {
        "weight": None if _is_identity(gain, 1) else gain,
        "bias": None if _is_identity(shift, 0) else shift,
    }


def _lacking(affine: Affine) -> list[str]:
    """The parameter to remove from a stock layer that can only have both or neither."""
    return [name for name, value in affine.items() if not value and any(affine.values())]


def _codes(p: Printer, affine: Affine) -> dict[str, str]:
    return {name: p[value] for name, value in affine.items() if value}


def _per_channel(x: ir.Value) -> str:
    return call(".reshape", -1, *[1] * (rank(x) - 2))


def _mode(node: ir.Node) -> Kind:
    found = provenance.behaviour(node, *STATISTICS_MODES)
    return found.kind if found else Kind.BATCH_STATISTICS


@limit("computed statistics")
def _COMPUTED_STATISTICS(node: ir.Node) -> bool:
    """A computed gain or shift is accepted only where training needs the node to stay whole."""
    first = 3 if provenance.behaviour(node, *STATISTICS_MODES) else 1
    return limits.computed("", *range(first, 5)).applies(node)


def _owns_statistics(node: ir.Node) -> bool:
    """Whether one layer can replace all the nodes that use this node's running statistics."""

    def facts(own: ir.Node) -> object:
        pairs = zip(present(own)[1:3], (1, 0), strict=False)
        affine = [value for value, fill in pairs if not _is_identity(value, fill)]
        return _mode(own), attributes(own), affine, present(own)[3:], rank(required(own)) < 4

    users = {user for value in present(node)[3:] for user in value.consumers()}
    return all(kind(user) == kind(node) and facts(user) == facts(node) for user in users)


def _has_layer(p: Printer, node: ir.Node) -> bool:
    """Whether a stock BatchNorm may hold the statistics, so that other users see its updates."""
    if not p.context.is_trainable or _mode(node) is Kind.CUMULATIVE_STATISTICS:
        return True
    is_updated = any(
        kind(user) == kind(node) and _mode(user) is not Kind.FIXED_STATISTICS
        for user in required(node, 3).consumers()
    )
    if _owns_statistics(node) or not is_updated:
        return True
    # With a complete state dict, the other users can read the layer's buffers by key.
    return p.context.state.is_complete and _mode(node) is not Kind.FIXED_STATISTICS


@lowering(
    "BatchNormalization",
    unless=[_COMPUTED_STATISTICS, limits.MIXED_DTYPES, limits.rank_outside(2, 5)],
)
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
    mode, affine = _mode(node), _affine(p, gain, shift)
    is_fixed, update = mode is Kind.FIXED_STATISTICS, "0.1"
    if mode is Kind.CUMULATIVE_STATISTICS:
        update = "None"
    elif p.context.is_trainable:
        update = repr(float(1 - Decimal(number(momentum))))  # 1 - 0.9 is not 0.1 in binary
    settings = {"eps": _epsilon(epsilon), "momentum": unless(update, 0.1)}
    statistics = {"running_mean": mean, "running_var": variance}
    name = f"BatchNorm{max(rank(x) - 2, 1)}d"

    def made(is_affine: bool) -> str:
        given = {"affine": unless(is_affine, True), "dtype": unusual_dtype(x)}
        return call(f"nn.{name}", *dims(mean), **settings, **given, frozen=unless(is_fixed, False))

    code, held = made(any(affine.values())), affine | statistics
    if _has_layer(p, node) and (layer := p.stock(node, "norm", code, held, _lacking(affine))):
        if is_fixed:
            p.snippet(f"Frozen{name}")
        return f"{layer}({p[x]})"
    if mode is Kind.CUMULATIVE_STATISTICS:  # only the layer counts batches
        code = f"{p.layer(node, 'norm', made(False), **statistics)}({p[x]})"
        spread = _per_channel(x) if rank(x) > 2 else ""
        for own, operand in _codes(p, affine).items():
            code += f" {'*' if own == 'weight' else '+'} {operand}{spread}"
        return code
    stored = p[x], p[mean], p[variance]
    how = {"eps": settings["eps"]} if is_fixed else {"training": "self.training", **settings}
    return call("F.batch_norm", *stored, **_codes(p, affine), **how)


def choose_classes(tree: ast.expr) -> ast.expr:
    """Turn a BatchNorm's `frozen` argument, which let blocks merge, into a choice of class."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Attribute(ast.Name("nn"), name), _, [*rest, ast.keyword("frozen", on)]
            ):
                frozen, is_always = parsed(f"Frozen{name}"), isinstance(on, ast.Constant)
                node.func = frozen if is_always else ast.IfExp(on, frozen, node.func)
                node.keywords = rest
    return tree


@limit("a single pixel")
def _SINGLE_PIXEL(node: ir.Node) -> bool:
    return all(size == 1 for size in dims(required(node))[2:])


@limit("a batch that the data may leave empty")
def _NO_SAMPLES(node: ir.Node) -> bool:
    return 0 in limits.emptied_axes(required(node))


def _layer(p: Printer, node: ir.Node, code: str, affine: Affine, lacks: list[str]) -> str | None:
    """A norm with neither weights nor statistics reads better as a function."""
    return p.stock(node, "norm", code, affine, lacks) if any(affine.values()) else None


@lowering(
    "InstanceNormalization", unless=[*_FIXED, limits.FEATURE_MAP_RANK, _SINGLE_PIXEL, _NO_SAMPLES]
)
def instance_norm(
    p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, shift: ir.Value, *, epsilon: float
) -> str:
    name, affine = f"nn.InstanceNorm{rank(x) - 2}d", _affine(p, gain, shift)
    code = call(name, *dims(gain), eps=_epsilon(epsilon), affine=True, dtype=unusual_dtype(x))
    if layer := _layer(p, node, code, affine, _lacking(affine)):
        return f"{layer}({p[x]})"
    return call("F.instance_norm", p[x], **_codes(p, affine), eps=_epsilon(epsilon))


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
    data = f"{p[x]}.contiguous()" if p.context.moves_channels and rank(x) > 3 else p[x]
    eps, affine = _epsilon(epsilon), _affine(p, gain, shift)
    if affine["bias"] and not affine["weight"]:  # its backward kernel needs a gain with a shift
        return f"{call('F.group_norm', data, num_groups, eps=eps)} + {p[shift]}{_per_channel(x)}"
    code = call("nn.GroupNorm", num_groups, *dims(gain), eps=eps, dtype=unusual_dtype(x))
    if layer := _layer(p, node, code, affine, _lacking(affine)):
        return f"{layer}({data})"
    return call("F.group_norm", data, num_groups, **_codes(p, affine), eps=eps)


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
    shape, affine = weights.shape_of(gain), _affine(p, gain, shift)
    size = one_or_all(shape) if len(shape) == 1 else tuple_of(shape)
    bias = unless(bool(affine["bias"]), True)
    code = call("nn.LayerNorm", size, eps=_epsilon(epsilon), bias=bias, dtype=unusual_dtype(x))
    if layer := _layer(p, node, code, affine, [] if affine["weight"] else ["weight"]):
        return f"{layer}({p[x]})"
    given = _codes(p, affine)
    placed = [given.pop(name) for name in list(given)] if affine["weight"] else []
    return call("F.layer_norm", p[x], tuple_of(shape), *placed, **given, eps=_epsilon(epsilon))


@lowering(RMS_NORM, unless=[limits.COMPUTED_WEIGHTS])
def rms_norm(p: Printer, node: ir.Node, x: ir.Value, gain: ir.Value, *, epsilon: float) -> str:
    affine = _affine(p, gain)
    code = call("nn.RMSNorm", *dims(gain), eps=number(epsilon), dtype=unusual_dtype(x))
    if layer := _layer(p, node, code, affine, []):
        return f"{layer}({p[x]})"
    given = _codes(p, affine).values()
    return call("F.rms_norm", p[x], tuple_of(dims(gain)), *given, eps=number(epsilon))
