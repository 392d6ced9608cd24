"""A transfer from end to end: lower both models, pair their layers, write, verify, publish."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv import importing, output_file, plugins
from irconv.core.errors import (
    SetupError,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.core.graph import is_float, is_tensor
from irconv.definitions import Definitions
from irconv.frontends import receivers
from irconv.matching import (
    accounts,
    explaining,
    lowering,
    mapping_file,
    running,
    weights_file,
)
from irconv.matching.advice import Advice
from irconv.matching.calling import Calling
from irconv.matching.filled import FilledModel
from irconv.matching.inner_tensors import Inner
from irconv.matching.matched import Matched
from irconv.matching.result import Difference, TransferReport
from irconv.matching.tags import Tags
from irconv.options import CheckOptions
from irconv.verification import checks
from irconv.verification.baseline import Baseline
from irconv.verification.checks.imports import runner_takes_what_the_graph_refuses
from irconv.verification.checks.structure import CLOSE_ENOUGH, Unlike
from irconv.verification.exam import Exam, Failed
from irconv.verification.inputs.trials import Trial
from irconv.verification.judge import Judge
from irconv.verification.result import Undecided, Verification, without_no_verify

Progress = Callable[[str], object]

MOST_DIFFERENCES, MOST_NAMES = 8, 4
# The user's model was not made from the imported graph, so that graph's gaps are not its own.
_CHECKS = [x for x in checks.CHECKS if x is not runner_takes_what_the_graph_refuses]


@dataclass(frozen=True, kw_only=True)
class Request:
    """`irconv.transfer` describes each field."""

    source: object
    into: object
    options: CheckOptions
    output: Path | None = None
    into_arguments: Mapping[str, Any] = field(default_factory=dict)
    mapping: Path | Mapping[str, str] | None = None


def run(request: Request, progress: Progress = lambda step: None) -> TransferReport:
    """Nothing is written or changed unless the report's status is "passed"."""
    try:
        with importing.machine_errors(), running.started(request.options) as runtime:
            return _Transfer(request, runtime, progress).run()
    except Undecided as error:
        return TransferReport(status="inconclusive", message=without_no_verify(str(error)))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise SetupError(
            f"{place}{error.strerror or error}.\n"
            "A transfer needs free space and write access in the folder of its output."
        ) from error


def require_pass(report: TransferReport) -> None:
    if report.status != "passed":
        raise VerificationError(report.message, report)


class _Transfer:
    def __init__(self, request: Request, runtime: running.Runtime, progress: Progress) -> None:
        self.request, self.runtime, self.progress = request, runtime, progress
        self.is_live = not isinstance(request.into, str | os.PathLike)
        if request.output is None and not self.is_live:
            raise UsageError("A model that is given by its class needs an output file.")
        self.options = dataclasses.replace(request.options, trainable=True)
        self.pins = mapping_file.read(request.mapping)
        self.importer = importing.Importer(request.source, self.options)
        self._check_output([])
        progress("Making your model")
        self.receiver, self.code = receivers.identify(request.into, request.into_arguments)
        if request.output is not None:
            self.receiver.check_file(request.output)
        self.report, self.advice = TransferReport(), Advice(self.receiver.framework)

    def _check_output(self, code: list[Path]) -> None:
        request, options = self.request, self.options
        spared = dict.fromkeys(self.importer.source.files, "the source")
        spared |= dict.fromkeys(code, "your model's code")
        spared |= dict.fromkeys(plugins.current().files, "a plugin")
        given = (options.weights, options.data, options.custom_objects, request.mapping)
        flags = ("--weights", "--data", "--custom-objects", "--mapping")
        spared |= {
            x: f"the {flag} file"
            for x, flag in zip(given, flags, strict=True)
            if isinstance(x, Path)
        }
        if request.output is not None:
            output_file.check(request.output, spared)

    def run(self) -> TransferReport:
        report, receiver, output = self.report, self.receiver, self.request.output
        self.progress("Reading the source")
        defined = Definitions(self.importer.enter())
        self.entered = defined.reference
        self._check_output(self.code)  # by now all the source's files are known
        if output is not None:
            weights_file.check(output, receiver.framework, self.options.force)
        self.calling = Calling(receiver, self.entered)
        self.progress("Running the source")
        importer = self.importer
        path = self.runtime.scratch / "source.onnx"
        self.baseline = Baseline(
            self.entered,
            importer.original,
            self.runtime.reference,
            path,
            self.options.data,
            importer.has_edit,
        )
        self.baseline.search()
        self.first = self.baseline.trials()[0]
        report.notes = [note for note in importer.notes if not note.startswith("The built model")]
        report.notes += [f"{name} is taken as a plugin defines it." for name in defined.operators]

        matched = self._match(self.first)
        report.weights = accounts.filled(matched)
        stored = importer.source.weights()
        report.unmatched = accounts.unmatched(matched, receiver.parameters(), stored)
        self.progress("Verifying")
        with contextlib.ExitStack() as stack:
            draft = self.runtime.scratch / "live.weights.h5"
            if output is not None:
                draft = stack.enter_context(output_file.draft(output))
            receiver.save(matched.filling.weights, draft)
            if self._verify(matched, draft):
                if output is not None:
                    output_file.publish(draft, output)
                    report.file, report.usage = output, receiver.usage(output)
                if self.is_live:
                    receiver.adopt(output or draft)
        return report

    def _match(self, trial: Trial) -> Matched:
        self.progress("Lowering both models")
        feed, calling, receiver = trial.feed, self.calling, self.receiver
        shapes = {name: array.shape for name, array in self.baseline.named(feed).items()}
        source = lowering.of_source(self.entered, shapes)
        if trial is self.first:
            calling.find_layout(feed, source)
        own, given = receiver.weights(), calling.feed(feed)
        if not own:
            raise UsageError("Your model has no weights to fill.")
        tags = Tags(own)
        try:
            user = lowering.of_user(receiver.lower(tags.weights(), given), given, tags)
        except (SourceError, UnsupportedError) as error:
            raise type(error)(f"In your model: {error}") from error
        calling.align(source, user)
        self.progress("Matching the layers")
        return Matched(source, user, tags, own, receiver.parameters(), list(given), self.pins)

    def _verify(self, matched: Matched, draft: Path) -> bool:
        report, baseline = self.report, self.baseline
        model = FilledModel(self.receiver, draft, self.calling, matched.user, self.runtime)
        baseline.aim_at(model.graph())
        trials = baseline.trials()
        model.run_all(trials, baseline.outputs)
        judge = Judge(baseline.survey, self.options.tolerance, model.computes_in_half)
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
            report.notes += accounts.neutral(matched) + accounts.parted(matched)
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
                matched = self._match(trial)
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
