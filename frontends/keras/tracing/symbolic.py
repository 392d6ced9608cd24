"""Calls a custom layer or function on symbolic tensors, to get the layer graph that it builds.

Many custom layers consist of stock layers and operations, and this keeps their structure.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype
from irconv.frontends.keras import internals, isolation
from irconv.frontends.keras.graph import registry
from irconv.frontends.keras.graph.builder import LayerBuilder, NotTraced, Unhandled, keras_shape
from irconv.frontends.keras.graph.modes import Adjust, in_training_only
from irconv.frontends.keras.isolation import Interception
from irconv.frontends.keras.layers import operations
from irconv.frontends.keras.tracing import tf_trace
from irconv.frontends.keras.versions import Keras, defining_class, is_stock_method, stock_name

RunGraph = Callable[[Any, list[ir.Value], Adjust | None], Any]
Function = Callable[[Any], Any]

_PROBE_SIZES = (32, 224, 7)  # the first that the code takes is used


def expand_layer(b: LayerBuilder, layer: Any, given: dict[str, Any], run_graph: RunGraph) -> Any:
    """Lower a custom layer through the layer graph that its `call` builds."""
    if not _may_expand(b, layer):
        raise Unhandled
    if "training" not in inspect.signature(layer.call).parameters:
        return expand(b, lambda named: layer.call(**named), given, run_graph)

    mode = b.modes.own if b.modes else False

    def in_training(named: dict[str, Any]) -> Any:
        changed: list[str] = []
        with isolation.counters_unchanged(layer, changed):
            results = layer.call(**named, training=mode)
        if changed:
            raise Unhandled
        return results

    return expand(b, lambda x: layer.call(**x, training=False), given, run_graph, in_training)


def expand(
    b: LayerBuilder,
    function: Function,
    given: Any,
    run_graph: RunGraph,
    in_training: Function | None = None,
) -> Any:
    """Lower `function(given)`, where `given` is a value or a structure that holds values.

    `in_training` replaces `function` in training mode, if the two may differ.
    """
    if b.modes is not None and b.keras.is_2:
        raise Unhandled  # its functions can ask for the mode, which no symbolic call has
    values, masks = tf_trace.values_and_masks(b, given), dict(b.masks)

    def graph_at(free_size: int | None, own: Function = function, is_watched: bool = False) -> Any:
        try:
            return _graph(b, own, given, values, free_size, is_watched)
        except Exception as error:  # it needs real tensors, or other sizes
            raise Unhandled from error

    # A free size reads as None here, so `x[:, : ops.shape(y)[1]]` would keep all of x. Noise would
    # be drawn once. The graph is right only if a second call, at fixed sizes, makes the same one.
    graph, adjust = graph_at(None), None
    fingerprint = _fingerprint(b.keras, graph)
    if not _is_same(b.keras, fingerprint, _probe(b.keras, graph_at)):
        raise Unhandled
    is_always_on = any(call.kwargs.get("training") for call in b.keras.calls(graph))
    if b.modes is not None and not is_always_on:  # the walker refuses an always-on layer
        try:
            trained = graph_at(None, in_training or function, is_watched=True)
            if not _is_same(b.keras, fingerprint, _fingerprint(b.keras, trained)):
                raise Unhandled
            graph, adjust = trained, in_training_only
        except Unhandled:
            if b.keras.back_end() == "tensorflow":
                raise
            b.note("code whose training can be read only with KERAS_BACKEND=tensorflow")
    try:
        return run_graph(graph, values, adjust)
    except NotTraced as error:
        b.masks = masks
        raise Unhandled from error


def _may_expand(b: LayerBuilder, layer: Any) -> bool:
    is_built_in = stock_name(layer) and ".applications." not in type(layer).__module__
    mask_owner = defining_class(layer, "compute_mask")
    has_own_weights = b.keras.is_2 and internals.has_own_weights(layer)
    return not (
        (is_built_in and stock_name(layer) != "Lambda")
        or not is_stock_method(layer, "__call__")
        or getattr(layer, "quantization_mode", None)  # a quantised layer bypasses `call`
        or (layer.supports_masking and mask_owner is not b.keras.module.layers.Layer)
        or layer.compute_dtype != layer.variable_dtype
        or has_own_weights  # Keras 2 would warn about them
    )


def _graph(
    b: LayerBuilder,
    function: Function,
    given: Any,
    values: list[ir.Value],
    free_size: int | None,
    is_watched: bool,
) -> Any:
    """Build the layer graph. With `is_watched`, refuse training effects that it would miss."""
    keras, key = b.keras.module, "batch_input_shape" if b.keras.is_2 else "batch_shape"
    symbols = [keras.Input(dtype=dtype(x).name, **{key: keras_shape(x, free_size)}) for x in values]
    scope = None if b.keras.is_2 else keras.StatelessScope(collect_losses=is_watched)
    read: list[Any] = []
    if scope is not None and is_watched:
        current = scope.get_current_value
        scope.get_current_value = lambda variable: read.append(variable) or current(variable)  # type: ignore[func-returns-value]
    made: list[Any] = []

    def call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        with watch.paused():
            made.append(original(layer, *args, **kwargs))
        return made[-1]

    watch = Interception(b.keras, {"__call__": call} if is_watched else {})
    with scope or contextlib.nullcontext(), watch, isolation.watching_draws(b.keras) as draws:
        results = function(tf_trace.filled(b, given, values, symbols))
    if scope is not None and scope.state_mapping:
        raise Unhandled  # it assigns to a variable, which no layer graph records
    graph = keras.Model(symbols, results)
    if scope is not None and is_watched:
        # What is computed from a variable alone is in the graph as a constant.
        is_partial = scope.losses or draws or any(map(b.is_weight, read))
        if is_partial or _has_dead_ends(b, made, graph):
            raise Unhandled
    return graph


def _has_dead_ends(b: LayerBuilder, made: list[Any], graph: Any) -> bool:
    """Whether a called layer is missing from the graph. It could still add a loss."""
    own = {id(y) for call in b.keras.calls(graph) for y in call.outputs}
    return any(not own.intersection(map(id, b.keras.tree.flatten(ys))) for ys in made)


def _probe(keras: Keras, graph_at: Callable[[int], Any]) -> list[Any]:
    for size in _PROBE_SIZES:
        with contextlib.suppress(Unhandled):
            return _fingerprint(keras, graph_at(size))
    raise Unhandled


def _fingerprint(keras: Keras, graph: Any) -> list[Any]:
    """A flat list of the graph's calls, settings and wiring, without names or shapes."""
    numbers = {id(tensor): f"tensor {index}" for index, tensor in enumerate(graph.inputs)}

    def flat(nested: Any) -> list[Any]:
        return [numbers.get(id(item), item) for item in keras.tree.flatten(nested)]

    found = []
    for call in keras.calls(graph):
        found += [type(call.layer), *flat(_settings(keras, call.layer))]
        found += flat([call.args, {k: v for k, v in call.kwargs.items() if k != "training"}])
        numbers.update({id(y): f"tensor {len(numbers) + i}" for i, y in enumerate(call.outputs)})
    return found + flat(graph.outputs)


def _settings(keras: Keras, item: Any) -> Any:
    if operations.is_operation(item):
        return item.symbol if keras.is_2 else registry.operation_settings(item)
    if item.weights or stock_name(item) in (None, "Lambda") or keras.has_graph(item):
        return None  # made once, outside `call`
    return {key: value for key, value in item.get_config().items() if key != "name"}


def _is_same(keras: Keras, left: Sequence[Any], right: Sequence[Any]) -> bool:
    def is_equal(x: Any, y: Any) -> bool:
        if x is y or type(x) is not type(y):
            return x is y
        if hasattr(x, "shape"):
            return np.array_equal(keras.to_numpy(x), keras.to_numpy(y))
        return bool(x == y)

    try:
        return len(left) == len(right) and all(map(is_equal, left, right))
    except (TypeError, ValueError):  # a slice that holds a symbolic tensor
        return False
