"""A Keras model behind the interface of a front end."""

from __future__ import annotations

import abc
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.builder import value_names
from irconv.core.errors import SourceError
from irconv.core.graph import dims, is_used
from irconv.core.source import Reading, Source
from irconv.frontends.keras import files, inputs, naming, versions
from irconv.frontends.keras.versions import Keras
from irconv.frontends.keras.walker import Walker


class _KerasSource(Source):
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    @abc.abstractmethod
    def _load(self) -> Any: ...

    @functools.cached_property
    def _model(self) -> Any:
        model = self._load()
        if not versions.derives_from(model, "Model"):
            raise SourceError(f"{self.title} holds a {type(model).__name__}, not a model.")
        if not model.built:
            raise SourceError(
                f"The model {model.name!r} is not built, so it has no weights. "
                "Call it on some data first, and load its weights."
            )
        return model

    @functools.cached_property
    def _keras(self) -> Keras:
        return Keras(versions.framework_of(self._model))

    def _inputs(self) -> inputs.Inputs:
        return inputs.of(self._keras, self._model, self._reading.inputs)

    def lower(self) -> ir.Model:
        keras, given = self._keras, self._inputs()
        b = Walker(keras, naming.named_weights(self._model))
        b.graph.inputs.extend(given.values)
        for name in given.names:
            value_names(b.model).claim(name)
        with warnings.catch_warnings(action="ignore"):
            results = b.call_in_scope(self._model, given.arguments(given.values), {})
        names = naming.output_names(keras, self._model, results, given.names)
        _set_outputs(b, dict(zip(names, keras.tree.flatten(results), strict=True)))
        for node in reversed(b.graph):  # such as masks that no layer asked for
            if not any(map(is_used, node.outputs)):
                b.graph.remove(node, safe=True)
        for value in [value for value in b.graph.initializers.values() if not is_used(value)]:
            del b.graph.initializers[str(value.name)]
        for value, variable in b.weights.items():
            if is_used(value):
                value.const_value = ir.tensor(keras.to_numpy(variable), name=value.name)
                b.graph.register_initializer(value)
        return _without_working_notes(b.model)

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        keras, given = self._keras, self._inputs()
        if set(feed) != set(given.names) or not all(
            _fits(feed[name], value) for name, value in zip(given.names, given.values, strict=True)
        ):
            return None
        args = given.arguments([keras.to_tensor(feed[name]) for name in given.names])
        with warnings.catch_warnings(action="ignore"):
            results = self._model(*args, training=False)
        names = naming.output_names(keras, self._model, results, given.names)
        found = dict(zip(names, keras.tree.flatten(results), strict=True))
        if not set(outputs) <= set(found):
            return None
        return [keras.to_numpy(found[name]) for name in outputs]

    def weights(self) -> dict[str, np.ndarray]:
        variables = naming.named_weights(self._model)
        return {name: self._keras.to_numpy(variable) for name, variable in variables.items()}


class KerasObject(_KerasSource):
    def __init__(self, model: Any, reading: Reading) -> None:
        super().__init__(reading)
        self.title, self.files, self.framework = model.name, [], versions.framework_of(model)
        self._given = model

    def _load(self) -> Any:
        return self._given


class KerasFile(_KerasSource):
    def __init__(self, path: Path, suffix: str, reading: Reading) -> None:
        super().__init__(reading)
        self._path, self._suffix, self._header = path, suffix, files.read_header(path, suffix)
        self.title, self.files, self.framework = path.name, [path], self._header.framework

    def _load(self) -> Any:
        return files.load(self._path, self._suffix, self._header, self._reading)


def _fits(array: np.ndarray, value: ir.Value) -> bool:
    pairs = zip(array.shape, dims(value), strict=False)
    same_sizes = all(size == dim for size, dim in pairs if isinstance(dim, int))
    return array.ndim == len(dims(value)) and same_sizes


def _set_outputs(b: Walker, results: dict[str, Any]) -> None:
    values = ir.convenience.create_value_mapping(b.graph)
    for name, result in results.items():
        value = b.tensor(result)
        if value.producer() is None or value.is_graph_output():
            value = b.alias(value)
        if (namesake := values.get(name)) not in (None, value) and namesake.name == name:
            namesake.name = value_names(b.model).claim(name)
        value.name = name
        b.graph.outputs.append(value)


def _without_working_notes(model: ir.Model) -> ir.Model:
    """The model as if read from a file: inference starts afresh once the ports are chosen."""
    model.meta.clear()
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            value.meta.clear()
        for node in graph:
            node.meta.clear()
            for value in node.outputs:
                value.meta.clear()
    stated = {dim for x in model.graph.inputs for dim in dims(x)}
    for value in model.graph.outputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                dim if isinstance(dim, int) or dim in stated else None for dim in value.shape
            )
    return model
