"""The Keras model that `transfer` writes weights into."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.errors import UsageError
from irconv.core.graph import dtype
from irconv.core.interfaces.receiver import (
    Arrays,
    DoesNotRun,
    Factory,
    Receiver,
    input_flags,
    pair_names,
)
from irconv.core.interfaces.source import Reading
from irconv.core.ports import Port
from irconv.frontends.keras import internals, isolation, versions
from irconv.frontends.keras.graph import inputs, naming, state
from irconv.frontends.keras.graph.builder import keras_shape
from irconv.frontends.keras.source import KerasObject

_SUFFIX = ".weights.h5"


class KerasReceiver(Receiver):
    """Not every model can be copied, so its weights are swapped in place and restored."""

    framework, channels_last = "keras", True

    def __init__(self, model: Any, make: Factory | None) -> None:
        """`make` is None for a live model."""
        self._model, self._make = model, make
        self._keras = versions.Keras(versions.framework_of(model))
        if make is None and not model.built:
            raise UsageError(
                f"The model {model.name!r} is not built, so it has no weights to fill. "
                "Call it on some data first."
            )
        for layer in internals.all_layers(model):
            if state.directions(layer):
                raise UsageError(
                    f"The layer {layer.name!r} is stateful. Make the model with stateful=False "
                    "for the transfer. The file will load into either form."
                )
            if dtypes.is_half(layer.compute_dtype):
                raise UsageError(
                    f"The layer {layer.name!r} computes in {layer.compute_dtype}. Make the model "
                    "in float32 for the transfer. The file will load under any dtype policy."
                )

    def check_file(self, path: Path) -> None:
        if not path.name.endswith(_SUFFIX):
            raise UsageError(f"--output {path}: Keras reads weights only from a *{_SUFFIX} file.")

    def inputs(self, wanted: Sequence[Port]) -> list[Port]:
        if self._keras.graph_of(self._model) is None:
            return [
                dataclasses.replace(port, name=f"input_{index}", shape=None)
                for index, port in enumerate(wanted)
            ]
        own = {str(x.name): x for x in inputs.of(self._keras, self._model, ()).values}
        if (paired := pair_names(wanted, list(own), list(own))) is None:
            raise UsageError(
                f"The model takes {', '.join(own)}, and the source "
                f"{', '.join(port.name for port in wanted)}.\nGive the model one Input for each, "
                "or choose the source's with --input and --fix."
            )
        return [
            Port(name, port.source_name, dtype(own[name]).name, keras_shape(own[name]))
            for port, name in zip(wanted, paired, strict=True)
        ]

    def try_out(self, feed: Arrays) -> None:
        if isinstance(result := self._run(self._model, feed), DoesNotRun):
            raise result

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(self._keras.to_numpy(v)) for name, v in _floats(self._model).items()}

    def parameters(self) -> set[str]:
        statistics = {id(x) for layer in _normalisations(self._model) for x in layer.weights}
        return {name for name, x in _floats(self._model).items() if id(x) not in statistics}

    def lower(self, weights: Arrays, feed: Arrays) -> ir.Model:
        has_graph = self._keras.graph_of(self._model) is not None
        with self._holding(weights):
            reading = Reading(inputs=() if has_graph else input_flags(feed))
            return KerasObject(self._model, reading).lower()

    def save(self, weights: Arrays, path: Path) -> None:
        with self._holding(weights):
            self._model.save_weights(str(path))

    def run_saved(self, path: Path, feeds: Sequence[Arrays]) -> list[list[np.ndarray] | DoesNotRun]:
        fresh: Any = self._model if self._make is None else self._make()
        for feed in feeds:
            if not fresh.built or len(fresh.weights) < len(self._model.weights):
                self._run(fresh, feed)
        with self._holding({}), warnings.catch_warnings(action="ignore"):
            fresh.load_weights(str(path))
            return [self._run(fresh, feed) for feed in feeds]

    def adopt(self, path: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._model.load_weights(str(path))

    def usage(self, path: Path) -> str:
        return f"model.load_weights({str(path)!r})"

    @contextlib.contextmanager
    def _holding(self, weights: Arrays) -> Iterator[None]:
        variables, before = _floats(self._model), self.weights()
        copies = {layer: (layer.mean, layer.variance) for layer in _normalisations(self._model)}
        try:
            for name, contents in weights.items():
                variables[name].assign(contents.astype(before[name].dtype))
            for layer in copies:
                layer.finalize_state()  # it computes with copies of its weights
            yield
        finally:
            for name, contents in before.items():
                variables[name].assign(contents)
            for layer, (mean, variance) in copies.items():
                layer.mean, layer.variance = mean, variance

    def _run(self, model: Any, feed: Arrays) -> list[np.ndarray] | DoesNotRun:
        keras = self._keras
        given = inputs.of(keras, model, () if keras.graph_of(model) else input_flags(feed))
        # A Sequential gets its Input, and that its name, on the first call.
        names = given.names if set(given.names) == set(feed) else feed
        arguments = given.arguments([keras.to_tensor(feed[name]) for name in names])
        try:
            with isolation.process_unchanged(versions.framework_of(model)):
                results = model(*arguments, training=False)
        except Exception as error:  # the model's own code may raise anything
            return DoesNotRun(" ".join(str(error).replace("\x1b[1m", "").split())[:400])
        return [keras.to_numpy(item) for item in keras.tree.flatten(results) if item is not None]


def _floats(model: Any) -> dict[str, Any]:
    return {name: v for name, v in naming.named_weights(model).items() if dtypes.is_float(v.dtype)}


def _normalisations(model: Any) -> list[Any]:
    """The Normalization layers whose statistics are weights, and not arguments."""
    layers = (x for x in internals.all_layers(model) if versions.stock_name(x) == "Normalization")
    return [layer for layer in layers if layer.weights]
