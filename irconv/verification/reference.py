"""The source as the checks see it: its graph, its framework, and the trials chosen for it."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, work_limits
from irconv.core.constraints import Constraints
from irconv.core.errors import UnsupportedError
from irconv.core.files.user_data import Data
from irconv.core.interfaces.source import Source
from irconv.passes.enter.lift import lift
from irconv.verification import graph_files
from irconv.verification.analysis import analyse
from irconv.verification.graph_runtime import GraphRuntime, Program, Tensors
from irconv.verification.inputs import boundaries, cost, data, decoders, roles
from irconv.verification.inputs.decoding_steps import DecodingSteps
from irconv.verification.inputs.search import Run, Search
from irconv.verification.inputs.stress import LARGE, StressTester
from irconv.verification.inputs.trials import Trial, TrialSet, has_new_nonfinite, is_empty
from irconv.verification.inputs.values import Feed
from irconv.verification.result import Inconclusive
from irconv.verification.runner import OwnGraph
from irconv.verification.workers import ChildError, first_line

HARD_RUN_SECONDS = 20  # the extra time for a hard trial, on which a loop may never end
FEW_NODES = 300  # inferring the shapes of so many takes next to no time


class InputsRejected(ChildError):
    """The source's own code raised an error on some inputs."""


class PortsUnreachable(Exception):
    """The framework cannot run the source between these inputs and outputs."""


