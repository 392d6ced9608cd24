"""Mark the source's weights as trained, and the model as one whose Dropout stays.

Later passes move and reshape a trained weight but never compute with it. A constant counts as
one if it is a float tensor of rank 1 or more that has a name of its own.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import is_float, rank
from irconv.core.names import is_made_up


def run(model: ir.Model) -> None:
    model.meta["trainable"] = True
    for value in model.graph.initializers.values():
        origin = provenance.weight_origin(value)
        if origin is not None and is_float(value) and _is_weight(value, origin.name):
            provenance.set_weight_origin(value, dataclasses.replace(origin, trained=True))


def _is_weight(value: ir.Value, name: str) -> bool:
    """Some operators take floats that are settings."""
    settings = {"Clip": 1, "Dropout": 1, "Pad": 2, "Pow": 1, "Range": 0, "Resize": 1}
    if any(index >= settings.get(node.op_type, 99) for node, index in value.uses()):
        return False
    return rank(value) > 0 and not is_made_up(name)
