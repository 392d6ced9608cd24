"""Traces a layer's own code in one mode, with a hole for each inner layer that it calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from irconv.core.host.patching import replaced
from irconv.frontends.keras import internals, isolation, versions
from irconv.frontends.keras.isolation import Interception
from irconv.frontends.keras.layers import operations
from irconv.frontends.keras.tracing import tf_trace
from irconv.frontends.keras.tracing.tf_trace import TracedCall
from irconv.frontends.keras.versions import derives_from, is_stock_method, is_variable, stock_name
from irconv.frontends.tensorflow.body import Body
from irconv.frontends.tensorflow.tracing import tracer
from irconv.frontends.tensorflow.tracing.holes import Hole, Trace

_IDENTITIES = ("ActivityRegularization", *versions.NOISE_LAYERS)
_TENSOR = object()  # stands for a tensor in a flat list of arguments or results


@dataclass(frozen=True)
class LayerCall:
    """A call of an inner layer. Its hole has the tensors first, and then their masks."""

    layer: Any
    arguments: Any  # (args, kwargs), which only gives the structure
    leaves: list[Any]
    has_mask: list[bool]  # for each tensor among the arguments
    gives_mask: list[bool]  # and among the results

    def filled(self, tree: Any, tensors: list[Any]) -> Any:
        """The call's `(args, kwargs)` with these tensors in their places."""
        return tree.pack_sequence_as(self.arguments, _filled(self.leaves, tensors))


@dataclass(frozen=True)
class _Outcome:
    """The structure, shapes and masks of a call's results."""

    nested: Any
    leaves: list[Any]
    specs: list[tf.TensorSpec]
    gives_mask: list[bool]
    keeps_mask: list[bool]  # for each argument: attention takes masks off


@dataclass
class Recording:
    """A layer's trace in one mode, with the variables and side effects that it showed."""

    trace: Trace
    results: tf_trace.CallResults
    variables: dict[str, Any]  # TensorFlow variables, by node name
    effects: list[str] = field(default_factory=list)  # noun phrases for what no trace shows


def record(
    subject: TracedCall, training: bool | None, with_holes: bool, name: Callable[[Any], str]
) -> Recording:
    """Trace the call in one mode. `name` gives the node name for each variable."""
    keras, layer, seen = subject.b.keras, subject.function, tf_trace.CallResults()
    recorder = _Recorder(subject, with_holes)
    function = subject.on_tensors(seen, training)
    start = tf.autograph.experimental.do_not_convert(recorder.start)

    def on_tensors(*tensors: Any) -> list[Any]:
        start()
        return function(*tensors)

    changed: list[str] = []
    with contextlib.ExitStack() as stack:
        if subject.is_layer:  # the walker marks its activity regulariser
            stack.enter_context(replaced(layer, internals.activity_attribute(keras.is_2), None))
            stack.enter_context(isolation.counters_unchanged(layer, changed))
        if not keras.is_2:  # a first draw makes the global seed generator, which a trace cannot
            keras.module.random.uniform(())
        draws = stack.enter_context(isolation.watching_draws(keras))
        stack.enter_context(recorder.interception)
        body, variables = tracer.record(on_tensors, subject.specs, name)
    trace = Trace(body, list(map(tf.TensorSpec.from_tensor, seen.tensors)))
    _join_holes(trace, body, recorder.holes)
    effects = [*recorder.effects, *(f"random numbers from {source}" for source in draws)]
    effects += [f"the attribute {name!r}, which changes at each call" for name in changed]
    return Recording(trace, seen, variables, effects)


def _join_holes(trace: Trace, body: Body, holes: list[tuple[Hole, list[str], list[str]]]) -> None:
    """Replace the placeholders for each call's results by one hole node."""
    replacements: dict[str, str] = {}
    for hole, operands, results in holes:
        trace.become_hole(node := body.add("layer"), hole, operands)
        replacements |= {result: f"{node.name}:{index}" for index, result in enumerate(results)}
    body.redirect(replacements)


