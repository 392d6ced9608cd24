"""Checks that the user's model with its new weights matches the source."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from irconv.core.errors import SourceError
from irconv.core.graph import is_float, is_tensor
from irconv.matching import explaining, transfer_report
from irconv.matching.advice import Advice
from irconv.matching.filled_model import FilledModel
from irconv.matching.inner_tensors import InnerTensors
from irconv.matching.match import Match
from irconv.matching.port_adapter import PortAdapter
from irconv.matching.result import Difference, TransferReport
from irconv.verification import Verifier, checks
from irconv.verification.checks.structure import CLOSE_ENOUGH, StructureDiffers
from irconv.verification.context import CheckFailed, Context
from irconv.verification.inputs.trials import Trial
from irconv.verification.result import Inconclusive, Verification

MOST_DIFFERENCES, MOST_OTHERS = 8, 3


@dataclass
class TransferCheck:
    """Runs the checks of verification on the filled model, and explains a failure."""

    report: TransferReport
    verifier: Verifier
    adapter: PortAdapter
    rematch: Callable[[Trial], Match]  # pairs the layers again, at other sizes
    progress: Callable[[str], object]

    def __post_init__(self) -> None:
        self.reference, self.receiver = self.verifier.reference, self.adapter.receiver
        self.first = self.verifier.trials()[0]  # the layers were paired at its sizes
        self.advice = Advice(self.receiver.framework)

    def passes(self, match: Match, draft: Path) -> bool:
        """Check the weights in `draft`, and fill in the report."""
        report, reference = self.report, self.reference
        model = FilledModel(self.adapter, match.user, reference.runtime)
        model.run_all(draft, trials := self.verifier.trials(model), reference.outputs)
        comparator = replace(self.verifier.comparator, against_half=model.computes_in_half)
        context = Context(reference, model, comparator, Verification("failed"), trials)
        if last := self._errors_of_last_layers(match):
            context.compared.update(reference.analysis.probes)
        failure = checks.run(context)
        found = context.report
        report.status, report.message = "failed", found.message
        report.max_error, report.tolerance = found.max_error, found.tolerance
        report.references = list(filter(None, (reference.runtime.name, found.framework)))
        report.input_shapes = [reference.shapes(trial.feed) for trial in context.outputs]
        report.notes += found.notes
        epsilons = explaining.other_epsilons(match, self.advice)
        if failure is None and (problem := self._hidden_fault(match, last)):
            failure = CheckFailed(problem, "build")
        outputs_match = not failure or isinstance(failure, StructureDiffers)
        if epsilons and outputs_match and not comparator.has_loose_tolerance:
            report.differences = epsilons
            self._set_message("the outputs are within the tolerance, but an epsilon differs", True)
        elif failure is not None:
            if failure.at_fault != "import":
                self._explain(match, failure)
        elif found.status == "inconclusive":
            report.status = "inconclusive"
        else:
            report.status, report.message = "passed", ""
            report.notes += [f"Within the tolerance, {_describe(item)}" for item in epsilons]
            report.notes += transfer_report.neutral(match) + transfer_report.unshared(match)
        return report.status == "passed"

    def _hidden_fault(self, match: Match, last: Mapping[str, float]) -> str | None:
        """Find what equal outputs can hide: unset weights, or an error before a Softmax."""
        filling, needed = match.filling, match.read & self.receiver.parameters()
        if filling.conflicts or not all(filling.given[name].all() for name in needed):
            return "not all of its weights can be given a value"
        for name, error in last.items():
            if error > (self.report.tolerance or 0):
                return f"the result of {name} has relative error {error:.2g}, hidden in the output"
        return None

    def _errors_of_last_layers(self, match: Match) -> dict[str, float]:
        """The errors of the last layers by name, if a saturating operator follows them."""
        if not self.reference.analysis.probes:
            return {}
        partners = match.pairing.partners
        ends = (x for port in match.ours if not port.outputs for x in port.parents)
        last = {x: partners[x] for x in ends if x in partners and x.is_stock}
        results = [[layer.outputs[0] for layer in side] for side in (last, last.values())]
        inner = self._inner(match, self.first, *results)
        errors: dict[str, float] = {}
        for layer, *pair in zip(last, *results, strict=True):
            if pair[0] in inner and (error := inner.error(*pair)) < math.inf:
                errors[layer.name] = max(error, errors.get(layer.name, 0.0))
        return errors

    def _inner(
        self, match: Match, trial: Trial, ours: list[ir.Value], theirs: list[ir.Value]
    ) -> InnerTensors:
        feed, runtime = trial.feed, self.reference.runtime
        try:
            tensors = match.source.run(runtime, self.reference.named(feed), theirs)
            return InnerTensors(tensors | match.user.run(runtime, self.adapter.feed(feed), ours))
        except Inconclusive as error:
            self.report.notes.append(f"Inner tensors were not compared: {error}")
            return InnerTensors({})

    def _explain(self, match: Match, failure: CheckFailed) -> None:
        self.progress("Finding the difference")
        trial, reference = failure.trial or self.first, self.reference
        if trial.shapes != self.first.shapes:
            with contextlib.suppress(SourceError):  # it may not run at that size
                match = self.rematch(trial)
        wanted = (
            [y for node in side.model.graph for y in node.outputs if is_tensor(y) and is_float(y)]
            for side in (match.user, match.source)
        )
        noise = explaining.HALF_NOISE if reference.analysis.half else explaining.NOISE
        inner = self._inner(match, trial, *wanted)
        self.report.differences = explaining.explain(
            match, inner, self.receiver.parameters(), self.advice, noise
        )
        self._set_message(failure.problem, isinstance(failure, StructureDiffers))
        if trial.is_hard:
            self.report.message += f"\nThe inputs were chosen for {trial.purpose.text}."
        if any(isinstance(size, str) for x in reference.inputs for size in (x.shape or ())[1:]):
            sizes, advice = reference.describe_shapes(trial.feed), "give it with --input"
            self.report.message += f"\nThis is at {sizes}. To use one size only, {advice}."

    def _set_message(self, problem: str, is_slight: bool) -> None:
        """`is_slight` says that the outputs agree within the tolerance."""
        differences = self.report.differences
        lines = [f"Your model differs from the source, so nothing was written: {problem}."]
        lines += [f"  {_describe(x)}" for x in differences[:MOST_DIFFERENCES]]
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


def _describe(item: Difference) -> str:
    first, *others = item.layers
    names = ", ".join([f"{first} ({item.place})" if item.place else first, *others[:MOST_OTHERS]])
    if len(others) > MOST_OTHERS:
        names += f" and {len(others) - MOST_OTHERS} more"
    return f"{names}: {item.message}"
