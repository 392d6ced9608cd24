"""Marks which constants are weights, how each one trains, and what adds to the loss."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from irconv.core import provenance, training
from irconv.core.graph import is_float
from irconv.core.training import Behaviour, Kind, Training
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph import naming
from irconv.frontends.keras.graph.builder import LayerBuilder
from irconv.frontends.keras.training import regularisers
from irconv.frontends.keras.versions import derives_from, is_stock_method


def declare(b: LayerBuilder, model: Any) -> None:
    """Add the marks. The graph must be complete and free of unused nodes."""
    whole = Training.of(b.model)
    whole.is_declared = True
    whole.behaviours += [*b.notes, *_unread_penalties(b), *_added_losses(b, model)]
    whole.behaviours += [
        Behaviour(Kind.OTHER, model.name, detail=f"a {method} of the model's own")
        for method in ("train_step", "compute_loss")
        if hasattr(model, method) and not is_stock_method(model, method)
    ]
    layers = internals.all_layers(model)
    penalties = defaultdict(list)
    for layer in layers:
        for variable, regulariser in internals.weight_regularisers(layer):
            penalties[id(variable)].append(regulariser)
    parameters = {id(x) for layer in layers for x in internals.own_parameters(layer, b.keras.is_2)}
    trained = set(map(id, model.trainable_weights))
    for value, variable in b.weights.items():
        if not value.is_initializer():
            continue
        is_parameter = is_float(value) and (id(variable) in parameters or variable.trainable)
        provenance.mark_weight(value, is_buffer=not is_parameter)
        owner = b.name_of(variable).rpartition("/")[0] or model.name
        if not is_parameter:
            continue
        own = penalties[id(variable)] if b.keras.is_2 else [getattr(variable, "regularizer", None)]
        behaviours = _weight_behaviours(variable, own, owner)
        if id(variable) in trained:
            training.mark(value, *behaviours)
        else:
            dormant = (dataclasses.replace(item, is_dormant=True) for item in behaviours)
            training.mark(value, Behaviour(Kind.FROZEN, owner), *dormant)


def _weight_behaviours(variable: Any, penalties: list[Any], owner: str) -> Iterator[Behaviour]:
    if len(penalties) > 1:
        yield Behaviour(Kind.OTHER, owner, detail="several regularisers on one weight")
    elif penalties and penalties[0] is not None:
        yield regularisers.behaviour(Kind.REGULARIZER, penalties[0], owner)
    if variable.constraint is not None:
        yield regularisers.behaviour(Kind.CONSTRAINT, variable.constraint, owner)
    if getattr(variable, "overwrite_with_gradient", False):
        yield Behaviour(Kind.OTHER, owner, detail="a weight that its gradient overwrites")


def _unread_penalties(b: LayerBuilder) -> Iterator[Behaviour]:
    for value in b.penalties:
        if (node := value.producer()) is not None and node.graph is None:
            detail = "an activity regulariser on a result that no output needs"
            yield Behaviour(Kind.OTHER, b.behaviours[node][0].owner, detail=detail)


def _added_losses(b: LayerBuilder, model: Any) -> Iterator[Behaviour]:
    """The losses that Keras 2 accepts outside `call`, as graph tensors or as functions."""
    for path, layer in naming.named_layers(model) if b.keras.is_2 else ():
        pairs = internals.weight_regularisers(layer)
        if derives_from(layer, "AddLoss") or any(variable is None for variable, _ in pairs):
            yield Behaviour(Kind.OTHER, path or model.name, detail="a loss from add_loss")
