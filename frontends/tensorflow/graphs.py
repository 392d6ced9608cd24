"""A stored TensorFlow graph as a source: a SavedModel, a checkpoint or a frozen GraphDef."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from irconv.core.errors import SourceError
from irconv.core.source import Reading, Source
from irconv.frontends.tensorflow import checkpoints, conversion, functions, loading, ports, safety
from irconv.frontends.tensorflow.body import Body, node_name, session
from irconv.frontends.tensorflow.freezing import VARIABLES
from irconv.frontends.tensorflow.locating import Format, Location
from irconv.frontends.tensorflow.training import is_random


class StoredGraph(Source):
    def __init__(self, location: Location, reading: Reading) -> None:
        self._location, self._reading = location, reading
        self._choice: ports.Choice | None = None  # these three are known after `lower`
        self._variables: dict[str, np.ndarray] = {}
        self._is_random = False

    @functools.cached_property
    def _stored(self) -> loading.Stored:
        return loading.load(self._location)

    def lower(self) -> ir.Model:
        with conversion.reading_errors():
            body = self._inlined()
            choice = ports.choose(body, self._stored, self._reading)
        self._variables = self._restore([node.name for node in body.find(*VARIABLES)])
        model = conversion.convert(body, self._variables, list(choice.inputs), list(choice.outputs))
        for value in model.graph.inputs:
            if (shape := choice.shapes.get(choice.inputs[str(value.name)])) is not None:
                value.shape = ir.Shape(shape)
        self._choice = choice
        self._is_random = any(map(is_random, body.with_callees(body.nodes.values())))
        return model

    def _inlined(self) -> Body:
        """Given a signature, only its own calls: most of the others save and restore."""
        body = self._stored.body()
        served = ports.checked_tensors(self._stored.signature.outputs, body).values()
        functions.inline_calls(body, list(served) or None)
        return body

    def _restore(self, names: Collection[str], initialise: bool = True) -> dict[str, np.ndarray]:
        if (saved := self._stored.saved) is not None:
            body = self._stored.body()
            return checkpoints.restore(body, saved, names, self._reading.trust, initialise)
        if names:
            raise SourceError(
                f"{self._location.path} is not frozen: it lacks the values of its variables, such "
                f"as {next(iter(names))!r}.\nGive irconv the checkpoint or the SavedModel instead."
            )
        return {}

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        if self._choice is None:
            self.lower()
        choice = self._choice
        assert choice is not None
        fits = set(feed) == set(choice.inputs) and set(outputs) <= set(choice.outputs)
        if not fits or self._is_random:  # no two frameworks draw the same noise
            return None
        with conversion.reading_errors():
            running, given, results = self._session
            named = {choice.inputs[name]: contents for name, contents in feed.items()}
            fed = {given[tensor]: contents for tensor, contents in (named | choice.fixed).items()}
            return [np.asarray(item) for item in running.run([results[n] for n in outputs], fed)]

    @functools.cached_property
    def _session(self) -> tuple[Any, dict[str, str], dict[str, str]]:
        """On the graph as it was stored, with what stands for the inputs and the outputs there."""
        choice = self._choice
        assert choice is not None
        body = self._stored.body()
        named = [*choice.inputs.values(), *choice.outputs.values(), *choice.fixed]
        if any(node_name(tensor) not in body.nodes for tensor in named):
            body = self._inlined()
        given = ports.cut(body, choice)
        if not self._reading.trust:
            safety.refuse_untrusted(body.with_callees(body.nodes.values()))
        # Those that only a branch not taken reads: TensorFlow wants them all the same.
        for node in body.find("Placeholder"):
            if f"{node.name}:0" not in given.values():
                ports.zero(node)
        idle = [node.name for node in body.find(*VARIABLES) if node.name not in self._variables]
        running = session(body.imported())
        checkpoints.assign(running, self._variables | (self._restore(idle) if idle else {}))
        return running, given, dict(zip(choice.outputs, body.outputs, strict=True))

    def weights(self) -> dict[str, np.ndarray]:
        if self._location.format is Format.CHECKPOINT:
            return checkpoints.weights(self._location.path)
        body = self._inlined()
        served = self._stored.signature.outputs.values()
        nodes = (body.upstream(served) if served else body.nodes).values()
        if names := [node.name for node in nodes if node.op in VARIABLES]:
            variables = self._restore(names, initialise=False).items()
            return {name: item for name, item in variables if checkpoints.is_weight(name, item)}
        tensors = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
        return {
            name: tf.make_ndarray(tensor)
            for name, tensor in tensors.items()
            if tf.as_dtype(tensor.dtype).is_floating and tensor.tensor_shape.dim
        }