class _Recorder:
    def __init__(self, subject: TracedCall, with_holes: bool) -> None:
        self._b, self._keras, self._own = subject.b, subject.b.keras, subject.function
        self._with_holes = with_holes and subject.is_layer
        self._inner = set(map(id, internals.all_layers(self._own))) if subject.is_layer else set()
        self._graph: Any = None
        self.holes: list[tuple[Hole, list[str], list[str]]] = []
        self.effects: list[str] = []
        handlers = {"__call__": self._call, "add_loss": self._add_loss}
        self.interception = Interception(self._keras, handlers)

    def start(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self.holes.clear()

    def _add_loss(self, method: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> None:
        self.effects.append("a loss from add_loss")

    def _call(self, method: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        tree = self._keras.tree
        if not self._is_hole(layer, tree.flatten([args, kwargs])):
            return method(layer, *args, **kwargs)
        arguments = args, kwargs = tf_trace.by_keyword(layer, args, kwargs)
        flat = tree.flatten(arguments)
        given = [item for item in flat if _is_tensor(item)]
        masks = [internals.mask_of(x) for x in given]
        tensors = [tf.identity(tf.convert_to_tensor(x)) for x in (*given, *masks) if x is not None]
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in tensors]
        leaves = [_TENSOR if _is_tensor(item) else item for item in flat]
        has_mask = [mask is not None for mask in masks]

        rest = args, {name: item for name, item in kwargs.items() if name != "training"}
        key = self._identity(layer), self._form(rest), tuple(has_mask)
        call = LayerCall(layer, arguments, leaves, has_mask, [])
        types = tuple((tuple(x.shape) if x.shape.rank else x.shape.rank, x.dtype) for x in specs)
        cached = key, types
        if cached not in self._b.shapes_of_calls:
            self._b.shapes_of_calls[cached] = self._outcome(method, call, specs), call
        outcome, _ = self._b.shapes_of_calls[cached]  # the call keeps the key's objects alive

        results = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in outcome.specs]
        is_identity = stock_name(layer) and derives_from(layer, *_IDENTITIES)
        call = LayerCall(layer, arguments, leaves, has_mask, outcome.gives_mask)
        hole = Hole(call, specs, outcome.specs, key, bool(is_identity) and specs == outcome.specs)
        self.holes.append((hole, [x.name for x in tensors], [y.name for y in results]))
        for x, had, keeps in zip(given, has_mask, outcome.keeps_mask, strict=True):
            if had and not keeps:
                internals.set_mask(x, None)
        results = _masked(results, outcome.gives_mask)
        return tree.pack_sequence_as(outcome.nested, _filled(outcome.leaves, results))

    def _is_hole(self, layer: Any, arguments: list[Any]) -> bool:
        """Whether the walker can lower this call separately. Loops and branches prevent it."""
        if not self._with_holes or layer is self._own or operations.is_operation(layer):
            return False
        is_kept = id(layer) in self._inner or stock_name(layer) or layer.weights
        return (
            tf.compat.v1.get_default_graph() is self._graph
            and bool(is_kept)
            and is_stock_method(layer, "__call__")
            and any(map(_is_tensor, arguments))
            and not any(isinstance(x, tf.SparseTensor | tf.RaggedTensor) for x in arguments)
            and not any(getattr(x, "graph", None) is self._graph for x in _attributes(layer))
        )

    def _identity(self, layer: Any) -> Hashable:
        """A key for the layer. One that `call` creates anew is keyed by its config."""
        if id(layer) in self._inner or layer.weights or self._keras.has_graph(layer):
            return id(layer)
        return id(type(layer)), repr(layer.get_config() | {"name": None})

    def _form(self, nested: Any) -> Hashable:
        def leaf(item: Any) -> str:
            if _is_tensor(item):
                return "tensor"
            return repr(item) if isinstance(item, int | float | str | None) else hex(id(item))

        return repr(self._keras.tree.map_structure(leaf, nested))

    def _outcome(
        self, method: Callable[..., Any], call: LayerCall, specs: list[tf.TensorSpec]
    ) -> _Outcome:
        """Trace the inner layer separately, so that it adds no node to the current trace."""
        keras, found = self._keras, []

        def run(*tensors: Any) -> None:
            given = _masked(list(tensors), call.has_mask)
            args, kwargs = call.filled(keras.tree, given)
            nested = method(call.layer, *args, **(kwargs | {"training": False}))
            flat = keras.tree.flatten(nested)
            results = [
                tf.convert_to_tensor(y) if is_variable(y) else y for y in flat if _is_tensor(y)
            ]
            masks = [internals.mask_of(y) for y in results]
            leaves = [_TENSOR if _is_tensor(y) else y for y in flat]
            types = [tf.TensorSpec(y.shape, y.dtype) for y in (*results, *masks) if y is not None]
            gives_mask = [mask is not None for mask in masks]
            keeps_mask = [internals.mask_of(x) is not None for x in given]
            found.append(_Outcome(nested, leaves, types, gives_mask, keeps_mask))

        quiet = Interception(keras, {"add_loss": lambda *args, **kwargs: None})
        with self.interception.paused(), quiet, internals.outside_any_call(keras.is_2):
            tf.function(run).get_concrete_function(*specs)
        return found[-1]


def _attributes(layer: Any) -> Iterator[Any]:
    """The symbolic tensors that a layer holds, such as a kernel computed in this trace."""
    for inner in internals.all_layers(layer):
        yield from filter(tf.is_symbolic_tensor, vars(inner).values())


def _is_tensor(item: Any) -> bool:
    return isinstance(item, tf.Tensor | np.ndarray) or is_variable(item)


def _filled(leaves: list[Any], tensors: list[Any]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if item is _TENSOR else item for item in leaves]


def _masked(tensors: list[Any], has_mask: list[bool]) -> list[Any]:
    """Attach the trailing tensors as masks to the leading ones, and return those."""
    masks = iter(tensors[len(has_mask) :])
    for x, has in zip(tensors, has_mask, strict=False):
        if has:
            internals.set_mask(x, next(masks))
    return tensors[: len(has_mask)]
