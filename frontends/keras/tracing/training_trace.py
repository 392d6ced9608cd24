"""Lowers a layer or a function from its traces in inference and in training.

Inner layers are holes in the traces, and the walker lowers them, so they keep their modes. What
the layer's own code does in training becomes noise, an If on the mode, or a note.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from irconv.core import dtypes
from irconv.core.graph import dtype, is_float
from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import NotTraced
from irconv.frontends.keras.graph.modes import in_training_only
from irconv.frontends.keras.layers.noise import add_dropout
from irconv.frontends.keras.tracing import recording, tf_trace
from irconv.frontends.keras.tracing.recording import LayerCall, Recording
from irconv.frontends.keras.tracing.splicing import Splice, branch_on_mode, lift_opset
from irconv.frontends.keras.tracing.tf_trace import TracedCall
from irconv.frontends.keras.versions import derives_from, dtype_of
from irconv.frontends.tensorflow.body import Body, node_name, operands
from irconv.frontends.tensorflow.graph import freezing, gradients, training_ops
from irconv.frontends.tensorflow.to_onnx import conversion
from irconv.frontends.tensorflow.tracing import merging, seeds
from irconv.frontends.tensorflow.tracing.holes import Hole, Trace
from irconv.frontends.tensorflow.tracing.noise_idioms import Noise

_log = logging.getLogger(__name__)


def trace(subject: TracedCall) -> Any:
    """Lower a call, including its training behaviour as far as that can be traced."""
    b = subject.b
    _log.info("Tracing %s, for training", subject.title)
    # A recurrent layer calls its cell in a loop, or once for each step.
    has_holes = subject.is_layer and not derives_from(subject.function, "RNN")
    for with_holes in (True, False) if has_holes else (False,):
        masks = dict(b.masks)
        with contextlib.suppress(NotTraced), b.attempt():
            return _Lowering(subject, with_holes).run()
        b.masks = masks
    results = tf_trace.trace(b, subject.function, *subject.arguments)
    b.note("code that can be traced only for inference")
    return results


class _Lowering:
    def __init__(self, subject: TracedCall, with_holes: bool) -> None:
        self._subject, self._b, self._with_holes = subject, subject.b, with_holes
        self._nodes: dict[int, str] = {}  # node names, by the id of a variable's handle
        self._variables: dict[str, Any] = {}  # TensorFlow variables, by node name
        self._weights: dict[str, Any] = {}  # Keras variables, by node name
        self._always_on: set[Any] = set()  # the keys of the holes that train in inference

    def run(self) -> Any:
        b, subject = self._b, self._subject
        with subject.errors():
            inference = self._record(False)
            lacking = self._tidy(inference, is_inference=True)
        for hole in inference.trace.holes.values():
            if hole.step.arguments[1].get("training"):
                self._always_on.add(hole.key)
        trained = inference
        if subject.is_layer and b.modes is not None and b.modes.own is not False:
            trained, lacking = self._in_training(inference, lacking)
        converted = None
        if not lacking:
            try:
                converted = self._converted(inference, trained, may_choose=True)
            except merging.NotMerged as error:
                lacking = [str(error)]
            except NotTraced:
                lacking = ["code that runs only in training, and has no translation"]
        model, body, holes = converted or self._converted(inference, trained, may_choose=False)
        for detail in dict.fromkeys(lacking):
            b.note(detail)
        return subject.nested(self._splice(model, body, holes), inference.results)

    def _in_training(self, inference: Recording, lacking: list[str]) -> tuple[Recording, list[str]]:
        """The training trace (or the inference one, if unusable), and what it lacks."""
        assert self._b.modes is not None
        try:
            with self._subject.errors():
                trained = self._record(self._b.modes.own)
                lacking = self._tidy(trained, is_inference=False)
        except NotTraced:
            return inference, [*lacking, "code that cannot be traced in training"]
        ours, theirs = trained.results, inference.results
        if ours.is_masked != theirs.is_masked or len(ours.tensors) != len(theirs.tensors):
            return inference, [*lacking, "other results in training"]
        return trained, lacking

    def _record(self, mode: bool | None) -> Recording:
        recorded = recording.record(self._subject, mode, self._with_holes, self._node_for)
        self._variables |= recorded.variables
        by_handle = {id(_handle(x)): x for x in self._b.variables.values()}
        for node, variable in recorded.variables.items():
            if (weight := by_handle.get(id(variable.handle))) is not None:
                self._weights[node] = weight
        return recorded

    def _node_for(self, variable: Any) -> str:
        """A unique node name that is the same in both traces. Variable names can repeat."""
        return self._nodes.setdefault(id(variable.handle), f"model_variable_{len(self._nodes)}")

    def _tidy(self, recorded: Recording, is_inference: bool) -> list[str]:
        """Remove side effects, and return a noun phrase for each behaviour that is lost."""
        trace = recorded.trace
        body, count = trace.body, len(trace.body.outputs)
        assigned = set(_assigned(body))
        seeds.forget_seeds(body, assigned - set(self._weights))
        body.outputs += [f"{name}:0" for name in trace.holes]
        freezing.drop_side_effects(body, list(recorded.variables) if is_inference else [])
        del body.outputs[count:]
        if is_inference:
            training_ops.refuse_dropout(body)
        lacking = [*recorded.effects, *gradients.overrides(body)]
        tracked = getattr(self._subject.function, "metrics", ())
        metrics = {id(x) for metric in tracked for x in metric.variables}
        if any(id(self._weights[name]) not in metrics for name in assigned & set(self._weights)):
            lacking.append("a variable that is assigned in training")
        return lacking

    def _converted(
        self, inference: Recording, trained: Recording, may_choose: bool
    ) -> tuple[ir.Model, Body, list[Hole]]:
        merged: Trace = merging.merge(inference.trace, trained.trace, may_choose)
        holes, body = merged.cut(with_unread=may_choose), merged.body
        read = {name: x for name, x in self._variables.items() if name in body.nodes}
        contents = {name: np.asarray(variable.numpy()) for name, variable in read.items()}
        inputs = [f"input_{index}" for index in range(len(body.inputs))]
        outputs = [f"output_{index}" for index in range(len(body.outputs))]
        with self._subject.errors():
            model = conversion.convert(body, contents, inputs, outputs, in_training=True)
        return lift_opset(model), body, holes

    def _splice(self, model: ir.Model, body: Body, holes: list[Hole]) -> list[ir.Value]:
        b = self._b
        stops, is_complete = gradients.stops(body, model)
        if not is_complete:
            b.note("a stopped gradient that the translation loses")
        for name, weight in self._weights.items():
            if name in body.nodes and name not in body.weights and dtypes.is_float(weight.dtype):
                b.note("a weight that the translation makes a constant")
        count = first = len(model.graph.outputs) - sum(len(hole.operands) for hole in holes)
        splice = Splice(b, model, lambda value: self._weights.get(str(value.name)))
        splice.feed(self._subject.values)
        for hole in holes:
            given = splice.outputs_at(range(first, first := first + len(hole.operands)))
            for value, spec in zip(given, hole.operands, strict=True):
                tf_trace.complete_type(value, spec, self._subject.title)
            results = self._filled(hole, given)
            if [dtype(y) for y in results] != [dtype_of(spec.dtype) for spec in hole.results]:
                raise NotTraced(f"An inner layer of {self._subject.title} changes its dtypes.")
            splice.feed(results)
        for y in (node.outputs[0] for node in stops):
            if y.dtype is None or is_float(y):
                b.mark(y, Kind.STOP_GRADIENT)
        return splice.outputs_at(range(count))

    def _filled(self, hole: Hole, given: list[ir.Value]) -> list[ir.Value]:
        b, step = self._b, hole.step
        if isinstance(step, LayerCall):
            return self._called(hole, step, given)
        if not isinstance(step, Noise):
            results = branch_on_mode(b, given[: len(hole.results)], given[len(hole.results) :])
            for value, spec in zip(results, hole.results, strict=True):
                tf_trace.complete_type(value, spec, self._subject.title)
            return results
        if step.kind is Kind.SHARED_DROPOUT:
            return [add_dropout(b, given[0], **step.settings)]
        is_silent = not any(step.settings.values())
        return given if is_silent else [b.marked(given[0], step.kind, **step.settings)]

    def _called(self, hole: Hole, call: LayerCall, given: list[ir.Value]) -> list[ir.Value]:
        b, count = self._b, len(call.has_mask)
        assert b.modes is not None
        masks = iter(given[count:])
        b.masks |= {x: next(masks) for x, has in zip(given, call.has_mask, strict=False) if has}
        args, kwargs = call.filled(b.keras.tree, given[:count])
        if hole.key in self._always_on:
            kwargs = {**kwargs, "training": True}
        else:
            kwargs = in_training_only(call.layer, dict(kwargs))
        with b.inference_only() if hole.is_inference else contextlib.nullcontext():
            results = b.call(call.layer, *args, **kwargs)
        values = b.values_in(results)
        wanted = [b.masks.get(y) for y, has in zip(values, call.gives_mask, strict=False) if has]
        return [*values, *filter(None, wanted)]


def _handle(variable: Any) -> Any:
    """The resource handle of a TensorFlow variable, which Keras 3 wraps."""
    return variable.handle if isinstance(variable, tf.Variable) else variable.value.handle


def _assigned(body: Body) -> Iterator[str]:
    """The names of the variable nodes that the body, or a loop or branch in it, may assign."""
    yield from (target for _, target in freezing.assignments(body))
    for node in body.nodes.values():
        inner = list(body.with_callees([node]))[1:]
        is_generator = node.op == "RngReadAndSkip"
        if is_generator or any(map(_assigns_floats, inner)):
            yield from map(node_name, operands(node))


def _assigns_floats(node: Any) -> bool:
    """Whether a node assigns a float variable. Generator states are integers."""
    is_variable = freezing.is_assignment(node) and "dtype" in node.attr
    return is_variable and tf.as_dtype(node.attr["dtype"].type).is_floating
