"""Operators that act only in training."""

from __future__ import annotations

import json
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends.keras import stock
from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.calls import number, tuple_of
from irconv.core.graph import is_float, rank
from irconv.core.ops import limits
from irconv.core.training import Kind


@lowering(Kind.STOP_GRADIENT.value)
def stop_gradient(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"ops.stop_gradient({p[x]})" if is_float(x) else p[x]


@lowering("Dropout", unless=[limits.computed("ratio", 1)], reads=["seed"])
def dropout(p: Printer, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> str:
    return p.layer(x, "Dropout", p.number(ratio) if ratio else 0.5)


def _noise_shape(x: ir.Value, shared: Sequence[int]) -> str | None:
    covered = {axis % rank(x) for axis in shared}
    return tuple_of(1 if axis in covered else None for axis in range(rank(x))) if shared else None


@lowering(Kind.SHARED_DROPOUT.value)
def shared_dropout(
    p: Printer, node: ir.Node, x: ir.Value, *, rate: float, shared: Sequence[int] = ()
) -> str:
    if 3 <= rank(x) <= 5 and _noise_shape(x, shared) == _noise_shape(x, range(1, rank(x) - 1)):
        return p.layer(x, f"SpatialDropout{rank(x) - 2}D", number(rate))
    return p.layer(x, "Dropout", number(rate), noise_shape=_noise_shape(x, shared))


@lowering(Kind.ALPHA_DROPOUT.value)
def alpha_dropout(
    p: Printer, node: ir.Node, x: ir.Value, *, rate: float, shared: Sequence[int] = ()
) -> str:
    if rate == 1:  # Keras would divide by zero
        return p.layer(x, "Dropout", 1.0)
    return p.layer(x, "AlphaDropout", number(rate), noise_shape=_noise_shape(x, shared))


@lowering(Kind.GAUSSIAN_DROPOUT.value)
def gaussian_dropout(p: Printer, node: ir.Node, x: ir.Value, *, rate: float) -> str:
    return p.layer(x, "GaussianDropout", number(rate))


@lowering(Kind.GAUSSIAN_NOISE.value)
def gaussian_noise(p: Printer, node: ir.Node, x: ir.Value, *, stddev: float) -> str:
    if 0 <= stddev <= 1:  # Keras takes no other
        return p.layer(x, "GaussianNoise", number(stddev))
    return f"{p[x]} + {number(stddev)} * {p.stock(x, 'GaussianNoise', 1.0)}(ops.zeros_like({p[x]}))"


def layer_arguments(layer: str, config: str) -> dict[str, str] | None:
    """The arguments that recreate a stock layer from its config, or None if that is impossible."""
    import keras

    found = stock.find("layers", layer)
    if found is None or not issubclass(found, keras.Layer) or found is keras.layers.Lambda:
        return None
    return stock.arguments(found, json.loads(config))


@lowering(Kind.KERAS_LAYER.value)
def keras_layer(p: Printer, node: ir.Node, x: ir.Value, *, layer: str, config: str) -> str:
    given = layer_arguments(layer, config)
    assert given is not None, "the target has said that it expresses this layer"
    return p.layer(x, layer, **given)


@lowering(Kind.MODE.value)
def mode(p: Printer, node: ir.Node, *unused: ir.Value) -> None:
    """Print nothing: an If gets the flag from Keras, and other readers get it from the printer."""
