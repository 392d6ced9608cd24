"""A build from end to end: read, run the passes, write, verify, publish."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv import backends, definitions, importing, lineage, plugins, report
from irconv.core import training, work_limits
from irconv.core.constraints import Constraints
from irconv.core.errors import (
    IrconvError,
    SetupError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.core.graph import walk
from irconv.core.source import Source
from irconv.core.support import NO_ENTRY
from irconv.core.target import Emitted
from irconv.definitions import Definitions
from irconv.options import Options, check_choice
from irconv.output_folder import OutputFolder
from irconv.passes import manager
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.recipe import Recipe
from irconv.verification.result import TrainingCheck, Verification

if TYPE_CHECKING:
    from irconv.debug.blame import Rerun
    from irconv.debug.page import Page
    from irconv.verification import Verifier

Progress = Callable[[str], object]

_EXTEND = (
    "For an operator that irconv does not know, give a decomposition with --plugin FILE.py, or "
    "replace it with --edit FILE.py:FUNCTION. See docs/extending.md."
)


def run(given: object, options: Options, progress: Progress = lambda step: None) -> report.Report:
    """`progress` is told of each step as it starts."""
    check_choice("--target", options.target, backends.names())
    if options.html is not None:
        importing.check_page_libraries()
    try:
        with importing.machine_errors(), lineage.SourceHashes() as hashes:
            if options.verify and options.data is not None:
                hashes.add({options.data: "data"})
            if options.target == "npy":
                return _export_weights(given, options, hashes, progress)
            return _Build(given, options, progress).run(hashes)
    except OSError as error:  # front ends turn their own into SourceError
        place = f"{error.filename}: " if error.filename else ""
        raise SetupError(
            f"{place}{error.strerror or f'Writing failed: {error}'}.\n"
            "The build needs free space and write access in the folder above its output."
        ) from error


class _Build:
    def __init__(self, given: object, options: Options, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self.target = backends.target(options.target)
        self.goal = manager.Goal(self.target, options.io_layout == "native", options.trainable)
        self.passes = plugins.plan(self.goal, options.passes, options.skip_passes)
        importing.check_frameworks(self.target, build=True, verify=options.verify)
        self.importer = importing.Importer(given, options, self.target)
        self.source = self.importer.source
        self.page: Page | None = None
        if options.html is not None:
            from irconv.debug import page

            self.page = page.Page(options.html, f"{self.source.title} to {self.target.name}")

    def run(self, hashes: lineage.SourceHashes) -> report.Report:
        options = self.options
        _output_folder(self.source, options).check()
        hashes.add(self.importer.roles)
        with contextlib.ExitStack() as stack:
            verifier = None
            if options.verify:
                from irconv.verification import Verifier

                verifier = stack.enter_context(Verifier(self.target, options.settings))

            self.progress("Reading the source")
            with _noting("In the front end."):
                model = self.importer.enter()
                self.importer.settle_training(model)
                self.target.check_size(model)
                self.target.refuse_unchecked_conditions(model)
                folder = _output_folder(self.source, options)  # by now all its files are known
                hashes.add(self.importer.roles)
                scratch = stack.enter_context(folder.scratch())
                self.declared, self.defined = DeclaredOutputs.of(model), Definitions(model)
                if verifier is not None:
                    verifier.set_reference(
                        self.defined.reference, self.importer.original, self.importer.has_edit
                    )
                model = self.importer.lift(model)
                if verifier is not None and options.data is None:
                    work_limits.check_input_size(model)
            if self.page is not None:
                self.page.draw(model)
            definitions.expand(model, self.target)
            records = self._run_passes(model)

            self.progress(f"Writing the {self.target.name} model")
            with _noting(f"In the {self.target.name} back end."):
                emitted = self.target.emit(model, scratch, self.source.title)
            emitted.is_trainable = self.importer.imports_training
            emitted.dropped = training.Training.of(model).dropped
            recipe = Recipe.of(options, self.defined.operators, scratch)
            report.write_provenance(emitted, recipe, scratch)
            verification = Verification.skipped()
            if verifier is not None:
                verification = self._verify(verifier, scratch, emitted, recipe)
            verification.notes[:0] = self.importer.notes
            if self.page is not None:
                self.progress("Writing the page")
                self.page.passes, self.page.code = records, recipe.code
                self.page.write(verification)

            self.progress("Writing the report")
            result = report.Report(
                irconv_version=importlib.metadata.version("irconv"),
                target=self.target.name,
                inputs=emitted.inputs,
                outputs=[self.declared.with_size_names(port) for port in emitted.outputs],
                conditions=[item.text for item in Constraints.of(model).required],
                custom_layers=emitted.custom_layers,
                passes=records,
                verification=verification,
                options=lineage.options_of(options),
                libraries=lineage.libraries(),
                files=report.hash_files(scratch),
                sources=hashes.results(),  # last, so that the thread has had the most time
                folder=folder.path,
                usage=self.target.usage(folder.path, emitted),
            )
            report.write_report(result, scratch)
            if verification.status not in ("passed", "skipped"):
                message = f"{verification.message}\n{_keep(scratch, folder)}{options.page_line}"
                raise VerificationError(message, replace(result, folder=folder.failed().path))
            folder.publish(scratch)
        return result

    def _run_passes(self, model: ir.Model) -> list[manager.PassRecord]:
        dump, records = None, []
        if self.options.dump_passes is not None:
            from irconv import dumps

            dump = dumps.Dumps(self.options.dump_passes, self.source.files)
            dump.write(dumps.FIRST, model)
        if self.page is not None:
            self.page.add_dump(model)
        running = manager.run(model, self.passes, self.goal)
        for number, item in enumerate(self.passes, 1):
            self.progress(f"Pass {number} of {len(self.passes)}: {item.name}")
            with self._advising(item.name, model):
                records.append(next(running))
            if dump is not None:
                dump.write(item.name, model)
            if self.page is not None:
                self.page.add_dump(model)
        return records

    @contextlib.contextmanager
    def _advising(self, name: str, model: ir.Model) -> Iterator[None]:
        """Add a way out to what a pass raises."""
        try:
            yield
        except UnsupportedError as error:
            if any(self.target.objection(node) is NO_ENTRY for node in walk(model.graph)):
                raise UnsupportedError(f"{error}\n{_EXTEND}") from error
            raise
        except (IrconvError, MemoryError):
            raise
        except Exception as error:
            from irconv.debug import blame

            if blame.avoids_crash(name, self._rerun(self.importer.enter)):
                error.add_note(f"The passes run through with --skip-pass {name}.")
            raise

    def _verify(
        self, verifier: Verifier, folder: Path, emitted: Emitted, recipe: Recipe
    ) -> Verification:
        self.progress("Verifying")
        files = verifier.files(folder, emitted)
        result = verifier.judge(files)
        self.defined.check(verifier, result)
        if self.options.trainable and not self.target.trains:
            result.training = TrainingCheck.without_mode(self.target.name)
        if result.status == "failed" or self.page is not None:
            from irconv.debug import blame, code, locating

            self.progress("Comparing every tensor")
            written = code.Code(folder, recipe.code, emitted.tensors)
            trace = locating.locate(result, verifier, files, written)
            if self.page is not None:
                self.page.trace = trace
            if result.status == "failed" and result.blame is None:
                entered = self.importer.enter if self.defined.operators else verifier.graph
                blame.assign(result, verifier, self._rerun(entered))
        return result

    def _rerun(self, entered: Callable[[], ir.Model]) -> Rerun:
        from irconv.debug.blame import Rerun

        def graph() -> ir.Model:
            model = entered()
            model.meta["declared"] = self.declared
            if training.KEY in model.meta:  # the verifier's copy has no marks to settle
                self.importer.settle_training(model)
            definitions.expand(self.importer.lift(model), self.target)
            return model

        return Rerun(graph, self.passes, self.goal, self.progress)


@contextlib.contextmanager
def _noting(stage: str) -> Iterator[None]:
    try:
        yield
    except IrconvError:
        raise
    except Exception as error:
        error.add_note(stage)
        raise


def _export_weights(
    given: object, options: Options, hashes: lineage.SourceHashes, progress: Progress
) -> report.Report:
    from irconv import weight_export

    importer = importing.Importer(given, options)
    source = importer.source
    _output_folder(source, options).check()
    progress("Reading the source")
    weights = source.weights()
    folder = _output_folder(source, options)  # by now all its files are known
    hashes.add(importer.roles)
    with folder.scratch() as scratch:
        result = weight_export.export(source, weights, options, hashes, scratch, folder.path)
        folder.publish(scratch)
    return result


def _output_folder(source: Source, options: Options) -> OutputFolder:
    spared = dict.fromkeys(source.files, "the source")
    spared |= dict.fromkeys(plugins.current().files, "a plugin")
    for path, role in (
        (options.data, "the --data file"),
        (options.weights, "the --weights file"),
        (options.custom_objects, "the --custom-objects file"),
        (options.dump_passes, "the dumps"),
        (options.html, "the --html page"),
    ):
        if isinstance(path, Path):
            spared[path] = role
    path = options.output or Path(f"{Path(source.title).stem}_{options.target}")
    return OutputFolder(path, options.force, spared)


def _keep(scratch: Path, folder: OutputFolder) -> str:
    """Set a failed build aside, and say where."""
    failed = folder.failed()
    try:
        failed.publish(scratch)
    except (UsageError, OSError) as error:
        return f"The build was not kept: {error}"
    return f"The build is kept in {failed.path}."
