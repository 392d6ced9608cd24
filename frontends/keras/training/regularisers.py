"""Describes regularisers and constraints by the configs from which Keras 3 rebuilds them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import is_float
from irconv.core.training import Behaviour, Kind
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.builder import LayerBuilder
from irconv.frontends.keras.versions import is_variable, stock_name

# The classes that are the same in both versions, with the attributes that they are made of.
_STOCK = {
    Kind.REGULARIZER: {
        "L1": ("l1",),
        "L2": ("l2",),
        "L1L2": ("l1", "l2"),
        "OrthogonalRegularizer": ("factor", "mode"),
    },
    Kind.CONSTRAINT: {
        "MaxNorm": ("max_value", "axis"),
        "MinMaxNorm": ("min_value", "max_value", "rate", "axis"),
        "NonNeg": (),
        "UnitNorm": ("axis",),
    },
}
_MODULES = {Kind.REGULARIZER: "keras.regularizers", Kind.CONSTRAINT: "keras.constraints"}
_NOUNS = {Kind.REGULARIZER: "regulariser", Kind.CONSTRAINT: "constraint"}


def behaviour(kind: Kind, item: Any, owner: str) -> Behaviour:
    """The training behaviour of a weight that has this regulariser or constraint."""
    if (config := _settings(kind, item)) is None:
        return Behaviour(Kind.OTHER, owner, detail=f"the {_NOUNS[kind]} {_title(item)}")
    described = {
        "module": _MODULES[kind],
        "class_name": type(item).__name__,
        "config": config,
        "registered_name": None,
    }
    return Behaviour(kind, owner, {"config": json.dumps(described)})


def _title(item: Any) -> str:
    return repr(getattr(item, "__name__", type(item).__name__))


def _settings(kind: Kind, item: Any) -> dict[str, Any] | None:
    """The config of a stock object that holds plain numbers, or None for any other."""
    if (names := _STOCK[kind].get(stock_name(item) or "")) is None:
        return None
    found = {}
    for name in names:
        value = getattr(item, name)
        if hasattr(value, "shape") and not len(value.shape) and not is_variable(value):
            value = np.asarray(value)  # through `str`, a float32 0.01 stays 0.01
            value = float(str(value)) if dtypes.is_float(value.dtype) else value.item()
        elif isinstance(value, Sequence) and not isinstance(value, str):
            value = [int(axis) for axis in value]
        elif not isinstance(value, int | float | str | None):
            return None  # such as a variable that a schedule changes
        found[name] = value
    return found


def mark_activity(b: LayerBuilder, layer: Any, results: Any) -> Any:
    """Mark a layer's results with its activity regulariser, if it has one."""
    regulariser = getattr(layer, internals.activity_attribute(b.keras.is_2), None)
    if b.modes is None or regulariser is None:
        return results
    config = _settings(Kind.REGULARIZER, regulariser)
    if config is None or "factor" in config:
        b.note(f"the activity regulariser {_title(regulariser)}")
        return results
    if not (config := {name: factor for name, factor in config.items() if factor}):
        return results

    def marked(y: Any) -> Any:
        if not isinstance(y, ir.Value):
            return y
        if not is_float(y):
            b.note("an activity regulariser on integers")
            return y
        settings = {"layer": "ActivityRegularization", "config": json.dumps(config)}
        y = b.marked(y, Kind.KERAS_LAYER, "an activity regulariser", **settings)
        b.penalties.append(y)
        return y

    return b.keras.tree.map_structure(marked, results)
