"""Names a model's layers, weights, inputs and outputs."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from irconv.core.names import Namespace
from irconv.frontends.keras import internals, versions
from irconv.frontends.keras.versions import Keras, derives_from, is_variable


def named_weights(model: Any) -> dict[str, Any]:
    """Each variable once, under a path such as `nested/layer/kernel`.

    Keras's own paths are not used: they depend on how the model was built, and can repeat.
    """
    names, found = Namespace(), {}
    for path, variable in (*_weights(model, ""), *_untracked(model, "", set())):
        if id(variable) not in found:
            found[id(variable)] = names.claim(path), variable
    return dict(found.values())


def named_layers(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The layer and all its sublayers with their paths. The layer's own path is empty."""
    yield prefix.removesuffix("/"), layer
    for part, own in _parts(layer, prefix):
        yield from named_layers(part, own)


def _parts(layer: Any, prefix: str) -> Iterator[tuple[Any, str]]:
    is_model = derives_from(layer, "Model")
    parts = layer.layers if is_model else internals.all_layers(layer, recursive=False)[1:]
    for part in parts:
        is_whole = part is getattr(layer, "cell", None) or derives_from(layer, "TimeDistributed")
        yield part, prefix if is_whole else f"{prefix}{part.name}/"


def _short_name(variable: Any) -> str:
    return variable.name.rpartition("/")[2].removesuffix(":0")


def _weights(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Variables with their paths. A variable's innermost owner comes first."""
    for part, own in _parts(layer, prefix):
        yield from _weights(part, own)
    for variable in filter(is_variable, layer.weights):  # Keras 2 lists a vocabulary too
        yield prefix + _short_name(variable), variable


def _untracked(layer: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The variables that the model reads but Keras does not track, with their paths."""
    if id(layer) in seen:
        return
    seen.add(id(layer))
    for part, own in _parts(layer, prefix):
        yield from _untracked(part, own, seen)
    for item in _read_by(layer):
        if is_variable(item):
            yield prefix + _short_name(item), item
        elif derives_from(item, "Layer") and id(item) not in seen:
            yield from _weights(item, f"{prefix}{item.name}/")
            yield from _untracked(item, f"{prefix}{item.name}/", seen)


def _read_by(layer: Any) -> Iterator[Any]:
    """Objects that a layer may read: graph operands, attributes, globals and closures."""
    keras = Keras(versions.framework_of(layer))
    if (graph := keras.graph_of(layer)) is not None:
        yield from keras.tree.flatten([[call.args, call.kwargs] for call in keras.calls(graph)])
    own = {name: item for name, item in vars(layer).items() if not name.startswith("_")}
    if not versions.is_stock(type(layer)):
        for item in own.values():
            yield from filter(is_variable, item if isinstance(item, list | tuple) else [item])
    for function in (type(layer).call, *own.values()):
        if (
            inspect.isfunction(function)
            and versions.package_of(function) not in versions.FRAMEWORKS
        ):
            with contextlib.suppress(ValueError):  # a closure's cell may be empty
                names = inspect.getclosurevars(function)
                yield from (*names.nonlocals.values(), *names.globals.values())


def input_names(keras: Keras, graph: Any) -> list[str]:
    """Name the inputs after their dictionary keys, or else after their Input layers."""
    return _keys(keras, graph.input) or list(map(internals.producer_name, graph.inputs))


def output_names(keras: Keras, model: Any, results: Any, inputs: list[str]) -> list[str]:
    """Name the outputs after their dictionary keys, else their layers, else `output`."""
    graph, count = keras.graph_of(model), len(keras.tree.flatten(results))
    wanted = _keys(keras, results)
    if not wanted and graph is not None:
        wanted = list(map(internals.producer_name, graph.outputs))
    numbered = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    return list(map(Namespace(inputs).claim, wanted or numbered))


def _keys(keras: Keras, nested: Any) -> list[str]:
    if not isinstance(nested, Mapping) or any(map(keras.tree.is_nested, nested.values())):
        return []
    kind: Any = type(nested)  # the mapping's type decides the order
    return keras.tree.flatten(kind({key: str(key) for key in nested}))
