"""Whether the user's model with its new weights is the source, and words for it if not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from irconv.core.errors import (
    SourceError,
)
from irconv.core.graph import is_float, is_tensor
from irconv.core.interfaces.receiver import Receiver
from irconv.matching import explaining, running, transfer_report
from irconv.matching.advice import Advice
from irconv.matching.calling import Calling
from irconv.matching.filled import FilledModel
from irconv.matching.inner_tensors import Inner
from irconv.matching.matched import Matched
from irconv.matching.result import Difference, TransferReport
from irconv.verification import checks
from irconv.verification.baseline import Baseline
from irconv.verification.checks.imports import runner_takes_what_the_graph_refuses
from irconv.verification.checks.structure import CLOSE_ENOUGH, Unlike
from irconv.verification.comparator import Judge
from irconv.verification.exam import Exam, Failed
from irconv.verification.inputs.trials import Trial
from irconv.verification.result import Undecided, Verification, without_no_verify

MOST_DIFFERENCES, MOST_NAMES = 8, 4
# The user's model was not made from the imported graph, so that graph's gaps are not its own.
_CHECKS = [x for x in checks.CHECKS if x is not runner_takes_what_the_graph_refuses]


@dataclass(kw_only=True)
class Verdict:
    report: TransferReport
    baseline: Baseline
    first: Trial  # at whose sizes the layers were paired
    receiver: Receiver
    calling: Calling
    runtime: running.Runtime
    match: Callable[[Trial], Matched]  # pairs them again at other sizes
    tolerance: float | None
    progress: Callable[[str], object]

    def __post_init__(self) -> None:
        self.advice = Advice(self.receiver.framework)

    def passes(self, matched: Matched, draft: Path) -> bool:
        """Check the weights in `draft`, and fill in the report."""
        report, baseline = self.report, self.baseline
        model = FilledModel(self.receiver, draft, self.calling, matched.user, self.runtime)
        baseline.aim_at(model.graph())
        trials = baseline.trials()
        model.run_all(trials, baseline.outputs)
        judge = Judge(baseline.survey, self.tolerance, model.computes_in_half)
        exam = Exam(baseline, model, judge, Verification("failed"), trials)
        if last := self._errors_of_last_layers(matched):
            exam.compared.update(baseline.survey.probes)
        failure = checks.run(exam, _CHECKS)
        found = exam.report
        report.status, report.message = "failed", without_no_verify(found.message)
        report.max_error, report.tolerance = found.max_error, found.tolerance
        report.references = list(filter(None, (baseline.runtime.name, found.framework)))
        report.input_shapes = [baseline.shapes(trial.feed) for trial in exam.outputs]
        report.notes += found.notes
        epsilons = explaining.other_epsilons(matched, self.advice)
        if failure is None and (problem := self._hidden_fault(matched, last)):
            failure = Failed(problem, "build")
        if epsilons and not judge.is_lenient and (not failure or isinstance(failure, Unlike)):
            report.differences = epsilons
            self._tell("no output shows it beyond the tolerance, but an epsilon is another", True)
        elif failure is not None:
            if failure.at_fault != "import":
                self._explain(matched, failure)
        elif found.status == "inconclusive":
            report.status = "inconclusive"
        else:
            report.status, report.message = "passed", ""
            report.notes += [f"Within the tolerance, {_told(item)}" for item in epsilons]
            report.notes += transfer_report.neutral(matched) + transfer_report.parted(matched)
        return report.status == "passed"

    def _hidden_fault(self, matched: Matched, last: Mapping[str, float]) -> str | None:
        """What equal outputs do not excuse: weights left unset, and an error before a Softmax."""
        filling, needed = matched.filling, matched.read & self.receiver.parameters()
        if filling.clashes or not all(filling.given[name].all() for name in needed):
            return "not all of its weights can be given a value"
        for name, error in last.items():
            if error > (self.report.tolerance or 0):
                return f"the result of {name} is off by {error:.1e}, which the output hides"
        return None

    def _errors_of_last_layers(self, matched: Matched) -> dict[str, float]:
        """By name, of those before a saturating operator that can be compared."""
        if not self.baseline.survey.probes:
            return {}
        partners = matched.pairing.partners
        ends = (x for port in matched.ours if not port.outputs for x in port.parents)
        last = {x: partners[x] for x in ends if x in partners and x.is_stock}
        results = [[layer.outputs[0] for layer in side] for side in (last, last.values())]
        inner = self._inner(matched, self.first, *results)
        errors: dict[str, float] = {}
        for layer, *pair in zip(last, *results, strict=True):
            if pair[0] in inner and (error := inner.error(*pair)) < math.inf:
                errors[layer.name] = max(error, errors.get(layer.name, 0.0))
        return errors

    def _inner(
        self, matched: Matched, trial: Trial, ours: list[ir.Value], theirs: list[ir.Value]
    ) -> Inner:
        feed, by_name = trial.feed, self.baseline.named(trial.feed)
        try:
            tensors = self.runtime.tensors(matched.source, by_name, theirs)
            return Inner(
                tensors | self.runtime.tensors(matched.user, self.calling.feed(feed), ours)
            )
        except Undecided as error:
            self.report.notes.append(f"Inner tensors were not compared: {error}")
            return Inner({})

    def _explain(self, matched: Matched, failure: Failed) -> None:
        self.progress("Finding the difference")
        trial, baseline = failure.trial or self.first, self.baseline
        if trial.shapes != self.first.shapes:
            with contextlib.suppress(SourceError):  # it may not run at that size
                matched = self.match(trial)
        wanted = (
            [y for node in side.model.graph for y in node.outputs if is_tensor(y) and is_float(y)]
            for side in (matched.user, matched.source)
        )
        noise = explaining.HALF_NOISE if baseline.survey.half else explaining.NOISE
        inner = self._inner(matched, trial, *wanted)
        self.report.differences = explaining.explain(
            matched, inner, self.receiver.parameters(), self.advice, noise
        )
        self._tell(failure.problem, isinstance(failure, Unlike))
        if trial.is_hard:
            self.report.message += f"\nThe inputs were chosen for {trial.aim.text}."
        if any(isinstance(size, str) for x in baseline.inputs for size in (x.shape or ())[1:]):
            sizes = ", ".join(
                f"{x} {tuple(shape)}" for x, shape in baseline.shapes(trial.feed).items()
            )
            self.report.message += (
                f"\nThis is at {sizes}. To use one size only, give it with --input."
            )

    def _tell(self, problem: str, is_slight: bool) -> None:
        """`is_slight`: the outputs agree within the tolerance."""
        differences = self.report.differences
        lines = [f"Your model differs from the source, so nothing was written: {problem}."]
        lines += [f"  {_told(x)}" for x in differences[:MOST_DIFFERENCES]]
        if (more := len(differences) - MOST_DIFFERENCES) > 0:
            lines.append(f"  --json lists {more} more.")
        if is_slight:
            lines.append(CLOSE_ENOUGH)
        elif not differences:
            lines.append(
                "No layer is at fault. Check the order and the layout of the outputs. If the error "
                "is that of rounding, give real inputs with --data FILE.npz, or a --tolerance."
            )
        self.report.message = "\n".join(lines)


def _told(item: Difference) -> str:
    more = len(item.layers) - MOST_NAMES
    first = item.layers[0] + f" ({item.place})" * bool(item.place)
    names = ", ".join([first, *item.layers[1:MOST_NAMES]]) + f" and {more} more" * (more > 0)
    return f"{names}: {item.message}"
