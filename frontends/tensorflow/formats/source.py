"""A stored TensorFlow graph as a source: a SavedModel, a checkpoint or a frozen GraphDef."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.errors import SourceError
from irconv.core.interfaces.source import OWN_SHAPES, STATE_PORTS, Reading, Source
from irconv.core.names import Namespace, identifier
from irconv.core.wording import listed
from irconv.frontends.tensorflow.body import Body, node_name, session
from irconv.frontends.tensorflow.formats import checkpoints, loading, ports, trainable, weights
from irconv.frontends.tensorflow.formats.detection import Format, Location
from irconv.frontends.tensorflow.graph import functions, state, tables
from irconv.frontends.tensorflow.graph.freezing import VARIABLES
from irconv.frontends.tensorflow.to_onnx import conversion

_STATEFUL = (
    "The model updates variables at each call, and the build takes and returns them: {}. Pass the "
    "last outputs of the call before. Recurrent layers start a sequence from zeros."
)


class StoredGraph(Source):
    """Converts the graph through tf2onnx, and runs the original in a session to verify."""

    def __init__(self, location: Location, reading: Reading) -> None:
        self._location, self._reading = location, reading
        self._choice: ports.PortChoice | None = None  # these are known after `lower`
        self._variables: dict[str, np.ndarray] = {}
        self._tables: dict[str, tables.Table] = {}
        self._state: dict[str, str] = {}  # variables, by the names of their inputs
        self._new_state: dict[str, str] = {}  # and by those of their outputs

    @functools.cached_property
    def _stored(self) -> loading.StoredModel:
        reading = self._reading
        return loading.load(self._location, reading.signature, not reading.output_tensors)

    def lower(self) -> ir.Model:
        with conversion.reading_errors():
            body = self._inlined()
            choice = ports.choose(body, self._stored, self._reading)
            taken = Namespace([*choice.inputs, *choice.outputs])
            updated = [] if self._stored.saved is None else state.make_ports(body)
        self._state = {taken.claim(identifier(name)): name for name in updated}
        pairs = {name: taken.claim(f"new_{name}") for name in self._state}
        self._variables = self._restore([node.name for node in body.find(*VARIABLES)])
        if (saved := self._stored.saved) is not None and (names := tables.find(body)):
            self._tables = checkpoints.read_tables(
                self._stored.body(), saved, names, self._reading.trust
            )
            with conversion.reading_errors():
                tables.freeze(body, self._tables)
        inputs, outputs = [*choice.inputs, *pairs], [*choice.outputs, *pairs.values()]
        model = conversion.convert(body, self._variables, inputs, outputs)
        if self._reading.training:
            trainable.mark(model, body, self._stored, self._variables)
        for value in model.graph.inputs[: len(choice.inputs)]:
            if (shape := choice.shapes.get(choice.inputs[str(value.name)])) is not None:
                value.shape = ir.Shape(shape)
        own = {name: choice.own_shapes.get(tensor, []) for name, tensor in choice.inputs.items()}
        model.meta[OWN_SHAPES], model.meta[STATE_PORTS] = own, dict(pairs)
        self._choice, self._new_state = choice, {pairs[x]: name for x, name in self._state.items()}
        self.notes = [*self._stored.notes, *([_STATEFUL.format(listed(pairs))] if pairs else [])]
        return model

    def _inlined(self) -> Body:
        """The graph with calls inlined. With a signature, only its calls are inlined."""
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
        known = {*choice.outputs, *self._new_state}
        if set(feed) != {*choice.inputs, *self._state} or not set(outputs) <= known:
            return None
        with conversion.reading_errors():
            running, given, results = self._session
            named = {tensor: feed[name] for name, tensor in choice.inputs.items()}
            fed = {given[tensor]: contents for tensor, contents in (named | choice.fixed).items()}
            if not self._state:
                return list(map(np.asarray, running.run([results[n] for n in outputs], fed)))
            checkpoints.assign(running, {name: feed[port] for port, name in self._state.items()})
            found = running.run(results, fed)
            found |= {port: checkpoints.value_of(running, x) for port, x in self._new_state.items()}
            return [np.asarray(found[name]) for name in outputs]

    @functools.cached_property
    def _session(self) -> tuple[Any, dict[str, str], dict[str, str]]:
        """A session on the stored graph, with its input and output tensors."""
        choice = self._choice
        assert choice is not None
        body = self._stored.body()
        named = [*choice.inputs.values(), *choice.outputs.values(), *choice.fixed]
        if any(node_name(tensor) not in body.nodes for tensor in named):
            body = self._inlined()
        given = ports.cut(body, choice)
        if not self._reading.trust:
            functions.refuse_untrusted(body, body.nodes.values())
        # TensorFlow needs values even for placeholders that only an untaken branch reads.
        for node in body.find("Placeholder"):
            if f"{node.name}:0" not in given.values():
                ports.zero(node)
        idle = [node.name for node in body.find(*VARIABLES) if node.name not in self._variables]
        running = session(body.imported())
        checkpoints.assign(running, self._variables | (self._restore(idle) if idle else {}))
        tables.fill(running, self._tables)
        return running, given, dict(zip(choice.outputs, body.outputs, strict=True))

    def weights(self) -> dict[str, np.ndarray]:
        """The weights of every signature, or only of the one that --signature names."""
        path, asked = self._location.path, self._reading.signature
        if self._location.format is Format.CHECKPOINT and not Path(f"{path}.meta").is_file():
            return self._in_checkpoint(path, None)
        self._stored = stored = loading.load(
            self._location, asked, needs_signature=False, calls_function=False
        )
        body = stored.body()
        signatures = stored.signatures.values() if asked is None else [stored.signature]
        ends = [t for s in signatures for t in ports.checked_tensors(s.outputs, body).values()]
        if not ends and stored.saved is not None:
            return self._without_signature(body, stored.saved.prefix)
        functions.inline_calls(body, ends or None)
        read = body.upstream(ends) if ends else body.nodes
        variables = [node.name for node in body.find(*VARIABLES)]
        wanted = [name for name in variables if name in read]
        if stored.saved is not None and asked is None:
            wanted += self._unserved(stored.saved, [name for name in variables if name not in read])
        found = self._restore(wanted, initialise=False)
        if stored.other_graphs and asked is None:
            self.notes = [
                f"The weights of {listed(stored.other_graphs)} were not read, as they have graphs "
                "of their own. Choose one with --signature."
            ]
        numbers = {name: item for name, item in found.items() if not dtypes.is_text(item.dtype)}
        return numbers | weights.constants(body, read, is_frozen=not variables)

    def _without_signature(self, body: Body, prefix: Path) -> dict[str, np.ndarray]:
        """The saved variables without training state, and the large constants."""
        read = weights.read_by_model(body)
        keys = weights.saved_keys(body)
        left_out = {keys.get(name, name) for name in weights.training_state(body, read)}
        constants = weights.constants(body, read, is_frozen=False)
        large = {name: item for name, item in constants.items() if weights.is_learned(item)}
        return large | self._in_checkpoint(prefix, left_out)

    def _in_checkpoint(self, prefix: Path, left_out: set[str] | None) -> dict[str, np.ndarray]:
        found, guessed = checkpoints.weights(prefix, left_out)
        if guessed:
            self.notes = [f"Left out as training state, with no graph to tell: {listed(guessed)}."]
        return found

    def _unserved(self, saved: checkpoints.Checkpoint, unread: list[str]) -> list[str]:
        """The weights that no signature reads, such as those of an unexported method."""
        body = self._stored.body()
        copies = checkpoints.restored_copies(body, saved)
        unread = [name for name in unread if name in body.nodes and name not in copies.values()]
        if not unread or saved.restore not in body.nodes:
            return []
        left_out = weights.training_state(body, weights.read_by_model(body))
        functions.inline_calls(body, [saved.restore])
        keys, own = weights.saved_keys(body), checkpoints.keys_outside_optimisers(saved.prefix)
        return [
            name
            for name in unread
            if name not in left_out and keys.get(copies.get(name, name)) in own
            if weights.is_array_of_floats(body.nodes[name])
        ]
