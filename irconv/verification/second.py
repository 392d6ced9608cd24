"""A second model, of any format, in the place of a build's files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.ports import Port
from irconv.core.source import Source
from irconv.verification import pairing, reference
from irconv.verification.built import Results, arranged, restored
from irconv.verification.flow import Flow
from irconv.verification.judge import Judge, retyped
from irconv.verification.original import Original
from irconv.verification.pairing import Pair
from irconv.verification.reference import Reference, Tensors
from irconv.verification.result import Undecided
from irconv.verification.survey import survey
from irconv.verification.trials import Trial
from irconv.verification.values import Feed
from irconv.verification.workers import ChildError, ChildTimedOut


@dataclass(frozen=True)
class Other:
    model: ir.Model  # tidy
    source: Source
    inputs: Sequence[Port]  # its own, each with the source's name and in the source's order
    outputs: Sequence[Port]


class Second:
    """Its outputs come from its own framework, if that can run it, and all else from its graph."""

    noun = label = "other model"
    is_guessed = True

    def __init__(
        self,
        other: Other,
        runner: Reference,
        path: Path,
        judge: Judge,
        sample: Callable[[], tuple[Flow, Feed, Tensors]],
    ) -> None:
        """`sample` gives the source's graph, one set of inputs, and every tensor that they make."""
        self.notes: list[str] = []
        self._other, self._runner, self._path = other, runner, path
        self._judge, self._sample = judge, sample
        self._outputs = [port.name for port in other.outputs]
        self._pairs: dict[str, Pair] | None = None
        self._shapes: dict[str, tuple[tuple[int, ...], ...]] = {}  # from and to, where they differ
        self._like: Tensors = {}  # an empty array of each output's dtype in the source
        self._flow = Flow(other.model)
        self._own_judge = Judge(survey(other.model.graph), judge.tolerance)
        runner.prepare(other.model)
        reference.save(other.model, path, ())

    def holds(self, name: str) -> bool:
        return name in (self._pairs or ())

    def counterpart(self, name: str) -> str | None:
        """The node here that makes the source's tensor."""
        found = {port.source_name: port.name for port in self._other.outputs}.get(name)
        found = found or (self._pairs[name].other if self._pairs and self.holds(name) else None)
        return str(self._flow.steps[found].origin) if found in self._flow.steps else None

    def load(self, inner: Iterable[str]) -> None:
        if self._pairs is None:
            self._pairs = self._pair()
        self._watched = {name: self._pairs[name] for name in inner if name in self._pairs}
        self._load(pair.other for pair in self._watched.values())

    def run(self, feed: Feed) -> Results:
        given = self._feed(feed)
        tensors = self._runner.run(given)
        outputs = self._in_its_framework(given, tensors) or [tensors[x] for x in self._outputs]
        return self._results(outputs, tensors, self._watched)

    def _load(self, names: Iterable[str]) -> None:
        try:
            self._runner.load(self._path, [*self._outputs, *names], inner=True)
        except Undecided as error:
            raise ChildError(str(error.__cause__)) from error

    def _feed(self, feed: Feed) -> Tensors:
        return {
            port.name: arranged(array, port.perm).astype(port.dtype, copy=False)
            for array, port in zip(feed, self._other.inputs, strict=True)
        }

    def _in_its_framework(self, feed: Tensors, imported: Tensors) -> list[np.ndarray] | None:
        source = self._other.source
        if source.framework is None:
            return None
        if self._own_judge.survey.forks:  # a replay needs outputs that fit the inner tensors
            self._check_import(feed, imported)
            return None
        try:
            results = source.run({name: x.copy() for name, x in feed.items()}, self._outputs)
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")[:200]
            raise ChildError(f"{type(error).__name__}: {cause}") from error
        note = f"{source.framework} cannot run the other model between these ports: its import ran."
        self.notes += [note] * (results is None and note not in self.notes)
        return results and [np.asarray(array) for array in results]

    def _check_import(self, feed: Tensors, imported: Tensors) -> None:
        original = Original(self._other.source, list(feed), self._own_judge)
        ran = original.run([Trial(list(feed.values()), imported)])
        for item in original.compare([imported])[0] if ran else ():
            if item.problem:
                raise Undecided(
                    f"The other model's import differs from {self._other.source.framework} in "
                    f"{item.name!r}, so it cannot stand for it: {item.problem}."
                )
        notes = (f"Of the other model: {note}" for note in original.notes)
        self.notes += [note for note in notes if note not in self.notes]

    def _results(self, outputs: Sequence[Any], tensors: Tensors, pairs: dict[str, Pair]) -> Results:
        inner = {}
        for name, pair in pairs.items():
            array = restored(tensors[pair.other], axes.inverse(pair.perm))
            before, after = self._shapes.get(name, (array.shape, array.shape))
            if array.shape == before:  # a reshape is known only for the sizes of the sample
                inner[name] = array.reshape(after)
        ports = zip(outputs, self._other.outputs, strict=True)
        return Results(
            [retyped(restored(y, p.perm), self._like.get(p.source_name)) for y, p in ports], inner
        )

    def _pair(self) -> dict[str, Pair]:
        flow, feed, want = self._sample()
        self._load(self._flow.steps)
        try:
            got = self._runner.run(self._feed(feed))
        except ChildTimedOut:
            raise
        except ChildError:  # the runs that follow report it
            return {}
        for port in self._other.outputs:
            if isinstance(array := want[port.source_name], np.ndarray):
                self._like[port.source_name] = np.empty(0, array.dtype)
        inputs = {
            name: Pair(port.name, axes.inverse(port.perm or ()))
            for name, port in zip(flow.readers, self._other.inputs, strict=False)
        }
        pairs = pairing.pairs((flow, self._flow), (want, got), inputs)
        for name, pair in pairs.items():
            array = got[pair.other].transpose(pair.perm)
            is_reshaped = array.shape != want[name].shape and array.size == want[name].size
            if pair.may_reshape and is_reshaped:
                self._shapes[name] = array.shape, want[name].shape
        results = self._results([got[name] for name in self._outputs], got, pairs)
        return {name: pairs[name] for name in self._trusted(flow, pairs, results, want)}

    def _trusted(
        self, flow: Flow, pairs: dict[str, Pair], got: Results, want: Tensors
    ) -> list[str]:
        """A pair that differs to no effect is a wrong one, unless saturation hides the effect."""
        judge, known = self._judge.of_all(list(pairs)), self._judge.survey
        compared = {item.name: item for item in reversed(judge.results(got, want))}
        doubtful = flow.healed(compared, judge.noise)
        for name, operator in known.probes.items():
            if name in pairs and compared[name].problem:
                after = [pairs[name].other, *self._flow.readers[pairs[name].other]]
                readers = (self._flow.steps[y] for x in after for y in self._flow.readers[x])
                if any(step.origin.operator == operator for step in readers):
                    doubtful.discard(name)
                elif not any(compared[output.name].problem for output in known.outputs):
                    doubtful.add(name)
        at_forks = {name for fork in known.forks for name in (*fork.operands, *fork.results)}
        doubtful |= at_forks & set(self._shapes)  # a replay needs them at every size
        return [name for name in pairs if name not in doubtful]
