"""Puts regularisers and constraints back on weights, whose shape passes may have changed."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends.keras import stock
from irconv.backends.printer.calls import call, number
from irconv.core import provenance, regrouping
from irconv.core.training import Kind, Training

_ELEMENTWISE = ("L1", "L2", "L1L2", "NonNeg")


@dataclass(frozen=True)
class Penalty:
    """A regulariser or a constraint."""

    kind: Kind
    name: str
    config: dict[str, Any]

    @classmethod
    def read(cls, kind: Kind, text: str) -> Penalty:
        """Parse a serialised Keras regulariser or constraint."""
        stored = json.loads(text)
        return cls(kind, stored["class_name"], stored["config"])

    @property
    def is_elementwise(self) -> bool:
        """Whether it treats each element alone, so that the weight's shape does not matter."""
        return self.name in _ELEMENTWISE

    def code(self, **changed: Any) -> str | None:
        """The code that creates it, with some arguments `changed`. None if Keras lacks it."""
        module = f"{self.kind.value}s"
        found = stock.find(module, self.name)
        config = {name: _shortest(value) for name, value in (self.config | changed).items()}
        given = stock.arguments(found, config) if found else None
        if given is None:
            return None
        if self.name in ("L1", "L2"):  # the factor is what a reader looks for
            return call(f"keras.{module}.{self.name}", *map(stock.literal, config.values()))
        return call(f"keras.{module}.{self.name}", **given)


def _shortest(value: Any) -> Any:
    """Undo float32 rounding: Keras returns a factor of 0.01 as 0.009999999776."""
    is_float32 = isinstance(value, float) and float(np.float32(value)) == value
    return float(number(value)) if is_float32 and math.isfinite(value) else value


def of(weight: ir.Value) -> Iterator[Penalty]:
    """The regulariser and the constraint that the source puts on the weight."""
    if (origin := provenance.weight_origin(weight)) is not None:
        stated = {Kind.REGULARIZER: origin.regularizer, Kind.CONSTRAINT: origin.constraint}
        yield from (Penalty.read(kind, text) for kind, text in stated.items() if text)


def code_on(weight: ir.Value, penalty: Penalty, training: Training) -> str | None:
    """The code of an equivalent penalty for the weight in its new layout, or None."""
    origin = provenance.weight_origin(weight)
    assert origin is not None
    if len({(part.regularizer, part.constraint) for part in origin.sources()}) > 1:
        return None
    if penalty.is_elementwise:
        return penalty.code()
    shape = training.weights[origin.name].shape
    places = np.arange(math.prod(shape)).reshape(shape)
    try:
        held = regrouping.replay(origin, {origin.name: places})
    except (KeyError, ValueError):
        return None
    if np.array_equal(held, places):
        return penalty.code()
    if held.size != places.size or "axis" not in penalty.config:
        return None
    axis = penalty.config["axis"]
    summed = range(len(shape)) if axis is None else np.atleast_1d(axis)
    groups = np.broadcast_to(places.min(tuple(summed), keepdims=True), shape)
    labels = regrouping.replay(origin, {origin.name: groups})
    found = [i for i, n in enumerate(labels.shape) if n > 1 and not np.ptp(labels, axis=i).any()]
    group_size = math.prod(shape[i] for i in summed)
    if not found or math.prod(labels.shape[i] for i in found) != group_size:
        return None
    return penalty.code(axis=found[0] if len(found) == 1 else found)


def drop_or_refuse(weight: ir.Value, penalty: Penalty, training: Training) -> None:
    """Refuse a penalty that no variable can carry, unless the user has allowed dropping it."""
    origin = provenance.weight_origin(weight)
    assert origin is not None
    marks = (item for part in origin.sources() for item in training.weights[part.name].marks)
    detail = f"{penalty.name} on a weight that is built in several pieces"
    lost = [dataclasses.replace(item, detail=detail) for item in marks if item.kind is penalty.kind]
    training.drop_or_refuse(lost, "keras")