class Framework:
    """Runs the source in this process, where the front end has already loaded it."""

    def __init__(self, source: Source, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.source, self.name = source, str(source.framework)
        self._inputs, self._outputs = inputs, list(dict.fromkeys(outputs))

    def run(self, feed: Feed) -> Tensors:
        copies = {name: array.copy() for name, array in zip(self._inputs, feed, strict=True)}
        try:
            with np.errstate(all="ignore"):
                results = self.source.run(copies, self._outputs)
        except Exception as error:
            cause = first_line(error)[:200]
            raise InputsRejected(f"{self.name} raises {type(error).__name__}: {cause}") from error
        if results is None:
            raise PortsUnreachable
        return dict(zip(self._outputs, map(np.asarray, results), strict=True))


class Reference:
    """Holds a saved copy of the tidy model, since the build goes on to change the original."""

    def __init__(
        self,
        model: ir.Model,
        source: Source | None,
        runtime: GraphRuntime,
        given: Data | None = None,
        changed_by: str | None = None,
        file: str = "reference.onnx",
    ) -> None:
        self.inputs, self.analysis = roles.describe(model), analyse(model.graph)
        self.outputs = [output.name for output in self.analysis.outputs]
        self.framework: Framework | None = None
        self.changed_by = changed_by  # a flag with which the graph is meant to differ
        self.uncut: Source | None = None  # set if the framework cannot run the graph as it stands
        if source is not None and source.framework and changed_by:
            self.uncut = source
        elif source is not None and source.framework:
            self.framework = Framework(source, [item.name for item in self.inputs], self.outputs)
        stated = Constraints.of(model)
        self.constraints = Constraints(list(stated.required), list(stated.branches))
        self.data = data.read(given, self.inputs, self.constraints) if given else None
        self.decoder = decoders.find(model, self.inputs)
        self.boundaries = found = boundaries.find(model.graph)
        self._layers = None if given else cost.layers(model.graph, self.inputs)
        watched = [] if given else [*found.thresholds, *found.conditions, *(self._layers or ())]
        self.runtime, self.path = runtime, runtime.save(model, file, self.analysis.names)
        self.program = Program(self.path, self.analysis.names, watched)
        self._answers: dict[Trial, Tensors | InputsRejected] = {}
        self._other: OwnGraph | None = None

    def search(self) -> None:
        """Choose the inputs by the graph alone. Unlike the framework, this may run in a thread."""
        try:
            self._search(self._run)
        except Inconclusive as error:
            if self.framework is None:
                raise
            where = f"In the graph imported from {self.framework.name}"
            raise Inconclusive(f"{where}: {error}") from error

    def _search(self, run: Run) -> None:
        self.runtime.load(self.program)
        start, search = time.monotonic(), Search(run, self.inputs, self.analysis, self.constraints)
        self._stress: StressTester | None = None
        steps = self._decode(run)
        if steps.runs and not self.data:
            self.trial_set = steps
            return
        self.trial_set = search.with_data(*self.data) if self.data else search.without_data()
        seconds = HARD_RUN_SECONDS + 10 * (time.monotonic() - start)
        hard = functools.partial(self._run, seconds=seconds)
        self._stress = StressTester(hard, self.inputs, self.analysis, self.trial_set)
        self._add_hard_trials()
        self.trial_set.runs += steps.runs
        self.trial_set.refused += steps.refused

    def _decode(self, run: Run) -> TrialSet:
        """A decoder's steps. They replace made-up inputs, which would not fit each other."""
        if self.decoder is None:
            return TrialSet([], {}, None)
        steps = DecodingSteps(run, self.decoder, self.constraints)
        steps.add_sequences()
        if runs := steps.trials.runs:
            price = cost.Cost(self.inputs, self._layers, steps.trials.sizes, runs[0].stats)
            steps.add_lengths(self.boundaries.lengths, price)
        return steps.trials

    def _add_hard_trials(self) -> None:
        if self._stress is None:
            return
        known = self.trial_set
        price = cost.Cost(self.inputs, self._layers, known.sizes, known.runs[0].stats)
        self._stress.add_sizes(self.boundaries, self.constraints, price, self._other is not None)
        scale = LARGE[-1] if self._other else LARGE[1] if self.framework else 0
        self._stress.add_values(self.boundaries, scale)

    def add_trials_for(self, other: OwnGraph) -> None:
        """Add the inputs that a second model's graph calls for."""
        found = boundaries.find(other.model.graph, other.inputs)
        self.boundaries, self._other = boundaries.joined(self.boundaries, found), other
        self._add_hard_trials()

    def trials(self) -> list[Trial]:
        """The trials on which the source works. The first is an ordinary one."""
        if self.framework is not None:
            try:
                self._restrict_to_framework(self.framework)
            except PortsUnreachable:
                self.uncut, self.framework = self.framework.source, None
        return list(filter(self._is_usable, self.trial_set.runs))

    def _restrict_to_framework(self, framework: Framework) -> None:
        """Search again with the framework, if it rejects inputs that the graph accepts."""

        def run(feed: Feed) -> Trial:
            if isinstance(answer := self._answer(trial := self._run(feed)), InputsRejected):
                raise answer
            return trial

        ordinary = (trial for trial in self.trial_set.runs if not trial.is_hard)
        if any(isinstance(self._answer(trial), InputsRejected) for trial in ordinary):
            try:
                self._search(run)
            except Inconclusive as error:
                unchecked = f"The import is not checked against {framework.name}."
                raise Inconclusive(f"{unchecked} {error}") from error

    def _answer(self, trial: Trial) -> Tensors | InputsRejected:
        assert self.framework is not None
        if trial not in self._answers:
            try:
                self._answers[trial] = self.framework.run(trial.feed)
            except InputsRejected as error:
                self._answers[trial] = error.with_traceback(None)
        return self._answers[trial]

    def in_framework(self, trial: Trial) -> Tensors:
        """The framework's outputs for one of `trials`."""
        answer = self._answer(trial)
        assert not isinstance(answer, InputsRejected)
        return answer

    def _is_usable(self, trial: Trial) -> bool:
        if trial.is_hard and self._other and not all(map(_fits, trial.feed, self._other.inputs)):
            return False
        if self.framework is not None and isinstance(self._answer(trial), InputsRejected):
            return False
        return len(self.undefined_outputs(trial)) < len(set(self.outputs))

    def undefined_outputs(self, trial: Trial) -> set[str]:
        """The outputs that a hard trial makes non-finite or empty. They are not compared."""
        if not trial.is_hard:
            return set()
        own = trial.expected if self.framework is None else self._answers.get(trial, trial.expected)
        assert not isinstance(own, InputsRejected)
        emptied = {x for x in self.outputs if is_empty(own[x]) and not is_empty(trial.usual[x])}
        found = {name for name in self.outputs if has_new_nonfinite(own, trial.usual, [name])}
        return found | emptied if trial.purpose.category == "edge" else found

    def _run(self, feed: Feed, seconds: float = math.inf) -> Trial:
        return Trial(feed, *self.runtime.measure(self.program, self.named(feed), seconds))

    def named(self, feed: Feed) -> Tensors:
        return {item.name: array for item, array in zip(self.inputs, feed, strict=True)}

    def shapes(self, feed: Feed) -> dict[str, list[int]]:
        return {item.label: list(x.shape) for item, x in zip(self.inputs, feed, strict=True)}

    def describe_shapes(self, feed: Feed) -> str:
        """A text such as `x (2, 3), mask (2,)`."""
        return ", ".join(f"{name} {tuple(shape)}" for name, shape in self.shapes(feed).items())

    def graph(self) -> ir.Model:
        """Load a fresh copy of the model. Its weights last as long as the saved file."""
        model = graph_files.load(self.path)
        while len(model.graph.outputs) > len(self.outputs):
            model.graph.outputs.pop()
        Constraints(list(self.constraints.required), list(self.constraints.branches)).attach(model)
        return model

    def tensors(self, feed: Feed, names: Iterable[str]) -> Tensors:
        """Run the graph for its outputs and these inner tensors."""
        return self.tensors_of_each([feed], names)[0]

    def tensors_of_each(self, feeds: Iterable[Feed], names: Iterable[str]) -> list[Tensors]:
        program = Program(self.path, [*self.analysis.names, *names])
        try:
            return [self.runtime.run(program, self.named(feed)) for feed in feeds]
        except ChildError as error:
            raise Inconclusive(f"The source cannot give its inner tensors: {error}") from error


def check_size(model: ir.Model) -> None:
    """Refuse a tidy model that is too large to run. Only a small graph's inner tensors count."""
    if len(model.graph) <= FEW_NODES:
        with contextlib.suppress(UnsupportedError):
            model = lift(model.clone(), strict=False)
    work_limits.check_input_size(model)


def _fits(array: np.ndarray, port: ir.Value) -> bool:
    """Whether the values fit a second model's input, which may be a narrower integer."""
    if not dtypes.is_integer(array.dtype) or port.dtype is None or not port.dtype.is_integer():
        return True
    return bool(np.array_equal(array.astype(port.dtype.numpy()), array))
