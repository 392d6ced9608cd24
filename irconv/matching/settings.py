"""An operator's settings, in a form in which equal ones compare equal. Defaults are left out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    attributes,
    is_constant,
    is_float,
    is_ranked,
    kind,
    operand,
    pad_pairs,
    present,
    reduced_axes,
    scalar,
    static_shape,
)
from irconv.core.ops import families, windows
from irconv.core.ops.resizing import Resizing
from irconv.matching.layers import Layer

Settings = dict[str, Any]

DEFAULTS = {"stride": 1, "dilation": 1, "groups": 1, "padding": 0}

_GLOBAL_POOLS = {
    "GlobalAveragePool": ("AveragePool", "ReduceMean"),
    "GlobalMaxPool": ("MaxPool", "ReduceMax"),
}
_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}
_ALPHAS = {"Celu": 1.0, "Elu": 1.0, "HardSigmoid": 0.2, "LeakyRelu": 0.01}


def of(node: ir.Node) -> Settings:
    """The node's settings, under the names that messages use."""
    if not is_ranked(node):
        return {}
    operator = kind(node)
    if operator in ("AveragePool", "Conv", "ConvTranspose", "MaxPool"):
        return _window(node) if windows.has_fixed_kernel(node) else {}
    if operator == "Resize" and (resizing := Resizing.of(node)) is not None:
        return _resize(resizing)
    if operator.endswith(("Normalization", "Norm")):
        groups = {"groups": attribute(node, "num_groups")} if "Group" in operator else {}
        return {"epsilon": _rounded(attribute(node, "epsilon", 1e-5))} | groups
    if operator in ("GRU", "LSTM", "RNN"):
        return _recurrent(node)
    if operator == "Pad":
        pairs = tuple((pad_pairs(node) or [])[2:])
        fill = _rounded(scalar(operand(node, 2)) or 0)
        return {"amounts": pairs, "fill": attribute(node, "mode", "constant"), "value": fill}
    if operator in ("LogSoftmax", "Softmax"):
        return {"axis": attribute(node, "axis", -1) % len(node.outputs[0].shape or [0])}
    if operator in families.REDUCTIONS:
        return {"axes": tuple(reduced_axes(node) or ())}
    if operator == "Clip":
        return {"bounds": tuple(_rounded(scalar(operand(node, index))) for index in (1, 2))}
    if operator == "Gelu":
        return {"approximate": attribute(node, "approximate", "none")}
    if operator in _ALPHAS:
        name = "slope" if operator == "LeakyRelu" else "alpha"
        return {name: _rounded(attribute(node, "alpha", _ALPHAS[operator]))}
    if operator in families.BROADCASTING - {"PRelu"}:
        numbers = [scalar(x) for x in present(node) if is_constant(x) and is_float(x)]
        return {"constant": _rounded(numbers[0])} if numbers and numbers[0] is not None else {}
    given = attributes(node).items()
    return {name: _rounded(item) for name, item in given if isinstance(item, str | int | float)}


def summary(node: ir.Node) -> tuple[str, Settings]:
    """The operator and its settings, with one name for the many spellings of a global pool."""
    operator = kind(node)
    for word, spellings in _GLOBAL_POOLS.items():
        if operator in spellings:
            before, after = static_shape(present(node)[0]) or (), static_shape(node.outputs[0])
            is_map = len(before) > 2 and before[-1] > 1
            if is_map and after is not None and math.prod(after) == before[0] * before[1]:
                return word, {}
    return operator, of(node)


def of_layer(layer: Layer) -> Settings:
    if layer.epsilon is not None:
        return {"epsilon": layer.epsilon}
    return {} if layer.node is None else of(layer.node)


def differences(a: Settings, b: Settings) -> dict[str, tuple[Any, Any]]:
    """The two values of each setting that differs."""
    pairs = {
        name: (a.get(name, DEFAULTS.get(name)), b.get(name, DEFAULTS.get(name))) for name in b | a
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1] and None not in pair}


def _rounded(item: Any) -> Any:
    return float(f"{item:.6g}") if isinstance(item, float) else item


def uniform(items: tuple[Any, ...]) -> Any:
    """One value if all are equal, and otherwise the tuple."""
    return items[0] if len(set(items)) == 1 else items


def _window(node: ir.Node) -> Settings:
    found: Settings = {}
    window: windows.Window | windows.Spread
    if kind(node) == "ConvTranspose":
        window = windows.Spread.of(node)
        pairs = window.crops
    else:
        window = windows.Window.of(node)
        pairs = window.reach
    if kind(node).endswith("Pool"):
        found["window"] = uniform(window.kernel)
    found |= {"stride": uniform(window.strides), "dilation": uniform(window.dilations)}
    found["groups"] = attribute(node, "group", 1)
    found["padding"] = pairs if np.any(pairs) else 0
    if kind(node) == "AveragePool" and window.is_padded:
        found["count_include_pad"] = bool(attribute(node, "count_include_pad"))
    return {name: item for name, item in found.items() if item != DEFAULTS.get(name)}


def _resize(resizing: Resizing) -> Settings:
    found = {"resize mode": resizing.mode, "size": resizing.after}
    if resizing.mode != "nearest":
        return found | {"resize alignment": resizing.coordinates}
    rule = (
        "asymmetric, floor" if resizing.repeats else f"{resizing.coordinates}, {resizing.rounding}"
    )
    return found | {"pixel choice": rule}


def _recurrent(node: ir.Node) -> Settings:
    usual = _ACTIVATIONS[kind(node)]
    names = [name.lower() for name in attribute(node, "activations") or usual][: len(usual)]
    found: Settings = {"activation": names[-1]}
    if kind(node) != "RNN":
        found["recurrent_activation"] = names[0]
    if kind(node) == "GRU":
        found["reset_after"] = bool(attribute(node, "linear_before_reset"))
    return found
