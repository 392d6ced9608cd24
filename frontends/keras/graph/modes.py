"""The `training` flag that each layer gets when the model is called with `training=True`."""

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
    """The keywords of a call that was seen in training, and is not in that mode in inference."""
    return kwargs | {"training": IN_TRAINING} if kwargs.get("training") else kwargs


@dataclass(frozen=True)
class _Rules:
    """How Keras treats a flag that one call states. Its versions differ, so it is asked."""

    lasts: bool = False  # it stays in force for the layers that are called later
    is_renewed: bool = False  # a layer graph hands its own flag to each call that states none
    is_replaced: bool = False  # and even to those that state one


@functools.cache
def _rules_of_keras_3(keras: Any) -> _Rules:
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
    return _Rules(lasts=not flags[3], is_renewed=flags[1] and not flags[3], is_replaced=flags[0])


def _minds_mode(layer: Any) -> bool:
    if derives_from(layer, "BatchNormalization"):
        return layer.trainable
    return derives_from(layer, *NOISE_LAYERS)


class Modes:
    """Follows the flag through the calls, in the order in which Keras makes them."""

    def __init__(self, keras: Keras) -> None:
        self._keras = keras
        self.inherited: bool | None = True  # what a call gets that states none
        self.own: bool | None = True  # of the call at hand
        self._nested = True  # what it would be if no stated flag lasted
        self.held_over: list[str] = []  # the layers that such a flag keeps from training

    @property
    def _rules(self) -> _Rules:
        return _Rules() if self._keras.is_2 else _rules_of_keras_3(self._keras.module)

    @contextlib.contextmanager
    def entering(self, layer: Any, given: Mapping[str, Any], path: str) -> Iterator[None]:
        """`given` holds the arguments that the call states, by name."""
        before, outer = self.inherited, (self.own, self._nested)
        if (stated := given.get("training")) is not None:
            self.inherited = self._nested = bool(stated)
        elif "training" in given and not self._keras.is_2:
            self.inherited = None
        self.own = self.inherited
        if self.own is None and "training" not in given:
            parameter = inspect.signature(layer.call).parameters.get("training")
            self.own = parameter is not None and parameter.default is True
        if self._nested and not self.own and _minds_mode(layer):
            self.held_over.append(path)
        try:
            yield
        finally:
            self.own, self._nested = outer
            if self.inherited is not before and not self._rules.lasts:
                self.inherited = before

    def notes(self) -> list[str]:
        if not self.held_over:
            return []
        return [
            "In this version of Keras, one call's training=False lasts for the calls after it. So "
            f"{listed(list(dict.fromkeys(self.held_over)))} run as in inference, in the source and "
            "in the build. Set `trainable = False` on the earlier layer instead, to avoid that."
        ]

    def in_graph(self, layer: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords with which the model at hand calls one of its layers."""
        is_plain = "training" not in kwargs and self.inherited is self.own
        if is_plain or self.own is None or kwargs.get("training") is True:
            return kwargs
        if "training" not in inspect.signature(layer.call).parameters:
            return kwargs
        if self._rules.is_replaced if "training" in kwargs else self._rules.is_renewed:
            return kwargs | {"training": IN_TRAINING if self.own else False}
        return kwargs
