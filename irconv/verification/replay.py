"""Compares across ties, rounding flips and random draws, with no wider tolerance.

Two right models can part at such a fork, and all that follows then differs. So the reference runs
again, and at each fork it goes on from the built model's tensor, not from its own. Its own is still
computed and compared. Each stretch between forks is thus checked from equal values.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core.names import Namespace
from irconv.verification import measures
from irconv.verification.built import Results, Subject
from irconv.verification.judge import Judge, retyped
from irconv.verification.reference import Reference, Tensors
from irconv.verification.result import Comparison, Undecided
from irconv.verification.survey import STEPS, Fork
from irconv.verification.trials import Trial
from irconv.verification.values import Feed
from irconv.verification.workers import ChildError

MOST_CROSSINGS = 0.05  # the share of values that may lie within rounding of a threshold

_METHODS = {
    "choice": "operators that choose or round read the built model's operands",
    "quantiser": (
        "quantisers read the built model's operands and pass on its results, of which "
        f"{measures.MOST_FLIPS:.1%} may be one step off"
    ),
    "random": (
        "random operators pass on the built model's draws, compared by shape and dtype, and from "
        f"{measures.FEWEST_DRAWS} draws on by mean and variance"
    ),
}


def method(forks: Sequence[Fork]) -> str:
    parts = [text for sort, text in _METHODS.items() if any(fork.sort == sort for fork in forks)]
    return f"replay: in the reference, {'; '.join(parts)}; all else is held to the tolerance"


class Replay:
    def __init__(
        self, reference: Reference, built: Subject, judge: Judge, path: Path, inputs: Sequence[str]
    ) -> None:
        self._reference, self._built, self._judge = reference, built, judge
        self._path, self._inputs, self._forks = path, inputs, judge.survey.forks
        self._handed: dict[str, str] = {}  # the new input that stands for each tensor
        self._twins: dict[str, str] = {}  # a step's result, had it read the reference's operands
        self._feeds: list[Tensors] = []  # of each trial, with what was handed over

    def compare(self, trials: Sequence[Trial]) -> list[list[Comparison]]:
        """Raises ChildError if the built model fails."""
        for fork in self._forks:
            is_lost = fork.sort == "random" and not self._built.holds(fork.first_result)
            if is_lost or fork.sort == "nested random":
                raise Undecided(
                    f"The outputs differ, but the random numbers of {fork.operator} "
                    f"{fork.first_result!r} cannot be read from the built model to tell why.\n"
                    "Give --data under which they have no effect, or use --no-verify."
                )
        at_forks = [name for fork in self._forks for name in (*fork.operands, *fork.results)]
        names = list(dict.fromkeys(filter(self._built.holds, at_forks)))
        self._built.load([*self._judge.survey.probes, *names])
        dtypes = self._dtypes(names, trials[0])
        self._load(dtypes)
        return [self._compare(trial, dtypes) for trial in trials]

    def run_again(self, index: int, inputs: Feed) -> Tensors:
        """After `compare`: the reference on other inputs, with what that trial handed over."""
        return self._reference.run(
            self._feeds[index] | dict(zip(self._inputs, inputs, strict=True))
        )

    def _dtypes(self, names: list[str], trial: Trial) -> dict[str, np.dtype]:
        """The source states no inner types, so a run tells them."""
        self._load_edited(ir.load(self._path), names)
        tensors = self._run(dict(zip(self._inputs, trial.feed, strict=True)))
        return {n: tensors[n].dtype for n in names if isinstance(tensors[n], np.ndarray)}

    def _load(self, dtypes: dict[str, np.dtype]) -> None:
        model = ir.load(self._path)
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        taken, stand_ins = Namespace(values), {}
        for name, dtype in dtypes.items():
            self._handed[name] = taken.claim(f"{name}_built")
            element = ir.TensorType(ir.DataType.from_numpy(dtype))
            stand_ins[name] = ir.Value(name=self._handed[name], type=element)
            graph.inputs.append(stand_ins[name])
        for fork in self._forks:
            node = values[fork.first_result].producer()
            assert node is not None
            if fork.operator in STEPS:
                twin = ir.Node(node.domain, node.op_type, node.inputs, node.attributes)
                twin.outputs[0].name = self._twins[fork.first_result] = taken.claim("twin")
                graph.insert_after(node, twin)
            for index, value in enumerate(node.inputs):
                if value and value.name in fork.operands and value.name in stand_ins:
                    node.replace_input_with(index, stand_ins[value.name])
            for name in filter(stand_ins.__contains__, fork.results):
                for reader, index in list(values[name].uses()):
                    reader.replace_input_with(index, stand_ins[name])
        self._load_edited(model, [*dtypes, *self._twins, *self._twins.values()])

    def _load_edited(self, model: ir.Model, names: list[str]) -> None:
        """The file lies beside the reference's, whose weights it shares."""
        graph, path = model.graph, self._path.with_name("replay.onnx")
        names = [*self._judge.survey.names, *names]
        wanted = set(names) - {value.name for value in graph.outputs}
        graph.outputs.extend(v for node in graph for v in node.outputs if v.name in wanted)
        ir.save(model, path)
        self._reference.load(path, names)

    def _run(self, feed: Tensors) -> Tensors:
        try:
            return self._reference.run(feed)
        except ChildError as error:
            raise Diverged(str(error)) from error

    def _compare(self, trial: Trial, dtypes: dict[str, np.dtype]) -> list[Comparison]:
        got = self._built.run(trial.feed)
        feed = dict(zip(self._inputs, trial.feed, strict=True))
        for name, dtype in dtypes.items():
            feed[self._handed[name]] = np.asarray(got.inner[name], dtype, order="C")
        self._feeds.append(feed)
        want = self._run(feed)
        found: dict[str, Comparison] = {}
        for fork in self._forks:  # in the graph's order, so the first problem is the cause
            for item in self._at_fork(fork, got, want):
                if item.problem or item.name not in found:
                    found[item.name] = item
            # A result that was handed over is judged once. From here on it must be itself.
            want |= {name: feed[self._handed[name]] for name in fork.results if name in dtypes}
        return [*found.values(), *self._judge.results(got, want)]

    def _at_fork(self, fork: Fork, got: Results, want: Tensors) -> list[Comparison]:
        found = [
            self._judge.inner(name, f"input of {fork.operator}", got.inner[name], want[name])
            for name in fork.operands
            if name in self._handed
        ]
        role = f"result of {fork.operator}"
        measure = measures.rounding if fork.sort == "quantiser" else measures.distribution
        for name in filter(self._handed.__contains__, fork.results):
            problem = measure(retyped(got.inner[name], want[name]), want[name])
            found.append(Comparison(name, role, problem=problem))
        twin = self._twins.get(fork.first_result)
        if twin and (problem := _too_many_crossings(want[fork.first_result], want[twin])):
            found.append(Comparison(fork.first_result, role, problem=problem))
        return found


class Diverged(Exception):
    """The reference cannot go on from the built model's tensors, so the first mismatch stands."""


def _too_many_crossings(handed: np.ndarray, own: np.ndarray) -> str | None:
    """A tiny error that is systematic, such as 1e-9 for 0 before `> 0`, is no near tie."""
    if problem := measures.form(handed, own):
        return problem
    count = np.count_nonzero((handed != own) & (own == own))
    if count <= max(2, MOST_CROSSINGS * own.size):
        return None
    return f"{count} of {own.size} values differ, too many to be near ties"
