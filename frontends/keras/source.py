"""The `Source` classes for Keras files and live models."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import kinks, modules
from irconv.core.builder import value_names
from irconv.core.constraints import Condition, Constraints
from irconv.core.errors import InapplicableOption, SourceError, UsageError
from irconv.core.graph import dims, is_used
from irconv.core.interfaces.source import OWN_SHAPES, STATE_PORTS, Reading, Source
from irconv.core.interfaces.trainee import Trainee
from irconv.core.shapes.inference import infer_node
from irconv.core.shapes.symbols import ShapeError
from irconv.core.specs import fixed_contents
from irconv.core.training import Dropped
from irconv.core.wording import listed
from irconv.frontends.keras import cudnn, isolation, versions
from irconv.frontends.keras.files import loading, weight_files
from irconv.frontends.keras.graph import inputs, naming, state
from irconv.frontends.keras.graph.modes import Modes
from irconv.frontends.keras.graph.replay import Replay
from irconv.frontends.keras.graph.walker import Walker
from irconv.frontends.keras.tracing import splicing
from irconv.frontends.keras.training import weight_marks
from irconv.frontends.keras.versions import Keras


class _KerasSource(Source):
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._replay: Replay | None = None
        self._fixed: dict[str, np.ndarray] = {}
        self._outputs: list[str] = []
        self._state: list[state.Slot] = []  # the state that has ports

    @abc.abstractmethod
    def _load(self) -> Any: ...

    @functools.cached_property
    def _model(self) -> Any:
        return cudnn.without_cudnn(self._original, self._reading.custom_objects)

    @functools.cached_property
    def _original(self) -> Any:
        model = self._load()
        if not versions.derives_from(model, "Model"):
            raise SourceError(f"{self.title} holds a {type(model).__name__}, not a model.")
        if not model.built:
            raise SourceError(
                f"The model {model.name!r} is not built, so it has no weights. "
                "Call it on some data first, and load its weights."
            )
        return model

    def _isolated(self) -> contextlib.AbstractContextManager[Keras]:
        return isolation.process_unchanged(str(self.framework))

    def lower(self) -> ir.Model:
        model = self._model
        with (
            self._isolated() as keras,
            isolation.model_unchanged(model),
            isolation.no_new_weights(model),
        ):
            given = inputs.of(keras, model, self._reading.inputs)
            b = Walker(keras, naming.named_weights(model), model.name)
            b.state = state.StatePorts(keras, slots := state.slots_of(keras, model))
            for slot in slots:
                value_names(b.model).claim(slot.name)
            b.modes = Modes(keras) if self._reading.training else None
            results = _walk(b, model, given)
            self._outputs = naming.output_names(keras, model, results, given.names)
            named = dict(zip(self._outputs, keras.tree.flatten(results), strict=True))
            ports = b.state.ports()
            self._state = [slot for slot, _, _ in ports]
            b.graph.inputs.extend(old for _, old, _ in ports)
            _set_outputs(b, named | {slot.output: b.alias(new) for slot, _, new in ports})
            self._replay = Replay(b, b.step.inner)
            values = ir.convenience.create_value_mapping(b.graph)
            self._fixed = {
                name: fixed_contents(contents, values[name])
                for name, contents in self._reading.fix.items()
                if name in values
            }
            _drop_unused(b)
            splicing.fill_branches(b)
            _mark_ties(b)
        _clear_metadata(b.model)
        if b.modes is not None:
            self.notes = list(dict.fromkeys([*self.notes, *b.modes.notes()]))
            b.apply_marks()
            weight_marks.declare(b, model)
        shapes = {slot.name: tuple(state.variable_of(keras, slot).shape) for slot in self._state}
        b.model.meta[OWN_SHAPES] = {**given.own_shapes, **shapes}
        b.model.meta[STATE_PORTS] = {slot.name: slot.output for slot in self._state}
        if self._state:
            self.notes = list(dict.fromkeys([*self.notes, _about_state(self._state)]))
        Constraints.of(b.model).branches += _branches(b)
        return b.model

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        if self._replay is None:
            self.lower()
        assert self._replay is not None
        model, arrays = self._model, {**self._fixed, **feed}
        with (
            self._isolated() as keras,
            isolation.model_unchanged(model),
            isolation.variables_unchanged(keras, model),
        ):
            tensors = {name: keras.to_tensor(array) for name, array in arrays.items()}
            stated = () if keras.graph_of(model) else self._reading.inputs
            given = inputs.of(keras, model, stated)
            slots = state.slots_of(keras, model)
            start = {slot.name: tensors.pop(slot.name) for slot in slots if slot.name in tensors}
            wanted = [name for name in outputs if name not in {x.output for x in self._state}]
            with state.starting_from(keras, slots, start) as new_state:
                if _fits(tensors, given) and set(wanted) <= set(self._outputs):
                    args = given.arguments([tensors[name] for name in given.names])
                    flat = keras.tree.flatten(model(*args, training=False))
                    found = dict(zip(self._outputs, flat, strict=True))
                elif wanted and (results := self._replay.run(tensors, wanted)) is not None:
                    found = dict(zip(wanted, results, strict=True))
                else:
                    return None
                found = new_state() | found
            return [keras.to_numpy(found[name]) for name in outputs]

    def trainee(
        self, inputs: Sequence[str], outputs: Sequence[str], dropped: Sequence[Dropped]
    ) -> Trainee:
        from irconv.frontends.keras.training import trainee

        ports = trainee.Ports(inputs, outputs, self._outputs, self._fixed)
        with self._isolated():
            return trainee.of_source(self._model, self._reading.inputs, ports, dropped)

    def weights(self) -> dict[str, np.ndarray]:
        variables = naming.named_weights(self._original)
        keras = Keras(str(self.framework))
        return {name: keras.to_numpy(variable) for name, variable in variables.items()}


class KerasObject(_KerasSource):
    """A live model from the caller, which is left unchanged."""

    def __init__(self, model: Any, reading: Reading) -> None:
        super().__init__(reading)
        self.title, self.files, self.framework = model.name, [], versions.framework_of(model)
        self._given = model
        _refuse_weights(self.title, reading)

    def _load(self) -> Any:
        return self._given


class KerasFile(_KerasSource):
    """A `.keras`, HDF5 or JSON file. Keras is imported when the model is first needed."""

    def __init__(self, path: Path, suffix: str, reading: Reading) -> None:
        super().__init__(reading)
        self._path, self._suffix, self._header = path, suffix, loading.read_header(path, suffix)
        self.title, self.files, self.framework = path.name, [path], self._header.framework
        if suffix != ".json":
            _refuse_weights(self.title, reading)
        elif reading.weights is None:
            raise UsageError(
                f"{path} is a Keras architecture, which has no weights.\n"
                "Add the file that goes with it, as in --weights weights.h5.",
                option="weights",
            )

    def _load(self) -> Any:
        if self._header.has_averaged_weights:
            self.notes = [
                "The optimizer in the file keeps a moving average of the weights. The build has "
                "the model's own, which equal the average only if fit() ran to its end."
            ]
        weights = self._reading.weights
        suffix = weights and weight_files.suffix_for(weights, self._reading.trust)
        model = loading.load(self._path, self._suffix, self._header, self._reading)
        if weights and suffix and versions.derives_from(model, "Model") and model.built:
            weight_files.fill(model, weights, suffix)
        return model


def _refuse_weights(title: str, reading: Reading) -> None:
    if reading.weights is not None:
        raise InapplicableOption(
            f"--weights is for a PyTorch class or a Keras architecture in JSON. {title} has its "
            "own weights.",
            option="weights",
        )


def _fits(arrays: Mapping[str, Any], given: inputs.Inputs) -> bool:
    """Whether these are the model's own inputs, at sizes that it declares."""
    return set(arrays) == set(given.names) and all(
        len(shape := arrays[str(value.name)].shape) == len(dims(value))
        and all(n == dim for n, dim in zip(shape, dims(value), strict=True) if isinstance(dim, int))
        for value in given.values
    )


