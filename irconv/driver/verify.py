"""`irconv verify`: a built folder or a second model against the source."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv import backends
from irconv.core.errors import IrconvError, SetupError, UsageError, VerificationError
from irconv.core.fidelity import Signal
from irconv.core.interfaces.target import Emitted, Target
from irconv.core.ports import Port
from irconv.core.wording import listed
from irconv.debug import ports
from irconv.debug.code import Code
from irconv.debug.locating import locate
from irconv.driver import (
    built_folder,
    context,
    html,
    machine,
    other_options,
    plugin_operators,
    quantising,
    reference,
    weight_export,
)
from irconv.driver.built_folder import Folder
from irconv.driver.compile import Plan, compile
from irconv.driver.context import progress
from irconv.driver.load import Importer
from irconv.options import CheckOptions, SourceOptions
from irconv.passes import manager
from irconv.verification import Verification, Verifier
from irconv.verification.other_model import Other, OtherModel
from irconv.verification.result import Comparison, Inconclusive, TrainingCheck, VerifyReport
from irconv.verification.workers import ChildError

if TYPE_CHECKING:
    from irconv.debug.page import Page

_KERAS_FILE, _ONNX_FILE, _TF_FILE = "model.keras", "model.onnx", "model.pb"
_LITE_FILE = "model.tflite"
_COMPILED = "tflite", "torchscript"


def run(given: object, other: object, options: CheckOptions, own: SourceOptions) -> VerifyReport:
    """Raises a `VerificationError` that holds the report, unless the check passes."""
    html.check(options, [given, other, own.weights])
    check = _Check(options)
    with context.running(options, own):
        if built_folder.is_built(other):
            if own != SourceOptions():
                raise UsageError(f"The --other options are for a second model, not for {other}.")
            report = check.folder(given, Folder(Path(str(other))))
        else:
            report = check.second(given, other, own)
        report = VerifyReport(**vars(report), inputs=check.ports[0], outputs=check.ports[1])
        if check.page is not None:
            check.page.write(report)
    if report.status != "passed":
        raise VerificationError(report.message + html.pointer(options), report)
    return report


class _Check:
    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.page: Page | None = None
        self.ports: tuple[list[Port], list[Port]] = [], []

    def second(self, given: object, other: object, own: SourceOptions) -> Verification:
        self.options, own = other_options.shared_out(given, other, self.options, own)
        self.importer = Importer(given, self.options)
        with other_options.named_in_errors():
            second = Importer(other, own)
        with Verifier(None, self.options.settings) as verifier:
            model = self._enter(second.source.title)
            progress("Reading the other model")
            with other_options.named_in_errors():
                graph = plugin_operators.Definitions(second.enter()).reference
                other_options.cut_alike(graph, model, self.options, own)
            inputs, outputs = ports.paired(model, graph)
            spare = {y.name for y in graph.graph.outputs} - {port.name for port in outputs}
            pinned = ports.pin_sizes(model, inputs)
            self._set_reference(verifier, model)
            subject = verifier.other_model(Other(graph, second.source, inputs, outputs))
            report = verifier.check(subject)
            report.at_fault = "other" if report.at_fault == "build" else report.at_fault
            self._conclude(report, verifier, lambda: locate(report, verifier, subject))
        if spare:
            names = listed(sorted(map(str, spare)))
            report.notes.append(f"Not compared, as only the other model returns them: {names}.")
        if pinned:
            sizes = ", ".join(f"{name}={size}" for name, size in pinned.items())
            report.notes.append(f"Run only at {sizes}, as the other model takes nothing else.")
        report.notes += second.source.notes
        self.ports = inputs, outputs
        return report

    def folder(self, given: object, folder: Folder) -> Verification:
        self.options = built_folder.as_built(self.options, folder)
        self.ports = folder.inputs, folder.outputs
        if folder.target == "onnx" and folder.has_changed(_ONNX_FILE):  # its names may be gone
            return self.second(given, folder.path / _ONNX_FILE, SourceOptions())
        if folder.target == "npy":
            self.importer = Importer(given, self.options)
            self._open_page(str(folder.path))
            return weight_export.compare(
                self.importer.source.weights(), folder.weights, folder.path
            )
        target = backends.target(folder.target)
        if folder.signals is not None:
            return self._quantised(given, folder, target, folder.signals)
        self.importer = Importer(given, self.options, None if folder.dropped is None else target)
        machine.require_frameworks(target, build=False, verify=True)
        with (
            Verifier(target, self.options.settings, is_edited=True) as verifier,
            contextlib.ExitStack() as stack,
        ):
            model = self._enter(str(folder.path))
            if self.page is not None:  # which shows the passes again
                with contextlib.suppress(IrconvError):
                    self.importer.settle_training(model)
            is_its_source = built_folder.is_its_source(model, folder)
            tensors = folder.tensors if is_its_source else {}
            code = Code(folder.path, folder.recipe.code, tensors)
            self._set_reference(verifier, model)
            path, notes = folder.path, []
            try:
                if code.is_edited and _KERAS_FILE in folder.hashes:
                    notes.append(f"The edited model.py was checked, and not {_KERAS_FILE}.")
                    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="irconv-")))
                    _copy(folder.path, path)
                    verifier.files(path, Emitted([], [])).save_from_source(_KERAS_FILE)
                else:
                    _drop_lost_places(code, verifier, folder)
            except ChildError as error:
                message = f"The built files cannot be loaded: {error}\n{code.described_edits()}"
                return Verification("failed", message, at_fault="build")
            unchecked = _why_not_trained(folder, target, is_its_source)
            emitted = Emitted(folder.inputs, folder.outputs, weights=folder.origins)
            emitted.is_trainable = folder.recipe.trainable and unchecked is None
            emitted.dropped = folder.dropped or []
            sure, all_places = (
                verifier.files(path, replace(emitted, tensors=places))
                for places in (code.unchanged, code.tensors)
            )
            report = verifier.check(sure)
            report.training = report.training or unchecked

            def trace() -> list[Comparison]:
                subject = _read_back(folder, verifier, model) if report.tensors else None
                return locate(report, verifier, subject or all_places, code)

            self._conclude(report, verifier, trace)
            if self.page is not None:
                self.page.code, self.page.edits = code.text, code.edits
                self._redo_passes(self.page, model, target, folder)
        report.notes += notes
        return report

    def _quantised(
        self, given: object, folder: Folder, target: Target, signals: list[Signal]
    ) -> Verification:
        """Such files hold only for inputs like the real ones, so no hard inputs are tried."""
        budget = quantising.Budget.of(self.options, target)
        if budget is None:
            raise UsageError(
                f"{folder.path} is quantised. Leave out --precision.", option="precision"
            )
        options = quantising.in_float(self.options, target)
        self.importer = Importer(given, options)
        machine.require_frameworks(target, build=False, verify=True)
        with Verifier(target, options.settings) as verifier:
            model = self._enter(str(folder.path))
            if not built_folder.is_its_source(model, folder):
                raise UsageError(
                    f"{folder.path} is quantised, so give the source it was built from."
                )
            budget.read(model, verifier)
            self._set_reference(verifier, model)
            files = verifier.files(
                folder.path, Emitted(folder.inputs, folder.outputs, folder.tensors)
            )
            report = Verification("passed", "The quantised model keeps its error budget.")
            report.data = "generated" if budget.given is None else "given"
            samples = budget.samples or budget.split(verifier)[1]
            verifier.trials()  # waits for the search, which shares the runtime
            budget.check(report, verifier, files, signals, samples)
        return report

    def _open_page(self, other: str) -> None:
        self.page = html.start(self.options, f"{other} against {self.importer.source.title}")

    def _enter(self, other: str) -> ir.Model:
        self._open_page(other)
        progress("Reading the source")
        return self.importer.enter()

    def _set_reference(self, verifier: Verifier, model: ir.Model) -> None:
        self.defined = reference.start(verifier, self.importer, model, self.page is not None)
        if self.page is not None:
            self.page.draw(model)
        progress("Verifying")

    def _conclude(
        self, report: Verification, verifier: Verifier, trace: Callable[[], list[Comparison]]
    ) -> None:
        self.defined.check(verifier, report)
        report.notes[:0] = self.importer.notes
        if report.status == "failed" or self.page is not None:
            progress("Comparing every tensor")
            compared = trace()
            if self.page is not None:
                self.page.trace = compared

    def _redo_passes(self, page: Page, model: ir.Model, target: Target, folder: Folder) -> None:
        """A folder keeps no dumps, so the passes run again, while they do as they did then."""
        page.passes = folder.passes
        if all(record.name in manager.PASSES for record in folder.passes):
            is_native, options = folder.recipe.io_layout == "native", self.options
            goal = manager.Goal(target, is_native, options.trainable, options.precision)
            counts = iter(record.nodes_after for record in folder.passes)

            def add_dump(model: ir.Model, record: manager.PassRecord | None) -> bool:
                differs = record is not None and record.nodes_after != next(counts)
                if not differs:
                    page.add_dump(model)
                return differs

            with contextlib.suppress(IrconvError):
                compile(model, Plan(goal, [manager.PASSES[x.name] for x in page.passes]), add_dump)


def _why_not_trained(folder: Folder, target: Target, is_its_source: bool) -> TrainingCheck | None:
    if not folder.recipe.trainable:
        return None
    if not target.trains:
        return TrainingCheck.without_mode(target.name)
    if folder.dropped is None:
        return TrainingCheck(reason="an earlier irconv built the folder, so build it again")
    return None if is_its_source else TrainingCheck(reason="it was built from another source")


def _read_back(folder: Folder, verifier: Verifier, source: ir.Model) -> OtherModel | None:
    """A compiled file without places for inner tensors can be imported like any model."""
    if folder.target not in _COMPILED or (folder.tensors and not folder.has_changed(_LITE_FILE)):
        return None
    with contextlib.suppress(
        IrconvError, ChildError, Inconclusive
    ):  # the outputs are still compared
        importer = Importer(*built_folder.as_source(folder.path, SourceOptions()))
        graph = importer.enter()
        second = verifier.other_model(Other(graph, importer.source, *ports.paired(source, graph)))
        second.load(())
        return second
    return None


def _copy(folder: Path, scratch: Path) -> None:
    try:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
    except OSError as error:
        raise SetupError(f"{folder} cannot be copied to {scratch.parent}: {error}") from error


def _drop_lost_places(code: Code, verifier: Verifier, folder: Folder) -> None:
    """A saved graph that was changed may lack the places that the build recorded."""
    if folder.has_changed(_TF_FILE):  # a missing tensor would show only as a failed run
        code.unchanged = {}
    if folder.has_changed(_LITE_FILE):
        code.tensors = code.unchanged = {}
    if folder.has_changed(_KERAS_FILE):
        emitted = Emitted(folder.inputs, folder.outputs, code.tensors)
        try:
            verifier.files(folder.path, emitted).load(code.tensors)
        except ChildError:
            code.tensors = code.unchanged = {}
