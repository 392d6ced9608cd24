"""A transfer from end to end: lower both models, pair their layers, write, verify, publish."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from irconv import importing, output_file, plugins
from irconv.core.errors import (
    SetupError,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.definitions import Definitions
from irconv.frontends import receivers
from irconv.matching import (
    accounts,
    lowering,
    mapping_file,
    running,
    weights_file,
)
from irconv.matching.calling import Calling
from irconv.matching.matched import Matched
from irconv.matching.result import TransferReport
from irconv.matching.tags import Tags
from irconv.matching.verdict import Verdict
from irconv.options import CheckOptions
from irconv.verification.baseline import Baseline
from irconv.verification.inputs.trials import Trial
from irconv.verification.result import Undecided, without_no_verify

Progress = Callable[[str], object]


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
        self.report = TransferReport()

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
        report.notes = [*importer.notes, *receiver.notes]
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
            if self._verdict().passes(matched, draft):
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

    def _verdict(self) -> Verdict:
        return Verdict(
            report=self.report,
            baseline=self.baseline,
            first=self.first,
            receiver=self.receiver,
            calling=self.calling,
            runtime=self.runtime,
            match=self._match,
            tolerance=self.options.tolerance,
            progress=self.progress,
        )
