"""Compares across ties, rounding flips and random draws, with no wider tolerance.

Two right models can part at such a fork, and all that follows then differs. So the reference runs
again, and at each fork it goes on from the built model's tensor, not from its own. Its own is still
computed and compared. Each stretch between forks is thus checked from equal values.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core.names import Namespace
from irconv.verification import draws, measures
from irconv.verification.baseline import Baseline
from irconv.verification.comparator import Judge, retyped
from irconv.verification.inputs.trials import Trial
from irconv.verification.reference import Program, Tensors
from irconv.verification.result import Comparison, Undecided
from irconv.verification.rounding import Rounding
from irconv.verification.runner import Results, Runner
from irconv.verification.survey import STEPS, Fork
from irconv.verification.workers import ChildError

MOST_CROSSINGS = 0.05  # the share of values that may lie within rounding of a threshold

_METHODS = {
    "choice": "operators that choose or round read the built model's operands",
    "quantiser": (
        "quantisers read the built model's operands and pass on its results, of which "
        f"{measures.MOST_FLIPS:.1%} may be one step off"
    ),
    "random": (
        "random operators pass on the built model's draws, compared by shape, dtype, mean and "
        "spread"
    ),
}


def method(forks: Sequence[Fork]) -> str:
    parts = [text for sort, text in _METHODS.items() if any(fork.sort == sort for fork in forks)]
    return f"replay: in the reference, {'; '.join(parts)}; all else is held to the tolerance"


class Replay:
    def __init__(self, baseline: Baseline, runner: Runner, judge: Judge) -> None:
        self._baseline, self._runner, self._judge = baseline, runner, judge
        self._forks = judge.survey.forks
        self._handed: dict[str, str] = {}  # the new input that stands for each tensor
        self._twins: dict[str, str] = {}  # a step's result, had it read the reference's operands
        self._program: Program | None = None

    def compare(self, trial: Trial) -> list[Comparison]:
        """Raises ChildError if the runner fails."""
        if self._program is None:
            self._program = self._prepare(trial)
            self._rounding = Rounding(self._baseline, self._program.path)
        got = self._runner.run(trial.feed)
        handed = {
            self._handed[name]: np.asarray(got.inner[name], dtype, order="C")
            for name, dtype in self._dtypes.items()
        }
        self._last = trial, handed
        want = self._run()
        found: dict[str, Comparison] = {}
        for fork in self._forks:  # in the graph's order, so the first problem is the cause
            for item in self._at_fork(fork, trial, got, want):
                if item.problem or item.name not in found:
                    found[item.name] = item
            # A result that was handed over is judged once. From here on it must be itself.
            want |= {x: handed[self._handed[x]] for x in fork.results if x in self._dtypes}
        return [*found.values(), *self._judge.on(trial).results(got, want)]

    def _run(self) -> Tensors:
        assert self._program is not None
        trial, handed = self._last
        try:
            return self._baseline.runtime.run(
                self._program, self._baseline.named(trial.feed) | handed
            )
        except ChildError as error:
            raise Diverged(str(error)) from error

    def _drawn(self, name: str) -> np.ndarray:
        return self._run()[name]

    def unexplained(self, faults: list[Comparison]) -> list[Comparison]:
        """Of the faults that the last `compare` found, those that rounding does not explain."""
        trial, handed = self._last
        return self._rounding.unexplained(trial, faults, handed)

    def _prepare(self, trial: Trial) -> Program:
        for fork in self._forks:
            is_lost = fork.sort == "random" and not self._runner.holds(fork.first_result)
            if is_lost or fork.sort == "nested random":
                raise Undecided(
                    f"The outputs differ, but the random numbers of {fork.operator} "
                    f"{fork.first_result!r} cannot be read from the built model to tell why.\n"
                    "Give --data under which they have no effect, or use --no-verify."
                )
        at_forks = [name for fork in self._forks for name in (*fork.operands, *fork.results)]
        names = list(dict.fromkeys(filter(self._runner.holds, at_forks)))
        self._runner.load([*self._judge.survey.probes, *names])
        tensors = self._baseline.tensors(trial.feed, names)  # the source states no inner types
        self._dtypes = {n: tensors[n].dtype for n in names if isinstance(tensors[n], np.ndarray)}
        return self._edited(self._dtypes)

    def _edited(self, dtypes: dict[str, np.dtype]) -> Program:
        """Its file lies beside the reference's, whose weights it shares."""
        model = ir.load(self._baseline.path)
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
        ir.save(model, path := self._baseline.path.with_name("replay.onnx"))
        return Program(
            path, [*self._judge.survey.names, *dtypes, *self._twins, *self._twins.values()]
        )

    def _at_fork(self, fork: Fork, trial: Trial, got: Results, want: Tensors) -> list[Comparison]:
        found = [
            self._judge.on(trial).inner(
                name, f"input of {fork.operator}", got.inner[name], want[name]
            )
            for name in fork.operands
            if name in self._handed
        ]
        # Hard inputs hold many equal values, which all tip together.
        role, most = f"result of {fork.operator}", 1 if trial.is_hard else measures.MOST_FLIPS
        for name in filter(self._handed.__contains__, fork.results):
            pair = retyped(got.inner[name], want[name]), want[name]
            is_rounded = fork.sort == "quantiser"
            problem = measures.rounding(*pair, most) if is_rounded else measures.distribution(*pair)
            if not (is_rounded or problem) and want[name].size < measures.FEWEST_DRAWS:
                problem = draws.problem(
                    pair[0], functools.partial(self._drawn, name), measures.TOLERANCE
                )
            found.append(Comparison(name, role, problem=problem))
        twin = None if trial.is_hard else self._twins.get(fork.first_result)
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
