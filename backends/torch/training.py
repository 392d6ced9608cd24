"""Operators that differ from the identity only in training: dropout, noise and `detach`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.backends.printer.calls import call, number
from irconv.backends.torch.printer import Printer, lowering
from irconv.core.graph import dims, rank, scalar
from irconv.core.ops import limits
from irconv.core.training import Kind


@lowering(Kind.STOP_GRADIENT.value)
def stop_gradient(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{p[x]}.detach()"


@lowering(Kind.MODE.value)
def is_training(p: Printer, node: ir.Node, false: ir.Value) -> None:
    """Print nothing: each reader of the flag uses its own `self.training`."""


@lowering("Dropout", unless=[limits.computed("ratio", 1)], reads=["seed"])
def dropout(p: Printer, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> str:
    code = call("nn.Dropout", ratio and number(scalar(ratio)))
    return f"{p.layer(node, 'dropout', code)}({p[x]})"


def _shares(x: ir.Value, shared: Sequence[int], axes: Iterable[int]) -> bool:
    """Whether the mask is shared along exactly `axes`, ignoring axes of size 1."""
    return all(dims(x)[axis] == 1 for axis in {axis % rank(x) for axis in shared} ^ set(axes))


def _listed(x: ir.Value, shared: Sequence[int]) -> list[int]:
    return sorted({int(axis) % rank(x) for axis in shared})


@lowering(Kind.SHARED_DROPOUT.value)
def shared_dropout(
    p: Printer, node: ir.Node, x: ir.Value, *, rate: float, shared: Sequence[int] = ()
) -> str:
    default_name = "dropout"
    if not shared:
        code = call("nn.Dropout", number(rate))
    elif 3 <= rank(x) <= 5 and _shares(x, shared, range(2, rank(x))):
        code = call(f"nn.Dropout{rank(x) - 2}d", number(rate))
    elif _shares(x, shared, range(1, rank(x))):
        default_name, code = "drop_path", call(p.snippet("DropPath"), number(rate))
    else:
        code = call(p.snippet("SharedDropout"), number(rate), shared=_listed(x, shared))
    return f"{p.layer(node, default_name, code)}({p[x]})"


@lowering(Kind.ALPHA_DROPOUT.value)
def alpha_dropout(
    p: Printer, node: ir.Node, x: ir.Value, *, rate: float, shared: Sequence[int] = ()
) -> str:
    if rate == 1 or _shares(x, shared, ()):
        code = call("nn.AlphaDropout", number(rate))
    elif rank(x) > 2 and _shares(x, shared, range(2, rank(x))):
        code = call("nn.FeatureAlphaDropout", number(rate))
    else:
        code = call(p.snippet("SharedAlphaDropout"), number(rate), shared=_listed(x, shared))
    return f"{p.layer(node, 'dropout', code)}({p[x]})"


@lowering(Kind.GAUSSIAN_DROPOUT.value)
def gaussian_dropout(p: Printer, node: ir.Node, x: ir.Value, *, rate: float) -> str:
    code = call(p.snippet("GaussianDropout"), number(rate))
    return f"{p.layer(node, 'dropout', code)}({p[x]})"


@lowering(Kind.GAUSSIAN_NOISE.value)
def gaussian_noise(p: Printer, node: ir.Node, x: ir.Value, *, stddev: float) -> str:
    code = call(p.snippet("GaussianNoise"), number(stddev))
    return f"{p.layer(node, 'noise', code)}({p[x]})"
