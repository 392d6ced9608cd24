"""Calls a user's own layer or function on symbolic tensors, to get the layer graph that it makes.

Many show themselves to be stock layers and operations, and so keep their structure.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dims, dtype
from irconv.frontends.keras import custom, operations, registry
from irconv.frontends.keras.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.versions import Keras, is_stock_method, stock_name

RunGraph = Callable[[Any, list[ir.Value]], Any]

_PROBE_SIZES = (32, 224, 7)  # the first that the code takes is used


def expand_layer(b: LayerBuilder, layer: Any, given: dict[str, Any], run_graph: RunGraph) -> Any:
    """The layer's results, from the layer graph that its `call` makes."""
    if not _may_expand(b, layer):
        raise Unhandled
    takes_training = "training" in inspect.signature(layer.call).parameters
    training = {"training": False} if takes_training else {}
    return expand(b, lambda named: layer.call(**named, **training), given, run_graph)


def expand(b: LayerBuilder, function: Callable[[Any], Any], given: Any, run_graph: RunGraph) -> Any:
    """What `function(given)` returns, where `given` is a value or a nest that holds some."""
    values, masks = custom.values_and_masks(b, given), dict(b.masks)

    def graph_at(free_size: int | None) -> Any:
        try:
            return _graph(b, function, given, values, free_size)
        except Exception as error:  # it needs real tensors, or other sizes
            raise Unhandled from error

    # A free size reads as None here, so `x[:, : ops.shape(y)[1]]` would keep all of x. Noise would
    # be drawn once. The graph is right only if a second call, at fixed sizes, makes the same one.
    graph = graph_at(None)
    if not _is_same(b.keras, _outline(b.keras, graph), _probe(b.keras, graph_at)):
        raise Unhandled
    try:
        return run_graph(graph, values)
    except custom.NotTraced as error:
        b.masks = masks
        raise Unhandled from error


def _may_expand(b: LayerBuilder, layer: Any) -> bool:
    is_built_in = stock_name(layer) and ".applications." not in type(layer).__module__
    mask_owner = next(base for base in type(layer).__mro__ if "compute_mask" in vars(base))
    has_own_weights = b.keras.is_2 and (layer._trainable_weights or layer._non_trainable_weights)
    return not (
        (is_built_in and stock_name(layer) != "Lambda")
        or not is_stock_method(layer, "__call__")
        or getattr(layer, "quantization_mode", None)  # which bypasses `call`
        or (layer.supports_masking and mask_owner is not b.keras.module.layers.Layer)
        or layer.compute_dtype != layer.variable_dtype
        or has_own_weights  # of which Keras 2 warns
    )


def _graph(
    b: LayerBuilder,
    function: Callable[[Any], Any],
    given: Any,
    values: list[ir.Value],
    free_size: int | None,
) -> Any:
    keras, key = b.keras.module, "batch_input_shape" if b.keras.is_2 else "batch_shape"
    shapes = [tuple(n if isinstance(n, int) else free_size for n in dims(x)) for x in values]
    pairs = zip(values, shapes, strict=True)
    symbols = [keras.Input(dtype=dtype(x).name, **{key: shape}) for x, shape in pairs]
    with contextlib.nullcontext() if b.keras.is_2 else keras.StatelessScope() as scope:
        results = function(custom.filled(b, given, values, symbols))
    if scope is not None and scope.state_mapping:
        raise Unhandled  # it assigns to a variable, which no layer graph records
    return keras.Model(symbols, results)


def _probe(keras: Keras, graph_at: Callable[[int], Any]) -> list[Any]:
    for size in _PROBE_SIZES:
        with contextlib.suppress(Unhandled):
            return _outline(keras, graph_at(size))
    raise Unhandled


def _outline(keras: Keras, graph: Any) -> list[Any]:
    """The calls, their settings and their wiring as one flat list, without names or shapes."""
    numbers = {id(tensor): f"tensor {index}" for index, tensor in enumerate(graph.inputs)}

    def flat(nested: Any) -> list[Any]:
        return [numbers.get(id(item), item) for item in keras.tree.flatten(nested)]

    found = []
    for call in keras.calls(graph):
        found += [type(call.layer), *flat(_settings(keras, call.layer))]
        found += flat([call.args, call.kwargs])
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
