"""A build from end to end: read, run the passes, write, verify, publish."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv import backends, importing, plugins, report
from irconv.core.errors import SetupError, UsageError, VerificationError
from irconv.core.source import Source
from irconv.core.target import Target
from irconv.options import Options, check_choice
from irconv.output_folder import OutputFolder
from irconv.passes import manager
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.verification.result import Settings, Verification

if TYPE_CHECKING:
    from irconv.verification import Verifier

Progress = Callable[[str], object]


def run(given: object, options: Options, progress: Progress = lambda step: None) -> report.Report:
    """`progress` is told of each step as it starts."""
    check_choice("--target", options.target, backends.names())
    try:
        with importing.machine_errors():
            if options.target == "npy":
                return _export_weights(given, options, progress)
            return _Build(given, options, progress).run()
    except OSError as error:  # front ends turn their own into SourceError
        place = f"{error.filename}: " if error.filename else ""
        raise SetupError(
            f"{place}{error.strerror or error}.\n"
            "The build needs free space and write access in the folder above its output."
        ) from error


class _Build:
    def __init__(self, given: object, options: Options, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self.target = backends.target(options.target)
        self.goal = manager.Goal(self.target, options.io_layout == "native", options.trainable)
        self.passes = plugins.plan(self.goal, options.passes, options.skip_passes)
        _check_frameworks(self.target, options.verify)
        self.target.check_machine(options.verify)
        self.importer = importing.Importer(given, options)
        self.source = self.importer.source

    def run(self) -> report.Report:
        options = self.options
        _output_folder(self.source, options).check()
        with contextlib.ExitStack() as stack:
            verifier = stack.enter_context(self._verifier()) if options.verify else None

            self.progress("Reading the source")
            model = self.importer.enter()
            folder = _output_folder(self.source, options)  # by now all its files are known
            scratch = stack.enter_context(folder.scratch())
            declared = DeclaredOutputs.of(model)
            if verifier is not None:
                verifier.set_reference(model, self.source)
            model = self.importer.lift(model)
            records = self._run_passes(model)

            self.progress(f"Writing the {self.target.name} model")
            emitted = self.target.emit(model, scratch, self.source.title)
            report.write_provenance(emitted, scratch)
            verification = Verification.skipped()
            if verifier is not None:
                self.progress("Verifying")
                verification = verifier.check(scratch, emitted)
            verification.notes[:0] = self.source.notes

            result = report.Report(
                irconv_version=importlib.metadata.version("irconv"),
                target=self.target.name,
                inputs=emitted.inputs,
                outputs=[declared.with_size_names(port) for port in emitted.outputs],
                custom_layers=emitted.custom_layers,
                passes=records,
                verification=verification,
                files=report.hash_files(scratch),
                folder=folder.path,
                usage=self.target.usage(folder.path, emitted),
            )
            report.write_report(result, scratch)
            if verification.status not in ("passed", "skipped"):
                raise VerificationError(f"{verification.message}\n{_keep(scratch, folder)}")
            folder.publish(scratch)
        return result

    def _verifier(self) -> Verifier:
        from irconv.verification import Verifier

        options = self.options
        settings = Settings(options.data, options.tolerance, options.device, options.timeout)
        return Verifier(self.target, settings)

    def _run_passes(self, model: ir.Model) -> list[manager.PassRecord]:
        dump, records = None, []
        if self.options.dump_passes is not None:
            from irconv import dumps

            dump = dumps.Dumps(self.options.dump_passes, self.source.files)
            dump.write(dumps.FIRST, model)
        running = manager.run(model, self.passes, self.goal)
        for number, item in enumerate(self.passes, 1):
            self.progress(f"Pass {number} of {len(self.passes)}: {item.name}")
            records.append(next(running))
            if dump is not None:
                dump.write(item.name, model)
        return records


def _export_weights(given: object, options: Options, progress: Progress) -> report.Report:
    from irconv import weight_export

    source = importing.Importer(given, options).source
    _output_folder(source, options).check()
    progress("Reading the source")
    weights = source.weights()
    folder = _output_folder(source, options)  # by now all its files are known
    with folder.scratch() as scratch:
        result = weight_export.export(source, weights, options, scratch, folder.path)
        folder.publish(scratch)
    return result


def _check_frameworks(target: Target, verify: bool) -> None:
    needed = dict.fromkeys([*target.build_modules, *(target.run_modules if verify else ())])
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    if missing:
        only_to_verify = not set(missing) & set(target.build_modules)
        raise SetupError(
            f"The {target.name} target needs {' and '.join(missing)}, which this Python lacks.\n"
            + importing.install(target.extra or "all")
            + "\nOr build unchecked, with --no-verify." * only_to_verify
        )


def _output_folder(source: Source, options: Options) -> OutputFolder:
    spared = dict.fromkeys(source.files, "the source")
    for path, role in (
        (options.data, "the --data file"),
        (options.weights, "the --weights file"),
        (options.custom_objects, "the --custom-objects file"),
        (options.dump_passes, "the dumps"),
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
