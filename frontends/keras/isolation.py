"""Keeps the model and the caller's process unchanged while a model is loaded, traced or run."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from irconv.core.errors import SourceError
from irconv.core.host import process
from irconv.core.host.patching import replaced
from irconv.frontends.keras import internals
from irconv.frontends.keras.versions import Keras, is_variable

_lock = threading.RLock()  # random states and warning filters belong to the whole process


@contextlib.contextmanager
def process_unchanged(framework: str) -> Iterator[Keras]:
    """Import Keras and silence warnings. Restores random states and name counters on exit."""
    process.note_libraries()  # else it may note a state that Keras has already drawn from
    with _lock, warnings.catch_warnings(action="ignore"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            keras = Keras(framework)
            with internals.global_state_unchanged(keras.is_2):
                yield keras
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def model_unchanged(model: Any) -> Iterator[None]:
    """Restore the lists of calls and losses that calling a layer appends to."""
    layers = internals.all_layers(model)
    lists = [(items, list(items)) for layer in layers for items in internals.call_records(layer)]
    try:
        yield
    finally:
        for items, before in lists:
            if len(items) != len(before) or any(map(operator.is_not, items, before)):
                items[:] = before


@contextlib.contextmanager
def no_new_weights(model: Any) -> Iterator[None]:
    """Refuse a model that would initialise weights at random when it is called."""
    unbuilt = [layer for layer in internals.all_layers(model) if not layer.built]
    count, asking = len(model.weights), []

    def refuse(layer: Any, *args: Any, **kwargs: Any) -> None:
        asking.append(layer)
        raise RuntimeError("The layer is not built.")

    try:
        with contextlib.ExitStack() as stack:
            for layer in unbuilt:
                stack.enter_context(replaced(layer, "add_weight", functools.partial(refuse, layer)))
            yield
    finally:
        if asking or len(model.weights) > count:
            raise SourceError(
                f"{(asking or [model])[0].name!r} is not fully built, so its weights would be "
                "random. Call the model on some data first, and load its weights."
            )


@contextlib.contextmanager
def variables_unchanged(keras: Keras, model: Any) -> Iterator[None]:
    """Discard what the model assigns to its variables, such as counters and seeds."""
    if not keras.is_2:
        with keras.module.StatelessScope():
            yield
        return
    variables = filter(is_variable, model.non_trainable_variables)
    before = [(variable, variable.read_value()) for variable in variables]
    try:
        yield
    finally:
        for variable, contents in before:
            if not np.array_equal(variable.numpy(), contents):
                variable.assign(contents)


@contextlib.contextmanager
def counters_unchanged(layer: Any, changed: list[str]) -> Iterator[None]:
    """Restore a layer's public numeric attributes, and list in `changed` any that moved."""
    numbers = {name: item for name, item in vars(layer).items() if type(item) in (int, float)}
    before = {name: item for name, item in numbers.items() if not name.startswith("_")}
    try:
        yield
    finally:
        changed += [name for name, item in before.items() if vars(layer).get(name) is not item]
        vars(layer).update(before)


@contextlib.contextmanager
def watching_draws(keras: Keras) -> Iterator[list[str]]:
    """Yield a list that, on exit, names the NumPy or Python generators that were used."""

    def states() -> dict[str, Any]:
        _, words, *rest = np.random.get_state()
        own = {"NumPy": (words.tobytes(), rest)}  # type: ignore[attr-defined]
        return own if keras.is_2 else own | {"Python": random.getstate()}  # Keras 2 draws seeds

    before = states()
    drawn: list[str] = []
    yield drawn
    drawn += [name for name, state in states().items() if state != before[name]]


class Interception(contextlib.ExitStack):
    """Routes this thread's calls of `Layer` methods to `handler(method, layer, ...)`."""

    def __init__(self, keras: Keras, handlers: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._kind, self._handlers = keras.module.layers.Layer, handlers
        self._thread: int | None = threading.get_ident()

    def __enter__(self) -> Interception:
        for name, handler in self._handlers.items():
            stand_in = self._stand_in(getattr(self._kind, name), handler)
            self.enter_context(replaced(self._kind, name, stand_in))
        return self

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self, "_thread", None)

    def _stand_in(self, method: Callable[..., Any], handler: Callable[..., Any]) -> Any:
        @functools.wraps(method)  # AutoGraph leaves what seems to be Keras's code alone
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                return method(*args, **kwargs)
            return handler(method, *args, **kwargs)

        return stand_in
