"""Runs a second model, of any format, in place of built files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.interfaces.source import Source
from irconv.core.ports import Port
from irconv.verification import metrics, pairing
from irconv.verification.analysis import analyse
from irconv.verification.built import to_built_layout, to_source_layout
from irconv.verification.comparator import Comparator, in_dtype_of
from irconv.verification.dataflow import Dataflow
from irconv.verification.graph_runtime import GraphRuntime, Program, Tensors
from irconv.verification.inputs.values import Feed
from irconv.verification.pairing import Pair
from irconv.verification.reference import Framework, PortsUnreachable, Reference
from irconv.verification.result import Inconclusive
from irconv.verification.runner import OwnGraph, Results, Runner
from irconv.verification.workers import ChildError, ChildTimedOut


@dataclass(frozen=True)
class Other:
    model: ir.Model  # tidy
    source: Source
    inputs: Sequence[Port]  # its own, each with the source's name and in the source's order
    outputs: Sequence[Port]


class OtherModel(Runner):
    """Takes outputs from the model's own framework if it can, and the rest from its graph."""

    noun = label = "other model"
    pairs_are_guessed = True

    def __init__(
        self, other: Other, runtime: GraphRuntime, reference: Reference, comparator: Comparator
    ) -> None:
        self._other, self._runtime = other, runtime
        self._reference, self._comparator = reference, comparator
        self._path = runtime.save(other.model, "other.onnx")
        self._outputs = [port.name for port in other.outputs]
        self._pairs: dict[str, Pair] | None = None
        self._shapes: dict[
            str, tuple[tuple[int, ...], ...]
        ] = {}  # the reshapes to the source's shapes
        self._like: Tensors = {}  # an empty array of each output's dtype in the source
        self._flow, self._analysis = Dataflow(other.model), analyse(other.model.graph)
        self._framework: Framework | None = None
        if other.source.framework:
            self._framework = Framework(other.source, [x.name for x in other.inputs], self._outputs)
        self._is_import_checked = False
        self._uncut: Source | None = None

    def graph(self) -> OwnGraph:
        def tensors(feed: Feed, names: Sequence[str]) -> Tensors:
            return self._runtime.run(self._loaded(names), self._feed(feed))

        values = {value.name: value for value in self._other.model.graph.inputs}
        inputs = [values[port.name] for port in self._other.inputs]
        return OwnGraph(self._other.model, inputs, tensors, self._uncut)

    def has_tensor(self, name: str) -> bool:
        return name in (self._pairs or ())

    def counterpart(self, name: str) -> str | None:
        """The node of this model that computes the source's tensor."""
        found = {port.source_name: port.name for port in self._other.outputs}.get(name)
        if not found and self._pairs and name in self._pairs:
            found = self._pairs[name].other
        return str(self._flow.steps[found].origin) if found in self._flow.steps else None

    def load(self, inner: Iterable[str]) -> None:
        if self._pairs is None:
            self._pairs = self._pair()
        self._watched = {name: self._pairs[name] for name in inner if name in self._pairs}
        self._program = self._loaded(pair.other for pair in self._watched.values())

    def run(self, feed: Feed) -> Results:
        given = self._feed(feed)
        tensors = self._runtime.run(self._program, given)
        outputs = tensors | self._in_its_framework(given, tensors)
        return self._results([outputs[name] for name in self._outputs], tensors, self._watched)

    def _loaded(self, names: Iterable[str]) -> Program:
        try:
            self._runtime.load(program := Program(self._path, [*self._outputs, *names]))
        except Inconclusive as error:
            raise ChildError(str(error.__cause__)) from error
        return program

    def _feed(self, feed: Feed) -> Tensors:
        return {
            port.name: to_built_layout(array, port.perm).astype(port.dtype, copy=False)
            for array, port in zip(feed, self._other.inputs, strict=True)
        }

    def _in_its_framework(self, feed: Tensors, imported: Tensors) -> Tensors:
        """The framework's outputs, less the quantised and random ones, which need a replay."""
        if self._framework is None:
            return {}
        try:
            own = self._framework.run(list(feed.values()))
        except PortsUnreachable:
            self._framework, self._uncut = None, self._other.source
            return {}
        rounded = own.keys() & self._analysis.quantised - self._analysis.drawn
        for name in () if self._is_import_checked else sorted(rounded):
            pair = imported[name].astype(np.float64), own[name].astype(np.float64)
            if problem := metrics.difference(*pair, metrics.QUANTISED_TOLERANCE)[1]:
                raise Inconclusive(
                    f"The other model's import differs from {self._framework.name} in "
                    f"{name!r}, so it cannot stand for it: {problem}."
                )
        self._is_import_checked = True
        return {name: y for name, y in own.items() if name not in rounded | self._analysis.drawn}

    def _results(self, outputs: Sequence[Any], tensors: Tensors, pairs: dict[str, Pair]) -> Results:
        inner = {}
        for name, pair in pairs.items():
            array = to_source_layout(tensors[pair.other], axes.inverse(pair.perm))
            before, after = self._shapes.get(name, (array.shape, array.shape))
            if array.shape == before:  # a reshape is known only for the sizes of the sample
                inner[name] = array.reshape(after)
        ports = zip(outputs, self._other.outputs, strict=True)
        moved = ((to_source_layout(y, port.perm), port.source_name) for y, port in ports)
        return Results([in_dtype_of(y, self._like.get(name)) for y, name in moved], inner)

    def _pair(self) -> dict[str, Pair]:
        flow, feed = Dataflow(self._reference.graph()), self._reference.trial_set.runs[0].feed
        program = self._loaded(self._flow.steps)
        try:
            want = self._reference.tensors(feed, flow.steps)
            got = self._runtime.run(program, self._feed(feed))
        except ChildTimedOut:
            raise
        except (ChildError, Inconclusive):  # NumPy lacks a type, or the runs that follow report it
            return {}
        for port in self._other.outputs:
            if isinstance(array := want[port.source_name], np.ndarray):
                self._like[port.source_name] = np.empty(0, array.dtype)
        ports = zip(flow.readers, self._other.inputs, strict=False)
        inputs = {name: Pair(port.name, axes.inverse(port.perm or ())) for name, port in ports}
        pairs = pairing.pairs((flow, self._flow), (want, got), inputs)
        for name, pair in pairs.items():
            array = got[pair.other].transpose(pair.perm)
            is_reshaped = array.shape != want[name].shape and array.size == want[name].size
            if pair.may_reshape and is_reshaped:
                self._shapes[name] = array.shape, want[name].shape
        results = self._results([got[name] for name in self._outputs], got, pairs)
        return {name: pairs[name] for name in self._trusted(flow, pairs, results, want)}

    def _trusted(
        self, flow: Dataflow, pairs: dict[str, Pair], got: Results, want: Tensors
    ) -> list[str]:
        """Drop pairs that differ without effect as mispaired, unless saturation hides it."""
        comparator, known = self._comparator.for_tracing(list(pairs)), self._comparator.analysis
        compared = {item.name: item for item in reversed(comparator.results(got, want))}
        doubtful = flow.harmless(compared, comparator.noise)
        for name, operator in known.probes.items():
            if name in pairs and compared[name].problem:
                after = [pairs[name].other, *self._flow.readers[pairs[name].other]]
                readers = (self._flow.steps[y] for x in after for y in self._flow.readers[x])
                if any(step.origin.operator == operator for step in readers):
                    doubtful.discard(name)
                elif not any(compared[output.name].problem for output in known.outputs):
                    doubtful.add(name)
        at_ops = {name for op in known.unstable_ops for name in op.tensors}
        doubtful |= at_ops & set(self._shapes)  # a replay needs them at every size
        return [name for name in pairs if name not in doubtful]
