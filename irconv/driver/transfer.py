"""A transfer from end to end: lower both models, pair their layers, write, verify, publish."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv import backends, plugins
from irconv.core.errors import (
    InapplicableOption,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.core.files import output_file
from irconv.core.ports import Labels
from irconv.driver import context, load, machine
from irconv.driver.compile import Plan, compile
from irconv.driver.context import progress
from irconv.driver.plugin_operators import Definitions
from irconv.frontends import receivers
from irconv.matching import lowering, mapping_file, transfer_report, weights_file
from irconv.matching.checking import TransferCheck
from irconv.matching.match import Match
from irconv.matching.port_adapter import PortAdapter
from irconv.matching.result import TransferReport
from irconv.matching.tags import Tags
from irconv.options import CheckOptions
from irconv.passes import manager
from irconv.verification import Verifier
from irconv.verification.inputs.trials import Trial
from irconv.verification.result import Inconclusive

_NEEDS_ROOM = "A transfer needs free space and write access in the folder of its output."
# The first would keep the source's constants from folding. The others serve a printer.
_LEFT_OUT = ("keep-trainable", "legalise", "raise-attention", "structure")


@dataclass(frozen=True, kw_only=True)
class Request:
    """`irconv.transfer` describes each field."""

    source: object
    into: object
    options: CheckOptions
    output: Path | None = None
    into_arguments: Mapping[str, Any] = field(default_factory=dict)
    mapping: Path | Mapping[str, str] | None = None


def run(request: Request) -> TransferReport:
    """Raises a `VerificationError` unless the models agree. Only then is anything written."""
    options = request.options
    with context.running(options, arguments=request.into_arguments), machine.writing(_NEEDS_ROOM):
        try:
            with Verifier(None, options.settings) as verifier:
                report = _Transfer(request, verifier).run()
        except Inconclusive as error:
            report = TransferReport(status="inconclusive", message=str(error))
    if report.status != "passed":
        raise VerificationError(report.message, report)
    return report


def _run_passes(model: ir.Model) -> None:
    """Bring a model into the form in which layers are paired."""

    def observe(model: ir.Model, record: manager.PassRecord | None) -> None:
        if record is not None and record.name == "expand-composites":
            lowering.clear_paths(model)

    goal = manager.Goal(backends.target("torch"), trainable=True)
    compile(model, Plan(goal, manager.plan(goal)).without(*_LEFT_OUT), observe)


class _Transfer:
    def __init__(self, request: Request, verifier: Verifier) -> None:
        self.request, self.verifier = request, verifier
        self.is_live = not isinstance(request.into, str | os.PathLike)
        if request.output is None and not self.is_live:
            raise UsageError("A model that is given by its class or its file needs an output file.")
        self.options = dataclasses.replace(request.options, trainable=True)
        self.mapping = mapping_file.read(request.mapping)
        self.importer = self._open_source()
        progress("Making your model")
        with machine.shortages():
            self.receiver, self.code = receivers.identify(
                request.into, request.into_arguments, load.reading(self.options)
            )
        self._check_output()
        if request.output is not None:
            self.receiver.check_file(request.output)
        self.report = TransferReport()

    def _open_source(self) -> load.Importer:
        try:
            return load.Importer(self.request.source, self.options)
        except InapplicableOption as error:
            if error.option != "custom_objects" or not receivers.is_saved(self.request.into):
                raise
        options = dataclasses.replace(self.options, custom_objects={})  # they are the receiver's
        return load.Importer(self.request.source, options)

    def _check_output(self) -> None:
        request, options = self.request, self.options
        spared = dict.fromkeys(self.importer.source.files, "the source")
        spared |= dict.fromkeys(self.code, "the file that defines your model")
        spared |= dict.fromkeys(self.importer.source.weight_files, "the --weights file")
        spared |= dict.fromkeys(plugins.current().files, "a plugin")
        given = (options.weights, options.data, options.custom_objects, request.mapping)
        flags = ("--weights", "--data", "--custom-objects", "--mapping")
        spared |= {
            x: f"the {flag} file"
            for x, flag in zip(given, flags, strict=True)
            if isinstance(x, Path)
        }
        if request.output is not None and self.receiver.writes_folder(request.output):
            output_file.check_new_folder(request.output)
        elif request.output is not None:
            output_file.check(request.output, spared)

    def run(self) -> TransferReport:
        report, receiver, output = self.report, self.receiver, self.request.output
        progress("Reading the source")
        defined = Definitions(self.importer.enter())
        self.entered = defined.reference
        self._check_output()  # by now all the source's files are known
        if output is not None and not receiver.writes_folder(output):
            weights_file.check(output, receiver.framework, self.options.force)
        receiver.expect_fixed(self.options.fix)
        receiver.expect_outputs([label.name for label in Labels.of(self.entered).outputs])
        self.adapter = PortAdapter(receiver, self.entered)
        progress("Running the source")
        importer, verifier = self.importer, self.verifier
        verifier.set_reference(self.entered, importer.original, importer.changed_by)
        self.first = verifier.trials()[0]
        report.notes = [*importer.notes, *receiver.notes]
        report.notes += [f"{name} is taken as a plugin defines it." for name in defined.operators]

        match = self._match(self.first)
        report.weights = transfer_report.filled(match)
        stored = importer.source.weights()
        report.unmatched = transfer_report.unmatched(match, receiver.parameters(), stored)
        progress("Verifying")
        with contextlib.ExitStack() as stack:
            draft = verifier.runtime.scratch / "live.weights.h5"
            if output is not None:
                draft = stack.enter_context(output_file.draft(output))
            receiver.save(match.filling.weights, draft)
            check = TransferCheck(report, verifier, self.adapter, self._match, progress)
            if check.passes(match, draft):
                if output is not None:
                    output_file.publish(draft, output)
                    report.file, report.usage = output, receiver.usage(output)
                if self.is_live:
                    receiver.adopt(output or draft)
        return report

    def _match(self, trial: Trial) -> Match:
        progress("Lowering both models")
        feed, adapter, receiver = trial.feed, self.adapter, self.receiver
        shapes = {name: array.shape for name, array in self.verifier.reference.named(feed).items()}
        source = lowering.of_source(self.entered, shapes, _run_passes)
        if trial is self.first:
            adapter.find_layout(feed, source)
        own, given = receiver.weights(), adapter.feed(feed)
        if not own:
            raise UsageError("Your model has no weights to fill.")
        tags = Tags(own)
        try:
            user = lowering.of_user(receiver.lower(tags.weights(), given), given, tags, _run_passes)
        except (SourceError, UnsupportedError) as error:
            raise error.reworded(f"In your model: {error}") from error
        adapter.align(source, user)
        progress("Matching the layers")
        return Match(source, user, tags, own, receiver.parameters(), list(given), self.mapping)
