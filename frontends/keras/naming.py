"""The names of a model's weights and ports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from irconv.core.names import Namespace
from irconv.frontends.keras.versions import Keras, derives_from


def named_weights(model: Any) -> dict[str, Any]:
    """Each variable once, as `nested/layer/kernel`.

    Keras's own paths are not used: they depend on how the model was built, and can repeat.
    """
    names, found = Namespace(), {}
    for path, variable in _weights(model, ""):
        if id(variable) not in found:
            found[id(variable)] = names.claim(path), variable
    return dict(found.values())


def _weights(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """The innermost owner of a variable comes first."""
    is_model = derives_from(layer, "Model")
    parts = layer.layers if is_model else layer._flatten_layers(include_self=False, recursive=False)
    for part in parts:
        is_whole = part is getattr(layer, "cell", None) or derives_from(layer, "TimeDistributed")
        yield from _weights(part, prefix if is_whole else f"{prefix}{part.name}/")
    for variable in layer.weights:
        yield prefix + variable.name.rpartition("/")[2].removesuffix(":0"), variable


def input_names(keras: Keras, graph: Any) -> list[str]:
    return _keys(keras, keras.nested_inputs(graph)) or list(map(_maker, graph.inputs))


def output_names(keras: Keras, model: Any, results: Any, inputs: list[str]) -> list[str]:
    """After the keys of a dictionary, else after the layers, else `output`."""
    graph, count = keras.graph_of(model), len(keras.tree.flatten(results))
    wanted = _keys(keras, results)
    if not wanted and graph is not None:
        wanted = list(map(_maker, graph.outputs))
    if not wanted:
        wanted = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    return list(map(Namespace(inputs).claim, wanted))


def _keys(keras: Keras, nested: Any) -> list[str]:
    if not isinstance(nested, Mapping) or any(map(keras.tree.is_nested, nested.values())):
        return []
    kind: Any = type(nested)  # which decides the order
    return keras.tree.flatten(kind({key: str(key) for key in nested}))


def _maker(tensor: Any) -> str:
    return tensor._keras_history[0].name
