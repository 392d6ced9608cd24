"""Finds training behaviour that legalisation would take away with the node that has it."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import walk
from irconv.core.ops.operators import plain_kind
from irconv.core.training import Behaviour, Kind

_RECURRENT = "GRU", "LSTM", "RNN"
_CARRIERS = {
    Kind.BATCH_STATISTICS: ("BatchNormalization",),
    Kind.CUMULATIVE_STATISTICS: ("BatchNormalization",),
    Kind.PADDING_ROW: ("Gather",),
    Kind.STEP_DROPOUT: _RECURRENT,
    Kind.RECURRENT_DROPOUT: _RECURRENT,
}


def find(model: ir.Model) -> list[Behaviour]:
    """The behaviours of which only the pieces of a decomposed node still know."""
    is_kept: dict[Behaviour, bool] = {}
    for node in walk(model.graph):
        for item in provenance.node_origin(node).behaviours:
            if item.kind in _CARRIERS:
                is_kept[item] = is_kept.get(item, False) or plain_kind(node) in _CARRIERS[item.kind]
    return [item for item, kept in is_kept.items() if not kept]
