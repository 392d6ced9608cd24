"""Walks a layer graph as Keras would run it, with ONNX values in place of tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from irconv.core import dtypes, modules
from irconv.core.builder import value_names
from irconv.core.errors import UnsupportedError
from irconv.core.graph import dtype, is_float, rank
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph import naming, registry, state
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.modes import IN_TRAINING, Adjust
from irconv.frontends.keras.graph.replay import Step
from irconv.frontends.keras.layers import augmentation, operations
from irconv.frontends.keras.tracing import symbolic, tf_trace
from irconv.frontends.keras.training import regularisers
from irconv.frontends.keras.versions import Keras, dtype_of


class Walker(LayerBuilder):
    """Lowers each layer by its registered lowering, else by a symbolic call, else by a trace."""

    def __init__(self, keras: Keras, variables: dict[str, Any], title: str = "") -> None:
        super().__init__(keras, variables, title)
        self.step = Step(None, (), {})  # the current call, or the model's once it is lowered
        self.state = state.StatePorts(keras)
        self._named: set[ir.Value] = set()

    def call(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        step = Step(layer, (args, kwargs), self._known_masks([args, kwargs]))
        outer, self.step = self.step, step
        if not self.origin.scope and isinstance(layer, self.keras.module.Model):
            modules.nested_models(self.model).add(layer.name)
        with self.scope(layer.name):
            try:
                results = self.call_in_scope(layer, args, kwargs)
            finally:
                self.step = outer
            for value in self.values_in(results):
                if value.producer() is not None and value not in self._named:
                    value.name = value_names(self.model).claim(self.origin.name)
                    self._named.add(value)
        step.results = self.keras.tree.flatten(results)
        step.result_masks = self._known_masks(results)
        outer.inner.append(step)
        return results

    def apply(self, function: Callable[..., Any], x: ir.Value) -> ir.Value:
        with contextlib.suppress(Unhandled), self.attempt():
            return symbolic.expand(self, function, x, self.run_graph)
        if self.modes is not None and self.keras.is_2:  # where it can ask for the layer's mode
            function = self.keras.module.layers.Lambda(function, dtype=dtype(x).name)
        return self._trace(function, (x,), {})

    def note_preactivation(self, x: ir.Value) -> None:
        self.step.preactivation = x

    def call_in_scope(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operations.is_operation(layer):
            with contextlib.suppress(Unhandled):
                return operations.lower(self, layer, args, kwargs)
            return self._trace(layer, args, kwargs)
        if self.modes is None:
            return self._lower_layer(layer, args, kwargs)
        with self.modes.entering(layer, tf_trace.by_keyword(layer, args, kwargs)[1], self.owner):
            if augmentation.is_augmentation(layer):
                with self.inference_only():
                    results = self._lower_layer(layer, args, kwargs)
                if self.is_training:
                    inputs = self.values_in([args, kwargs])
                    results = augmentation.marked(self, layer, inputs, results)
            else:
                results = self._lower_layer(layer, args, kwargs)
        return regularisers.mark_activity(self, layer, results)

    def _lower_layer(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.state.covers(layer):
            named = inspect.signature(layer.call).bind(*args, **kwargs).arguments
            return self.state.call(self, layer, dict(named), self._lower_layer)
        latest = self.state.latest
        with contextlib.suppress(Unhandled), self.attempt():
            return self._call_layer(layer, args, kwargs)
        self.step.inner, self.step.preactivation, self.state.latest = [], None, latest
        return self._trace(layer, args, kwargs)

    def _trace(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.modes is None:
            return tf_trace.trace(self, function, args, kwargs)
        subject, inner = tf_trace.TracedCall(self, function, args, kwargs), list(self.step.inner)
        from irconv.frontends.keras.tracing import training_trace

        results = training_trace.trace(subject)
        self.step.inner = inner  # Keras can only repeat the call as a whole
        return results

    def run_graph(self, graph: Any, inputs: list[Any], adjust: Adjust | None = None) -> Any:
        """Lower a functional model. `inputs` are flat, and the results keep its structure.

        `adjust(layer, keywords)` gives the keywords that each layer is called with.
        """
        tree = self.keras.tree
        known = {id(tensor): value for tensor, value in zip(graph.inputs, inputs, strict=True)}

        def filled(nested: Any) -> Any:
            return tree.map_structure(lambda item: known.get(id(item), item), nested)

        for call in self.keras.calls(graph):
            if operations.is_operation(call.layer):
                self.result_dtype = dtype_of(call.outputs[0].dtype)
            kwargs = filled(call.kwargs)
            if adjust is not None and not operations.is_operation(call.layer):
                kwargs = adjust(call.layer, kwargs)
            results = self.call(call.layer, *filled(call.args), **kwargs)
            known.update(zip(map(id, call.outputs), tree.flatten(results), strict=True))
        results = filled(graph.output)
        return results[0] if isinstance(results, list | tuple) and len(results) == 1 else results

    def _call_layer(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = inspect.signature(layer.call)
        given = _by_name(signature, args, kwargs)
        if (stated := given.pop("training", None)) and stated is not IN_TRAINING:
            raise UnsupportedError(
                f"The layer {self.origin.name!r} is always called with training=True, and irconv "
                "converts what a model does in inference. Call it without that argument."
            )
        if internals.autocasts(layer, self.keras.is_2):
            given = self._autocast(layer, given)
        inputs = next(iter(given.values()))
        given = self._with_masks(signature, given)
        mask = given.get("mask", self._masks_of(inputs))
        others = dict(list(given.items())[1:])

        mask_rule = None
        if self.keras.has_graph(layer):
            results = registry.invoke(self._call_model, layer, inputs, **others)
        else:
            try:
                entry = registry.entry_for(layer)
            except Unhandled:
                results = symbolic.expand_layer(self, layer, given, self.run_graph)
            else:
                if not entry.takes_inputs(self.values_in(inputs)):
                    raise Unhandled
                results = registry.invoke(entry.function, self, layer, inputs, **others)
                mask_rule = entry.mask_rule
        results = self._distinct(results, given)
        if layer.supports_masking and not self.keras.has_graph(layer):
            masks = mask if mask_rule is None else mask_rule(self, layer, inputs, mask)
            pairs = zip(self.values_in(results), self.keras.tree.flatten(masks), strict=False)
            self.masks.update({y: own for y, own in pairs if self.masks.get(y) is None})
        return results

    def _call_model(self, model: Any, inputs: Any, *, mask: Any = None) -> Any:
        tree, graph = self.keras.tree, self.keras.graph_of(model)
        if graph is not None and isinstance(inputs, Mapping):
            inputs = [inputs.get(name) for name in naming.input_names(self.keras, graph)]
        flat = tree.flatten(inputs)
        if mask is not None:
            self.masks.update({x: m for x, m in zip(flat, tree.flatten(mask), strict=False) if m})
        if graph is None:
            for layer in model.layers:
                inputs = self.call(layer, inputs)
            return inputs
        if len(flat) != len(graph.inputs) or not all(
            isinstance(x, ir.Value) and rank(x) == len(declared.shape)
            for x, declared in zip(flat, graph.inputs, strict=True)
        ):
            raise Unhandled
        pairs = zip(flat, graph.inputs, strict=True)
        cast = [self._recast(x, declared.dtype) for x, declared in pairs]
        return self.run_graph(graph, cast, self.modes.in_graph if self.modes else None)

    def _autocast(self, layer: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Cast float arguments to the layer's dtype. Keras 2 casts only the first."""

        def cast(x: Any) -> Any:
            due = isinstance(x, ir.Value) and is_float(x) and dtypes.is_float(layer.compute_dtype)
            return self._recast(x, layer.compute_dtype) if due else x

        names = list(given)[: 1 if self.keras.is_2 else None]
        return given | {name: self.keras.tree.map_structure(cast, given[name]) for name in names}

    def _recast(self, x: ir.Value, element: Any) -> ir.Value:
        y = self.cast(x, dtype_of(element))
        self.masks[y] = self.masks.get(x)
        return y

    def _with_masks(self, signature: inspect.Signature, given: dict[str, Any]) -> dict[str, Any]:
        """Add the mask arguments that Keras passes to `call` implicitly."""
        tensors = [name for name, item in given.items() if self.values_in(item)]
        if self.keras.is_2 or len(tensors) == 1:
            implied = {"mask": tensors[0]} if tensors else {}
        else:
            implied = {f"{name}_mask": name for name in tensors}
        masks = {key: self._masks_of(given[name]) for key, name in implied.items()}
        is_mask = {key: key == "mask" or key.endswith("_mask") for key in given}
        stated = {
            key: item
            for key, item in given.items()
            if not is_mask[key] or any(m is not None for m in self.keras.tree.flatten(item))
        }
        return stated | {
            key: mask
            for key, mask in masks.items()
            if key in signature.parameters and key not in stated and mask is not None
        }

    def _known_masks(self, nested: Any) -> dict[ir.Value, ir.Value]:
        return {x: mask for x in self.values_in(nested) if (mask := self.masks.get(x))}

    def _masks_of(self, nested: Any) -> Any:
        if not any(map(self.masks.get, self.values_in(nested))):
            return None
        return self.keras.tree.map_structure(
            lambda x: self.masks.get(x) if isinstance(x, ir.Value) else None, nested
        )

    def _distinct(self, results: Any, given: dict[str, Any]) -> Any:
        """Copy results that are also inputs, so that an identity layer has its own tensor."""
        inputs = self.values_in(given)

        def own(y: Any) -> Any:
            if not isinstance(y, ir.Value) or y not in inputs:
                return y
            copy = self.Identity(y)
            self.masks[copy] = self.masks.get(y)
            return copy

        return self.keras.tree.map_structure(own, results)


def _by_name(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a call that are not at their defaults, in the order of the signature."""
    extra = {"training": kwargs["training"]} if "training" in kwargs else {}
    try:
        bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k != "training"})
    except TypeError:
        raise Unhandled from None
    named = {}
    for name, item in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise Unhandled
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(item)
        elif not registry.is_same(item, parameter.default):
            named[name] = item
    return named | extra
