"""Compares across ties, rounding flips and random draws, without a wider tolerance.

Two correct models can differ at such an operator, and then everything after it differs. So the
reference runs again, and at each one it continues from the built model's tensor (teacher forcing).
Its own tensor is still compared. Each stretch in between is thus checked from equal values.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.names import Namespace
from irconv.verification import graph_files, metrics
from irconv.verification.analysis import STEPS, UnstableOp
from irconv.verification.comparator import Comparator, in_dtype_of, with_problem
from irconv.verification.graph_runtime import Program, Tensors
from irconv.verification.inputs.trials import Trial
from irconv.verification.reference import Reference
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.rounding import Rounding
from irconv.verification.runner import Results, Runner
from irconv.verification.workers import ChildError

MOST_CROSSINGS = 0.05  # the share of values that may lie within rounding of a threshold

_METHODS = {
    "choice": "operators that choose or round read the built model's operands",
    "quantiser": (
        "quantisers read the built model's operands and pass on its results, of which "
        f"{metrics.MOST_FLIPS:.1%} may be one step off"
    ),
    "random": (
        "random operators pass on the built model's draws, compared by shape, dtype, mean and "
        "spread"
    ),
}


def method(unstable_ops: Sequence[UnstableOp]) -> str:
    """Describe the replay for the report."""
    present = {op.category for op in unstable_ops}
    parts = [text for category, text in _METHODS.items() if category in present]
    return f"replay: in the reference, {'; '.join(parts)}; all else is held to the tolerance"


class Replay:
    def __init__(self, reference: Reference, runner: Runner, comparator: Comparator) -> None:
        self._reference, self._runner, self._comparator = reference, runner, comparator
        self._unstable_ops = comparator.analysis.unstable_ops
        self._forced: dict[str, str] = {}  # the new input that stands for each tensor
        self._twins: dict[str, str] = {}  # each step operator's result without forcing
        self._program: Program | None = None

    def compare(self, trial: Trial) -> list[Comparison]:
        """Compare one trial with forcing. Raises `ChildError` if the runner fails."""
        if self._program is None:
            self._program = self._prepare(trial)
            coarseness = self._comparator.coarseness
            self._rounding = Rounding(self._reference, self._program.path, coarseness)
        got = self._runner.run(trial.feed)
        forced = {
            self._forced[name]: np.asarray(got.inner[name], dtype, order="C")
            for name, dtype in self._dtypes.items()
        }
        self._last = trial, forced
        want = self._run()
        found: dict[str, Comparison] = {}
        for op in self._unstable_ops:  # in the graph's order, so the first problem is the cause
            for item in self._compare_at(op, trial, got, want):
                if item.problem or item.name not in found:
                    found[item.name] = item
            # A forced result is compared once. After that, it is its own expected value.
            want |= {x: forced[self._forced[x]] for x in op.results if x in self._dtypes}
        items = [*found.values(), *self._comparator.on(trial).results(got, want)]
        if self._comparator.tolerance is None:
            items = self._rounding.with_half_noise(trial, items, forced)
        return items

    def _run(self) -> Tensors:
        assert self._program is not None
        trial, forced = self._last
        feed = self._reference.named(trial.feed) | forced
        try:
            return self._reference.runtime.run(self._program, feed)
        except ChildError as error:
            raise Diverged(str(error)) from error

    def _drawn(self, name: str) -> np.ndarray:
        return self._run()[name]

    def unexplained(self, faults: list[Comparison]) -> list[Comparison]:
        """The mismatches of the last `compare` that rounding does not explain."""
        trial, forced = self._last
        return self._rounding.unexplained(trial, faults, forced)

    def _prepare(self, trial: Trial) -> Program:
        for op in self._unstable_ops:
            is_lost = op.category == "random" and not self._runner.has_tensor(op.first_result)
            if is_lost or op.category == "nested random":
                raise Inconclusive(
                    f"The outputs differ, but the random numbers of {op.operator} "
                    f"{op.first_result!r} cannot be read from the built model to tell why.\n"
                    "Give --data under which they have no effect."
                )
        at_ops = [name for op in self._unstable_ops for name in op.tensors]
        names = list(dict.fromkeys(filter(self._runner.has_tensor, at_ops)))
        self._runner.load([*self._comparator.analysis.probes, *names])
        tensors = self._reference.tensors(trial.feed, names)  # the source states no inner types
        self._dtypes = {n: tensors[n].dtype for n in names if isinstance(tensors[n], np.ndarray)}
        return self._edited(self._dtypes)

    def _edited(self, dtypes: dict[str, np.dtype]) -> Program:
        """Save the graph with an input for each forced tensor. It shares the saved weights."""
        model = graph_files.load(self._reference.path)
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        taken, stand_ins = Namespace(values), {}
        for name, dtype in dtypes.items():
            self._forced[name] = taken.claim(f"{name}_built")
            element = ir.TensorType(ir.DataType.from_numpy(dtype))
            stand_ins[name] = ir.Value(name=self._forced[name], type=element)
            graph.inputs.append(stand_ins[name])
        for op in self._unstable_ops:
            node = values[op.first_result].producer()
            assert node is not None
            if op.operator in STEPS:
                twin = ir.Node(node.domain, node.op_type, node.inputs, node.attributes)
                twin.outputs[0].name = self._twins[op.first_result] = taken.claim("twin")
                graph.insert_after(node, twin)
            for index, value in enumerate(node.inputs):
                if value and value.name in op.operands and value.name in stand_ins:
                    node.replace_input_with(index, stand_ins[value.name])
            for name in filter(stand_ins.__contains__, op.results):
                for reader, index in list(values[name].uses()):
                    reader.replace_input_with(index, stand_ins[name])
        ir.save(model, path := self._reference.path.with_name("replay.onnx"))
        twins = [*self._twins, *self._twins.values()]
        return Program(path, [*self._comparator.analysis.names, *dtypes, *twins])

    def _compare_at(
        self, op: UnstableOp, trial: Trial, got: Results, want: Tensors
    ) -> list[Comparison]:
        comparator, role = self._comparator.on(trial), f"input of {op.operator}"
        operands = filter(self._forced.__contains__, op.operands)
        found = [comparator.inner(name, role, got.inner[name], want[name]) for name in operands]
        # Hard inputs hold many equal values, which all round the other way together.
        role, most = f"result of {op.operator}", 1 if trial.is_hard else metrics.MOST_FLIPS
        for name in filter(self._forced.__contains__, op.results):
            pair = in_dtype_of(got.inner[name], want[name]), want[name]
            is_rounded = op.category == "quantiser"
            problem = metrics.rounding(*pair, most) if is_rounded else metrics.distribution(*pair)
            if not (is_rounded or problem) and want[name].size < metrics.FEWEST_DRAWS:
                draw = functools.partial(self._drawn, name)
                problem = metrics.sample_problem(pair[0], draw, dtypes.TOLERANCE)
            found.append(with_problem(name, role, problem, *pair))
        name = op.first_result
        twin = None if trial.is_hard else self._twins.get(name)
        if twin and (problem := _too_many_crossings(want[name], want[twin])):
            found.append(with_problem(name, role, problem, want[name], want[twin]))
        return found


class Diverged(Exception):
    """The reference cannot continue from the built model's tensors, so the mismatch stands."""


def _too_many_crossings(forced: np.ndarray, own: np.ndarray) -> str | None:
    """A tiny error that is systematic, such as 1e-9 for 0 before `> 0`, is no near tie."""
    if problem := metrics.type_problem(forced, own):
        return problem
    count = np.count_nonzero((forced != own) & (own == own))
    if count <= max(2, MOST_CROSSINGS * own.size):
        return None
    return f"{count} of {own.size} values differ, too many to be near ties"
