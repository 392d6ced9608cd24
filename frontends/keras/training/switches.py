"""Temporarily disables the source's training behaviours that a build has dropped."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from irconv.core.host.patching import replaced
from irconv.core.interfaces.trainee import Recorder
from irconv.core.training import NOISE, Dropped, Kind
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph import naming
from irconv.frontends.keras.layers.augmentation import is_augmentation
from irconv.frontends.keras.training import regularisers
from irconv.frontends.keras.versions import NOISE_LAYERS, Keras, derives_from, stock_name

Change = tuple[Any, str, Any]  # an object, its attribute, and the value for now

_RATES = {Kind.STEP_DROPOUT: "dropout", Kind.RECURRENT_DROPOUT: "recurrent_dropout"}
_VARIABLE_ATTRIBUTES = {
    Kind.REGULARIZER: internals.VARIABLE_REGULARISER,
    Kind.CONSTRAINT: internals.VARIABLE_CONSTRAINT,
}
_ONE_MASK = ("dropout_mask_count", None), ("implementation", 2)
_NO_SETTINGS = ("name", "dtype", "trainable", "seed", "data_format", "activity_regularizer")


class _Off(int):
    """A `training` flag that is false in one layer's code, and true again in its sublayers."""


class Switches:
    """The changes to a model that disable the behaviours in `dropped`."""

    def __init__(self, keras: Keras, model: Any, dropped: Sequence[Dropped]) -> None:
        self._keras = keras
        self.layers = [(path or model.name, x) for path, x in naming.named_layers(model)]
        self.still_active: list[str] = []  # the owners that may still do what was dropped
        self._changes: list[Change] = []
        self._disabled: set[int] = set()  # the layers whose own code runs as in inference
        self._inside: set[int] = set()  # the sublayers of those layers
        # Known beforehand: a layer whose `call` is replaced no longer counts as stock.
        self._augmenting = {id(x) for _, x in self.layers if is_augmentation(x)}
        for item in dropped:
            owners = [layer for path, layer in self.layers if path == item.owner]
            switched = [self._switch(item, layer) for layer in owners]
            if not any(switched):
                self.still_active.append(item.owner)

    def _switch(self, item: Dropped, layer: Any) -> bool:
        """Plan to disable a behaviour. Returns whether exactly that one will be gone."""
        kind, inside = Kind(item.kind), internals.all_layers(layer)
        if kind in _RATES:
            self._changes += [(x, _RATES[kind], 0.0) for x in inside if _RATES[kind] in vars(x)]
            if kind is Kind.RECURRENT_DROPOUT:  # without it, Keras 3 has one mask for all gates
                cells = [x for x in inside if "dropout_mask_count" in vars(x)]
                self._changes += [(x, *setting) for x in cells for setting in _ONE_MASK]
            return True
        if self._drop_weight_rules(item, inside):
            return True
        activity = internals.activity_attribute(self._keras.is_2)
        if kind in (Kind.KERAS_LAYER, Kind.OTHER) and getattr(layer, activity, None) is not None:
            self._changes.append((layer, activity, None))
            if not is_augmentation(layer):
                return kind is Kind.KERAS_LAYER or len(inside) == 1
        if kind is Kind.OTHER and stock_name(layer) is None:
            self._changes.append((layer, "add_loss", lambda *args, **kwargs: None))
        is_noise = derives_from(layer, *NOISE_LAYERS)
        if kind in NOISE or is_noise or is_augmentation(layer) or stock_name(layer) is None:
            self._disabled.add(id(layer))
            if stock_name(layer) is None:
                self._inside.update(id(x) for x in inside if x is not layer)
            return kind is not Kind.OTHER or stock_name(layer) is not None
        return False

    def _drop_weight_rules(self, item: Dropped, inside: Sequence[Any]) -> bool:
        """Plan to remove the regularisers and constraints that `item` describes."""

        def is_meant(kind: Kind, rule: Any) -> bool:
            if rule is None:
                return False
            found = regularisers.behaviour(kind, rule, item.owner)
            return (found.kind, found.description) == (item.kind, item.description)

        count = len(self._changes)
        for layer in inside:
            pairs = internals.weight_regularisers(layer)
            if any(gone := [is_meant(Kind.REGULARIZER, own) for _, own in pairs]):
                losses = getattr(layer, internals.WEIGHT_LOSSES)
                kept = [x for x, off in zip(losses, gone, strict=True) if not off]
                self._changes.append((layer, internals.WEIGHT_LOSSES, kept))
        for variable in inside[0].weights:
            for kind, name in _VARIABLE_ATTRIBUTES.items():
                if is_meant(kind, vars(variable).get(name)):
                    self._changes.append((variable, name, None))
        return len(self._changes) > count

    @contextlib.contextmanager
    def off(self, recorder: Recorder | None = None) -> Iterator[None]:
        """Apply the changes. Other augmentation layers are skipped, and told to `recorder`."""
        with contextlib.ExitStack() as stack:
            for change in self._changes:
                stack.enter_context(replaced(*change))
            affected = self._disabled | self._inside
            for layer in {id(layer): layer for _, layer in self.layers}.values():
                if id(layer) in affected or is_augmentation(layer):
                    mode = functools.partial(self._mode, layer, recorder)
                    stack.enter_context(replaced(layer, "call", _with_mode(layer.call, mode)))
            yield

    def _mode(self, layer: Any, recorder: Recorder | None, given: Any) -> Any:
        if not (given or isinstance(given, _Off)):
            return given
        if id(layer) in self._disabled:
            return _Off() if stock_name(layer) is None else False
        if id(layer) not in self._augmenting:
            return True
        if recorder is not None:
            settings = {k: x for k, x in layer.get_config().items() if k not in _NO_SETTINGS}
            details = {"name": type(layer).__name__, "settings": _plain(settings)}
            recorder.level("layer", 0, **details)
        return False


def _with_mode(call: Callable[..., Any], mode: Callable[[Any], Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)

    @functools.wraps(call)
    def switched(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        if "training" in given.arguments:
            given.arguments["training"] = mode(given.arguments["training"])
        return call(*given.args, **given.kwargs)

    return switched


def _plain(item: Any) -> Any:
    """Turn tuples into lists, as saving a model does."""
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    return [_plain(value) for value in item] if isinstance(item, list | tuple) else item
