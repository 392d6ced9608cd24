"""Mark the source's weights as trained, and the model as one whose Dropout stays.

Later passes move and reshape a trained weight but never compute with it. A constant counts as
one if it is a float tensor of rank 1 or more that has a name of its own.
"""

from __future__ import annotations

import dataclasses
import re

import onnx_ir as ir

from irconv.core import modules, provenance
from irconv.core.graph import is_float, rank
from irconv.core.names import is_made_up
from irconv.core.shapes import sizes

_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)_l\d+(_reverse)?")


def run(model: ir.Model, keep_state: bool = False) -> None:
    """With `keep_state`, the tensors of a PyTorch source's state dict also stay in one piece."""
    model.meta["trainable"] = True
    state = modules.state(model) if keep_state else {}
    for value in model.graph.initializers.values():
        if (origin := provenance.weight_origin(value)) is None:
            continue
        if origin.name in state and (is_float(value) or not sizes.is_size_like(value)):
            # The exporter regroups a recurrent layer's weights, and the back end undoes that.
            is_whole = not _RECURRENT.fullmatch(origin.name.rpartition(".")[2])
            origin = dataclasses.replace(origin, trained=True, is_whole=is_whole)
        elif is_float(value) and _is_weight(value, origin.name):
            origin = dataclasses.replace(origin, trained=True)
        provenance.set_weight_origin(value, origin)


def _is_weight(value: ir.Value, name: str) -> bool:
    """Some operators take floats that are settings."""
    settings = {"Clip": 1, "Dropout": 1, "Pad": 2, "Pow": 1, "Range": 0, "Resize": 1}
    if any(index >= settings.get(node.op_type, 99) for node, index in value.uses()):
        return False
    return rank(value) > 0 and not is_made_up(name)
