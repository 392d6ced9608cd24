"""Protect the source's weights and training behaviour from the passes that follow.

    y = Identity(x)  marked as a stopped gradient    ->  y = irconv.StopGradient(x)

Later passes transpose and reshape a trained weight, but never compute with it or cut it. PyTorch
and Keras say which constants are weights. For other sources, a float constant counts as one if it
has a name of its own and is not an operator's setting.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from irconv.core import modules, provenance, training, weights
from irconv.core.builder import Builder
from irconv.core.graph import is_embedding, is_float, kind, rank, required, walk
from irconv.core.names import is_made_up, is_weight_name
from irconv.core.ops import families
from irconv.core.rewriting import attempt
from irconv.core.shapes.elements import is_size_like
from irconv.core.training import Kind, Training
from irconv.passes.registry import Goal, Position, graph_pass
from irconv.passes.training import merged_weights

_FIRST_SETTING = {"Clip": 1, "Dropout": 1, "Pad": 2, "Pow": 1, "Range": 0, "Resize": 1}
_REGROUPING = families.RESHAPES | {"Concat", "Gather", "Identity", "Slice", "Split", "Transpose"}


@graph_pass(
    "keep-trainable",
    "Protect the weights and the training behaviour from later passes",
    required=True,
    applies=lambda goal: goal.trainable,
    position=Position.FIRST,
)
def run(model: ir.Model, goal: Goal) -> bool:
    model.meta["trainable"] = True
    state = modules.state(model) if goal.target.keeps_state_dict else {}
    is_declared = Training.of(model).is_declared
    if not (is_declared or modules.state(model)):
        merged_weights.separate(model)
    for value in model.graph.initializers.values():
        if (origin := provenance.weight_origin(value)) is None:
            continue
        if is_float(value):
            is_kept = provenance.is_declared(value) if is_declared else _is_weight(value, origin)
            is_kept = is_kept or origin.name in state
        else:
            is_kept = origin.name in state and not is_size_like(value)
        if is_kept:
            origin = _as_trained(value, origin)
            before = training.SourceWeight(weights.shape_of(value), training.marks(value))
            Training.of(model).weights[origin.name] = before
        elif is_declared:
            origin = dataclasses.replace(origin, is_buffer=True)
        provenance.set_weight_origin(value, origin)
    has_padding_index = Kind.PADDING_ROW in goal.target.trains
    for node in list(walk(model.graph)):
        if kind(node) == "Identity":
            attempt(model, node, _as_operator)
        elif kind(node) == "Gather" and provenance.behaviour(node, Kind.PADDING_ROW):
            if has_padding_index and is_embedding(node):
                continue
            attempt(model, node, _stop_at_padding)
    return True  # the model is marked as trainable, even if no node changed


def _as_trained(value: ir.Value, origin: provenance.WeightOrigin) -> provenance.WeightOrigin:
    settings = {item.kind: item.settings.get("config") for item in training.marks(value)}
    is_statistic = any(kind(node) == "BatchNormalization" and i > 2 for node, i in value.uses())
    return dataclasses.replace(
        origin,
        trained=True,
        is_whole=not _is_recurrent(value),
        is_buffer=origin.is_buffer or is_statistic,
        is_frozen=Kind.FROZEN in settings,
        regularizer=settings.get(Kind.REGULARIZER),
        constraint=settings.get(Kind.CONSTRAINT),
    )


def _is_weight(value: ir.Value, origin: provenance.WeightOrigin) -> bool:
    if any(index >= _FIRST_SETTING.get(node.op_type, 99) for node, index in value.uses()):
        return False
    return not is_made_up(origin.name) and (rank(value) > 0 or is_weight_name(origin.name))


def _is_recurrent(value: ir.Value) -> bool:
    """Whether the weight only reaches recurrent operators, through steps that back ends undo."""

    def fits(node: ir.Node, index: int) -> bool:
        if kind(node) in ("GRU", "LSTM", "RNN"):
            return index in (1, 2, 3)
        if kind(node) == "Shape":
            return True
        return kind(node) in _REGROUPING and all(map(_is_recurrent, node.outputs))

    return not value.is_graph_output() and all(fits(*use) for use in value.uses())


def _as_operator(b: Builder, node: ir.Node) -> ir.Value | None:
    x = node.inputs[0]
    for behaviour in training.marks(node):
        if behaviour.kind in training.OPERATORS:
            x = b.op(behaviour.kind.value, x, **behaviour.settings)
    return None if x is node.inputs[0] else x


def _stop_at_padding(b: Builder, node: ir.Node) -> ir.Value:
    """Stop the gradient of the padding row, where the target's layer has no padding index."""
    table, ids = required(node), required(node, 1)
    padding = provenance.behaviour(node, Kind.PADDING_ROW)
    assert padding is not None
    b.origin = dataclasses.replace(b.origin, behaviours=())
    rows = b.Gather(table, ids)
    is_padding = b.Unsqueeze(b.Equal(ids, padding.settings["index"]), [-1])
    return b.Where(is_padding, b.op(Kind.STOP_GRADIENT.value, rows), rows)
