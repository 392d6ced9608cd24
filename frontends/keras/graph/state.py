"""Turns the state of stateful recurrent layers into inputs and outputs of the graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from irconv.core.graph import dims, dtype
from irconv.core.names import Namespace, identifier
from irconv.frontends.keras import internals, versions
from irconv.frontends.keras.graph import naming
from irconv.frontends.keras.graph.builder import LayerBuilder
from irconv.frontends.keras.versions import Keras

Lower = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # a layer, its args and its kwargs


@dataclass(frozen=True)
class Slot:
    """One tensor of a layer's state."""

    name: str  # of the input
    layer: Any
    index: int  # among the layer's flattened states

    @property
    def output(self) -> str:
        return f"new_{self.name}"


def directions(layer: Any) -> list[Any]:
    """The stock layers that keep state in a call of this one: itself, its two halves, or none."""
    if not versions.stock_name(layer):
        return []
    is_pair = versions.stock_name(layer) == "Bidirectional"
    parts = [layer.forward_layer, layer.backward_layer] if is_pair else [layer]
    keeps = (
        versions.stock_name(x) and versions.derives_from(x, "RNN") and x.stateful for x in parts
    )
    return parts if all(keeps) else []


def slots_of(keras: Keras, model: Any) -> list[Slot]:
    """The model's state, in the order of its layers."""
    graph, found, seen = keras.graph_of(model), [], set()
    names = Namespace(() if graph is None else naming.input_names(keras, graph))
    for _, layer in naming.named_layers(model):
        if directions(layer) == [layer] and layer.built and id(layer) not in seen:
            seen.add(id(layer))
            count = len(keras.tree.flatten(layer.states))
            ends = {1: [""], 2: ["_h", "_c"]}.get(count) or [f"_{i}" for i in range(count)]
            own = (names.claim(f"{identifier(layer.name)}_state{end}") for end in ends)
            found += [Slot(name, layer, index) for index, name in enumerate(own)]
    return found


class StatePorts:
    """Follows each state through the calls, from its input to its last value."""

    def __init__(self, keras: Keras, slots: Sequence[Slot] = ()) -> None:
        self._keras, self._slots = keras, {(id(x.layer), x.index): x for x in slots}
        self._inputs: dict[str, ir.Value] = {}
        self.latest: dict[str, ir.Value] = {}  # by the slot's name

    def ports(self) -> list[tuple[Slot, ir.Value, ir.Value]]:
        """Each state that the model reads, with its input and its value after the call."""
        read = (
            slot for slot in self._slots.values() if slot.name in {*self._inputs} & {*self.latest}
        )
        return [(slot, self._inputs[slot.name], self.latest[slot.name]) for slot in read]

    def covers(self, layer: Any) -> bool:
        parts = directions(layer)
        return bool(parts) and all((id(part), 0) in self._slots for part in parts)

    def call(self, b: LayerBuilder, layer: Any, arguments: dict[str, Any], lower: Lower) -> Any:
        """Lower a call as that of a stateless layer, which takes its state and returns it."""
        tree, parts = self._keras.tree, directions(layer)
        (_, inputs), *rest = arguments.items()
        kwargs = {name: item for name, item in rest if item is not None}
        x, *given = tree.flatten([inputs, kwargs.pop("initial_state", [])])
        nested = [own for part in parts for own in part.states]
        slots = [slot for part in parts for slot in self._slots.values() if slot.layer is part]
        start = [b.tensor(item) for item in given]
        if self._keras.is_2 or not given:  # Keras 3 ignores its state if it is given one
            own = [self._read(b, slot, x) for slot in slots]
            start = _unless_zero(b, own, start) if given else own
        if not given and (mask := b.masks.get(x)) is not None:
            kwargs.setdefault("mask", mask)  # Keras 3 passes it by itself only to a lone tensor
        kwargs["initial_state"] = tree.pack_sequence_as(nested, start)
        with internals.stateless(layer, parts, self._keras.is_2):
            results = list(lower(layer, (x,), kwargs))
        count = len(results) - len(nested)
        finals = zip(slots, tree.flatten(results[count:]), strict=True)
        self.latest = self.latest | {slot.name: value for slot, value in finals}
        if layer.return_state:
            return results
        return results[0] if count == 1 else results[:count]

    def _read(self, b: LayerBuilder, slot: Slot, x: ir.Value) -> ir.Value:
        if slot.name not in self.latest and slot.name not in self._inputs:
            variable = variable_of(self._keras, slot)
            own, *sizes = variable.shape
            # It follows --input to another batch. A size that the graph computes is the layer's.
            is_stated = any(dims(x)[:1] == dims(port)[:1] for port in b.graph.inputs)
            shape = ir.Shape([dims(x)[0] if is_stated else own, *sizes])
            element = ir.DataType.from_numpy(versions.dtype_of(variable.dtype))
            port = ir.Value(name=slot.name, type=ir.TensorType(element), shape=shape)
            self._inputs[slot.name] = port
        return (self._inputs | self.latest)[slot.name]


def _unless_zero(b: LayerBuilder, state: list[ir.Value], given: list[ir.Value]) -> list[ir.Value]:
    """Keras 2 starts from the state that it is given only while its own is all zeros."""
    counts = (b.ReduceMax(b.Abs(x), keepdims=0) for x in state)
    is_fresh = b.Equal(functools.reduce(b.Max, counts), 0)
    pairs = zip(given, state, strict=True)
    return [b.Where(is_fresh, b.cast(start, dtype(own)), own) for start, own in pairs]


def variable_of(keras: Keras, slot: Slot) -> Any:
    return keras.tree.flatten(slot.layer.states)[slot.index]


@contextlib.contextmanager
def starting_from(
    keras: Keras, slots: Sequence[Slot], tensors: Mapping[str, Any]
) -> Iterator[Callable[[], dict[str, Any]]]:
    """Give the layers another state for a while. Yields a function that reads the new state."""
    with contextlib.ExitStack() as stack:
        for layer in {id(slot.layer): slot.layer for slot in slots}.values():
            own = (slot for slot in slots if slot.layer is layer)
            start = [tensors.get(x.name, variable_of(keras, x)) for x in own]
            stack.enter_context(internals.any_batch(layer, keras.is_2))
            stack.enter_context(internals.with_state(layer, keras.module, keras.is_2, start))

        def new_state() -> dict[str, Any]:
            found = {slot.output: variable_of(keras, slot) for slot in slots}
            return {name: x if keras.is_2 else x.value for name, x in found.items()}

        yield new_state
