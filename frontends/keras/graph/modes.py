"""Tracks the `training` flag that each layer gets when the model is called to train."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from irconv.core.wording import listed
from irconv.frontends.keras.versions import NOISE_LAYERS, Keras, derives_from

IN_TRAINING = object()  # as a `training` argument: True in training, and False in inference
Adjust = Callable[[Any, dict[str, Any]], dict[str, Any]]


def in_training_only(layer: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the `training=True` of a call that was recorded in training mode only."""
    return kwargs | {"training": IN_TRAINING} if kwargs.get("training") else kwargs


@dataclass(frozen=True)
class _FlagRules:
    """How Keras passes on an explicit `training` flag. Versions differ, so it is measured."""

    lasts: bool = False  # the flag stays in force for later layers
    is_renewed: bool = False  # a functional model passes its flag to calls that have none
    is_replaced: bool = False  # it also overrides the flag of calls that have one


@functools.cache
def _rules_of_keras_3(keras: Any) -> _FlagRules:
    seen = []

    def call(self: Any, x: Any, training: Any = None) -> Any:
        seen.append(training)
        return x

    witness = type("Witness", (keras.Layer,), {"call": call})
    first, second = witness(), witness()

    def both(self: Any, x: Any) -> Any:
        return second(first(x, training=False))

    x = keras.Input((1,))
    graph = keras.Model(x, second(first(x, training=False)))
    flags = []
    for caller in (graph, type("Both", (keras.Layer,), {"call": both})()):
        caller(keras.ops.zeros((1, 1)), training=True)
        flags += seen[-2:]
    lasts = not flags[3]
    return _FlagRules(lasts, is_renewed=flags[1] and lasts, is_replaced=flags[0])


def _depends_on_mode(layer: Any) -> bool:
    if derives_from(layer, "BatchNormalization"):
        return layer.trainable
    return derives_from(layer, *NOISE_LAYERS)


class Modes:
    """Follows the `training` flag through the calls, in the order in which Keras makes them."""

    def __init__(self, keras: Keras) -> None:
        self._keras = keras
        self.inherited: bool | None = True  # the flag for a call that has none of its own
        self.own: bool | None = True  # the flag of the current call
        self._nested = True  # what `inherited` would be if flags never lasted
        self.overridden: list[str] = []  # layers that a lasting flag keeps from training

    @property
    def _rules(self) -> _FlagRules:
        return _FlagRules() if self._keras.is_2 else _rules_of_keras_3(self._keras.module)

    @contextlib.contextmanager
    def entering(self, layer: Any, given: Mapping[str, Any], path: str) -> Iterator[None]:
        """Enter a layer's call. `given` holds the call's explicit arguments, by name."""
        before, outer = self.inherited, (self.own, self._nested)
        if (stated := given.get("training")) is not None:
            self.inherited = self._nested = bool(stated)
        elif "training" in given and not self._keras.is_2:
            self.inherited = None
        self.own = self.inherited
        if self.own is None and "training" not in given:
            parameter = inspect.signature(layer.call).parameters.get("training")
            self.own = parameter is not None and parameter.default is True
        if self._nested and not self.own and _depends_on_mode(layer):
            self.overridden.append(path)
        try:
            yield
        finally:
            self.own, self._nested = outer
            if self.inherited is not before and not self._rules.lasts:
                self.inherited = before

    def notes(self) -> list[str]:
        """A note for the report on the layers that an earlier `training=False` switches off."""
        if not self.overridden:
            return []
        return [
            "In this version of Keras, one call's training=False lasts for the calls after it. So "
            f"{listed(self.overridden)} run as in inference, in the source and "
            "in the build. Set `trainable = False` on the earlier layer instead, to avoid that."
        ]

    def in_graph(self, layer: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords with which the current functional model calls one of its layers."""
        is_plain = "training" not in kwargs and self.inherited is self.own
        if is_plain or self.own is None or kwargs.get("training") is True:
            return kwargs
        if "training" not in inspect.signature(layer.call).parameters:
            return kwargs
        if self._rules.is_replaced if "training" in kwargs else self._rules.is_renewed:
            return kwargs | {"training": IN_TRAINING if self.own else False}
        return kwargs
