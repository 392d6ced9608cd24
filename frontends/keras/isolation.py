"""Keeps loading, tracing and running a model from changing it, or the caller's process."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from irconv.core.errors import SourceError
from irconv.core.host import process
from irconv.frontends.keras.versions import Keras

_lock = threading.RLock()  # random states and warning filters belong to the whole process


@contextlib.contextmanager
def process_unchanged(framework: str) -> Iterator[Keras]:
    """Import Keras and silence warnings. Random states and name counters are put back on exit."""
    process.note_libraries()  # else it may note a state that Keras has already drawn from
    with _lock, warnings.catch_warnings(action="ignore"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            keras = Keras(framework)
            with _own_tensorflow_seeds(), (_keras_2_state if keras.is_2 else _keras_3_state)(keras):
                yield keras
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def model_unchanged(model: Any) -> Iterator[None]:
    """Calling a layer adds to its lists of calls and losses. They are put back on exit."""
    lists = [
        (items, list(items))
        for layer in model._flatten_layers()
        for name in ("_inbound_nodes", "_outbound_nodes", "_losses")
        if isinstance(items := getattr(layer, name, None), list)
    ]
    try:
        yield
    finally:
        for items, before in lists:
            if len(items) != len(before) or any(map(_differ, items, before)):
                items[:] = before


@contextlib.contextmanager
def no_new_weights(model: Any) -> Iterator[None]:
    """Refuse a model that would initialise weights at random when it is called."""
    unbuilt = [layer for layer in model._flatten_layers() if not layer.built]
    count, asking = len(model.weights), []

    def refuse(layer: Any, *args: Any, **kwargs: Any) -> None:
        asking.append(layer)
        raise RuntimeError("The layer is not built.")

    for layer in unbuilt:
        vars(layer)["add_weight"] = functools.partial(refuse, layer)
    try:
        yield
    finally:
        for layer in unbuilt:
            del vars(layer)["add_weight"]
        if asking or len(model.weights) > count:
            raise SourceError(
                f"{(asking or [model])[0].name!r} is not fully built, so its weights would be "
                "random. Call the model on some data first, and load its weights."
            )


@contextlib.contextmanager
def variables_unchanged(keras: Keras, model: Any) -> Iterator[None]:
    """Drop what the model assigns to its variables, such as counters and the states of seeds."""
    if not keras.is_2:
        with keras.module.StatelessScope():
            yield
        return
    before = [(variable, variable.read_value()) for variable in model.non_trainable_variables]
    try:
        yield
    finally:
        for variable, contents in before:
            if not np.array_equal(variable.numpy(), contents):
                variable.assign(contents)


@contextlib.contextmanager
def counters_unchanged(layer: Any, changed: list[str]) -> Iterator[None]:
    """Put back the layer's public Python numbers, and add the names of those that changed."""
    numbers = {name: item for name, item in vars(layer).items() if type(item) in (int, float)}
    before = {name: item for name, item in numbers.items() if not name.startswith("_")}
    try:
        yield
    finally:
        changed += [name for name, item in before.items() if vars(layer).get(name) is not item]
        vars(layer).update(before)


@contextlib.contextmanager
def watching_draws(keras: Keras) -> Iterator[list[str]]:
    """On exit, the list names the generators outside the framework that were drawn from."""

    def states() -> dict[str, Any]:
        _, words, *rest = np.random.get_state()
        own = {"NumPy": (words.tobytes(), rest)}  # type: ignore[attr-defined]
        return own if keras.is_2 else own | {"Python": random.getstate()}  # Keras 2 draws seeds

    before = states()
    drawn: list[str] = []
    yield drawn
    drawn += [name for name, state in states().items() if state != before[name]]


def _differ(left: object, right: object) -> bool:
    return left is not right


@contextlib.contextmanager
def swapped(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _own_tensorflow_seeds() -> contextlib.AbstractContextManager[None]:
    """After `tf.random.set_seed`, each random operation draws its seed from this generator."""
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module and module.context_safe()
    if getattr(context, "_rng", None) is None:
        return contextlib.nullcontext()
    return swapped(context, "_rng", random.Random())


@contextlib.contextmanager
def _keras_3_state(keras: Keras) -> Iterator[None]:
    state = sys.modules["keras.src.backend.common.global_state"].GLOBAL_STATE_TRACKER
    counters = copy.copy(getattr(state, "object_name_uids", None))
    with (
        swapped(state, "object_name_uids", counters),
        swapped(state, "global_seed_generator", None),
    ):
        yield


@contextlib.contextmanager
def _keras_2_state(keras: Keras) -> Iterator[None]:
    backend = sys.modules["tf_keras.src.backend"]
    counters = backend.get_default_graph_uid_map()
    before, observed = dict(counters), set(backend.OBSERVED_NAMES)
    generator = copy.copy(getattr(backend._SEED_GENERATOR, "generator", None))
    try:
        with swapped(backend._SEED_GENERATOR, "generator", generator):
            yield
    finally:
        counters.clear()
        counters.update(before)
        backend.OBSERVED_NAMES.intersection_update(observed)
