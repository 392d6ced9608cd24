"""Runs part of a model in Keras, layer by layer, to give a reference for a cut graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import constant, dtype, made_by, required
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.builder import LayerBuilder
from irconv.frontends.keras.layers import operations
from irconv.frontends.keras.versions import Keras


@dataclass
class Step:
    """One call of a layer during lowering, with the calls nested inside it."""

    layer: Any
    arguments: Any  # (args, kwargs)
    masks: dict[Any, Any]  # of the arguments, at the time of the call
    results: list[Any] = field(default_factory=list)  # flat
    result_masks: dict[Any, Any] = field(default_factory=dict)
    inner: list[Step] = field(default_factory=list)
    preactivation: ir.Value | None = None


@dataclass(frozen=True)
class _Tensor:
    """Stands for a graph value by name, since the caller may later rename the value."""

    name: str


class Replay:
    """Keeps the calls that lowering made, so that Keras can repeat any part of them."""

    def __init__(self, b: LayerBuilder, steps: Sequence[Step]) -> None:
        self._keras: Keras = b.keras
        self._steps = [self._detached(b, step) for step in steps]
        self._copies = {  # such as an input that a nested model casts to its own dtype
            _Tensor(str(y.name)): (self._reference(b, required(node)), dtype(y))
            for node in b.graph
            if made_by(y := node.outputs[0], "Cast", "Identity") and y.dtype is not None
        }

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any] | None:
        """Compute the outputs. None if one is not a layer's result, or needs an unfed tensor."""
        fed = {_Tensor(name): tensor for name, tensor in feed.items()}
        wanted, known = [_Tensor(name) for name in outputs], dict(fed)
        for step in self._needed(self._flat(self._steps, {*fed, *wanted}), wanted, fed):
            self._call(step, known, fed)
        results = [self._look_up(tensor, known) for tensor in wanted]
        return None if any(result is None for result in results) else results

    def _reference(self, b: LayerBuilder, item: Any) -> Any:
        if not isinstance(item, ir.Value):
            return item
        if (contents := constant(item)) is not None:
            return contents
        return b.weights[item] if item in b.weights else _Tensor(str(item.name))

    def _detached(self, b: LayerBuilder, step: Step) -> Step:
        def references(nested: Any) -> Any:
            return self._keras.tree.map_structure(lambda item: self._reference(b, item), nested)

        def masks(values: Mapping[Any, Any]) -> dict[Any, Any]:
            pairs = map(references, values.items())
            return {x: mask for x, mask in pairs if isinstance(x, _Tensor)}

        inner = [self._detached(b, call) for call in step.inner]
        arguments, results = references(step.arguments), references(step.results)
        before, after = masks(step.masks), masks(step.result_masks)
        logits = references(step.preactivation)
        if isinstance(logits, _Tensor) and logits not in self._tensors([arguments, results]):
            inner = [
                Step(_without_activation(step.layer), arguments, before, [logits]),
                *(inner or [Step(step.layer.activation, ((logits,), {}), {}, results)]),
            ]
        return Step(step.layer, arguments, before, results, after, inner)

    def _tensors(self, nested: Any) -> list[_Tensor]:
        return [item for item in self._keras.tree.flatten(nested) if isinstance(item, _Tensor)]

    def _flat(self, steps: Iterable[Step], cuts: set[_Tensor]) -> list[Step]:
        """The calls to make. Nested models, and layers with a cut inside, are expanded."""
        found = []
        for step in steps:
            inner = self._flat(step.inner, cuts)
            inside = {y for call in inner for y in self._tensors(call.results)}
            is_cut = (inside & cuts) - set(self._tensors(step.results))
            is_model = not operations.is_operation(step.layer) and self._keras.has_graph(step.layer)
            found += inner if is_cut or (is_model and inner) else [step]
        return found

    def _needed(
        self, steps: Sequence[Step], wanted: Sequence[_Tensor], fed: Mapping[_Tensor, Any]
    ) -> list[Step]:
        """The steps that the outputs, or the masks on the way to them, can depend on."""
        needed: set[_Tensor] = set()

        def need(tensor: Any) -> None:
            while isinstance(tensor, _Tensor) and tensor not in fed:
                needed.add(tensor)
                tensor = self._copies.get(tensor, (None,))[0]

        for tensor in wanted:
            need(tensor)
        found = []
        for step in reversed(steps):
            if needed.intersection(self._tensors([step.results, [*step.result_masks.values()]])):
                found.append(step)
                for tensor in self._tensors([step.arguments, [*step.masks.values()]]):
                    need(tensor)
        return found[::-1]

    def _look_up(self, item: Any, known: dict[_Tensor, Any]) -> Any:
        if not isinstance(item, _Tensor):
            return self._keras.to_tensor(item) if isinstance(item, np.ndarray) else item
        if item not in known and item in self._copies:
            source, element = self._copies[item]
            if (tensor := self._look_up(source, known)) is not None:
                known[item] = self._keras.cast(tensor, element)
        return known.get(item)

    def _call(self, step: Step, known: dict[_Tensor, Any], fed: Mapping[_Tensor, Any]) -> None:
        keras = self._keras
        if any(self._look_up(x, known) is None for x in self._tensors(step.arguments)):
            return
        for x, mask in step.masks.items():
            if internals.mask_of(known[x]) is None:  # a fed or a cast tensor has lost it
                internals.set_mask(known[x], self._look_up(mask, known))
        args, kwargs = keras.tree.map_structure(
            lambda item: known[item] if isinstance(item, _Tensor) else item, step.arguments
        )
        if not operations.is_operation(step.layer):
            kwargs = {**kwargs, "training": False}
        results = keras.tree.flatten(step.layer(*args, **kwargs))
        for y, result in zip(step.results, results, strict=True):
            if isinstance(y, _Tensor):
                known[y] = fed.get(y, result)
                mask = step.result_masks.get(y)
                if isinstance(mask, _Tensor) and internals.mask_of(result) is not None:
                    known.setdefault(mask, internals.mask_of(result))


def _without_activation(layer: Any) -> Any:
    """A shallow copy of the layer that shares its weights and has no activation."""
    kind: Any = type(layer)
    twin = object.__new__(kind)
    own = {k: v for k, v in vars(layer).items() if not inspect.isfunction(getattr(kind, k, None))}
    vars(twin).update(own, activation=None)
    return twin
