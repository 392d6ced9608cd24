"""Augmentation layers. In inference they only cast their input."""

from __future__ import annotations

import inspect
import json
from typing import Any

import onnx_ir as ir

from irconv.core.graph import is_float, made_by, required
from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.registry import ALL_SETTINGS, constructor_defaults, lowering
from irconv.frontends.keras.versions import dtype_of, stock_name

_MIXING = ("AugMix", "CutMix", "MixUp", "Mosaic", "RandAugment", "Solarization")
_RESIZING = ("RandomCrop", "RandomHeight", "RandomWidth")
# Keras 2's RandomContrast draws once for a batch, and Keras 3's for each image.
_SAME_IN_BOTH = [f"Random{x}" for x in ("Brightness", "Flip", "Rotation", "Translation", "Zoom")]
_LEFT_OUT = ("name", "dtype", "trainable", "batch_input_shape", "activity_regularizer", "rng_type")


@lowering(*_SAME_IN_BOTH, "RandomContrast", reads=ALL_SETTINGS, integers=True)
def augmentation(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if not isinstance(x, ir.Value):
        raise Unhandled
    keeps_integers = stock_name(layer) in ("RandomBrightness", "RandomContrast")
    return x if keeps_integers and not b.keras.is_2 else b.cast(x, dtype_of(layer.compute_dtype))


def is_augmentation(layer: Any) -> bool:
    """Whether this is a stock layer that changes its input at random in training."""
    name = stock_name(layer) or ""
    return name in _MIXING or (name.startswith("Random") and name != "RandomFourierFeatures")


def marked(b: LayerBuilder, layer: Any, inputs: list[ir.Value], y: Any) -> Any:
    """Mark the layer's inference result `y`, so that a target applies the layer in training."""
    name = type(layer).__name__
    is_carried = name in _SAME_IN_BOTH if b.keras.is_2 else name not in _RESIZING
    if is_carried and isinstance(y, ir.Value) and is_float(y) and _is_copy(y, inputs):
        settings = {"layer": name, "config": json.dumps(_config(b, layer))}
        return b.marked(y, Kind.KERAS_LAYER, f"the augmentation {name}", **settings)
    b.note(f"the augmentation {name}")
    return y


def _is_copy(y: ir.Value, inputs: list[ir.Value]) -> bool:
    while y not in inputs and (node := made_by(y, "Cast", "Identity")) is not None:
        y = required(node)
    return [y] == inputs


def _config(b: LayerBuilder, layer: Any) -> dict[str, Any]:
    """The layer's constructor arguments that are not at their defaults."""

    def plain(item: Any) -> Any:
        return json.loads(json.dumps(item, default=lambda number: number.tolist()))

    defaults = constructor_defaults(layer) | {"data_format": "channels_last"}
    config = layer.get_config() | {"data_format": getattr(layer, "data_format", "channels_last")}
    config = {
        key: plain(item)
        for key, item in config.items()
        if key not in _LEFT_OUT and (key not in defaults or plain(item) != plain(defaults[key]))
    }

    def rebuilt(arguments: dict[str, Any]) -> Any:
        return plain(type(layer)(**arguments, name=layer.name).get_config())

    # Keras 3 stores many a default of one number as a range.
    named = inspect.signature(type(layer)).parameters
    for key in [] if b.keras.is_2 else [key for key in config if key in named]:
        rest = {name: item for name, item in config.items() if name != key}
        has_number = isinstance(named[key].default, int | float)
        if has_number and rebuilt(rest) == rebuilt(config):
            config = rest
    return config