def _about_state(slots: Sequence[state.Slot]) -> str:
    names = listed(slot.name for slot in slots)
    return (
        f"The model is stateful, and the build is not. Pass zeros for {names} "
        "at the start of a sequence, and then the last outputs of the call before."
    )


def _walk(b: Walker, model: Any, given: inputs.Inputs) -> Any:
    b.graph.inputs.extend(given.values)
    for name in given.names:
        value_names(b.model).claim(name)
    try:
        return b.call_in_scope(model, given.arguments(given.values), {})
    finally:
        if given.is_restated:
            _check_shapes(b)


def _check_shapes(b: Walker) -> None:
    """Report a shape mismatch as a wrong --input, since it causes any later error."""
    for node in b.graph:
        if any(value.shape is None for value in node.outputs):
            try:
                infer_node(b.model, node)
            except ShapeError as error:
                raise UsageError(f"The model does not take this --input. At {error}") from error


def _drop_unused(b: Walker) -> None:
    """Remove what no output needs, such as masks, and give the remaining weights their contents."""
    for node in reversed(b.graph):
        if not any(map(is_used, node.outputs)):
            b.graph.remove(node, safe=True)
    for value in [value for value in b.graph.initializers.values() if not is_used(value)]:
        del b.graph.initializers[str(value.name)]
    for value, variable in b.weights.items():
        if is_used(value):
            value.const_value = ir.tensor(b.keras.to_numpy(variable), name=value.name)
            b.graph.register_initializer(value)


def _branches(b: Walker) -> list[Condition]:
    """The sizes at which a layer changes behaviour, so that verification tries both sides."""
    free = {dim for x in b.graph.inputs for dim in dims(x) if not isinstance(dim, int)}
    texts = dict.fromkeys(f"{dim} >= {least}" for dim, least in b.thresholds if dim in free)
    return [Condition.parse(text) for text in texts]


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


def _mark_ties(b: Walker) -> None:
    """Mark ties. TensorFlow gives the first operand the gradient; other back ends split it."""
    kink = kinks.Kink.FIRST if b.keras.back_end() == "tensorflow" else kinks.Kink.SHARED
    for node in b.graph.all_nodes():
        if node.op_type in ("Max", "Min"):
            kinks.mark(node, kink)
        elif node.op_type in ("MaxPool", "Mod", "TopK"):
            kinks.mark(node, kinks.Kink.FIRST)


def _clear_metadata(model: ir.Model) -> None:
    """Clear cached shape facts, since inference restarts once the ports are chosen."""
    nested = modules.nested_models(model)
    model.meta.clear()
    modules.nested_models(model).update(nested)
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for item in (*graph.inputs, *graph.initializers.values(), *graph, *results):
            item.meta.clear()
    stated = {dim for x in model.graph.inputs for dim in dims(x)}
    for value in model.graph.outputs:
        if value.shape is not None:
            sizes = (dim if isinstance(dim, int) or dim in stated else None for dim in value.shape)
            value.shape = ir.Shape(sizes)
