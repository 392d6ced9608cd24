"""A build from end to end: read, run the passes, write, verify, publish."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from irconv import backends, dumps, frontends, report, weight_export
from irconv.core import user_code
from irconv.core.errors import SetupError, SourceError, UsageError, VerificationError
from irconv.core.shapes import ShapeError
from irconv.core.source import Reading, Source
from irconv.core.target import Target
from irconv.options import Options
from irconv.output_folder import OutputFolder
from irconv.passes import manager
from irconv.passes.enter.cut import cut
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification import Settings, Verification, Verifier

Progress = Callable[[str], object]

# What the front ends import as they need it, and the extra that installs each.
_EXTRAS = {
    **dict.fromkeys(("torch", "onnxscript"), "torch"),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras", "tf2onnx", "h5py"), "tensorflow"),
}


def run(given: object, options: Options, progress: Progress = lambda step: None) -> report.Report:
    """`progress` is told of each step as it starts."""
    try:
        if options.target == "npy":
            return _export_weights(given, options, progress)
        return _Build(given, options, progress).run()
    except OSError as error:  # front ends turn their own into SourceError
        place = f"{error.filename}: " if error.filename else ""
        raise SetupError(
            f"{place}{error.strerror or error}.\n"
            "The build needs free space and write access in the folder above its output."
        ) from error
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in _EXTRAS:
            raise
        raise SetupError(
            f"This source needs {missing}, which this Python lacks.\n{_install(_EXTRAS[missing])}"
        ) from error
    except MemoryError as error:
        raise SetupError("The machine ran out of memory.") from error


class _Build:
    def __init__(self, given: object, options: Options, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self.target = backends.target(options.target)
        self.goal = manager.Goal(self.target, options.io_layout == "native", options.trainable)
        self.passes = manager.plan(self.goal, options.passes, options.skip_passes)
        _check_frameworks(self.target, options.verify)
        self.target.check_machine(options.verify)
        self.source = frontends.identify(given, _reading(options))

    def run(self) -> report.Report:
        options = self.options
        _output_folder(self.source, options).check()
        with contextlib.ExitStack() as stack:
            verifier = None
            if options.verify:
                settings = Settings(
                    data=options.data,
                    tolerance=options.tolerance,
                    device=options.device,
                    timeout=options.timeout,
                )
                verifier = stack.enter_context(Verifier(self.target, settings))

            self.progress("Reading the source")
            model = self.source.lower()
            folder = _output_folder(self.source, options)  # by now all its files are known
            scratch = stack.enter_context(folder.scratch())
            tidy(model)
            declared = DeclaredOutputs.of(model)
            if self.source.selects_ports:
                cut(model, (), (), {}, options.rename)
            else:
                cut(model, options.inputs, options.output_tensors, options.fix, options.rename)
            if verifier is not None:
                verifier.set_reference(model, self.source)
            model = self._lift(model)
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

    def _lift(self, model: ir.Model) -> ir.Model:
        try:
            return lift(model)
        except ShapeError as error:
            if (self.options.inputs or self.options.fix) and self._fits_as_given():
                flag = "--input" if self.options.inputs else "--fix"
                raise UsageError(f"The model does not take this {flag}. At {error}") from error
            raise SourceError(f"The model's shapes do not fit together. At {error}") from error

    def _fits_as_given(self) -> bool:
        if self.source.selects_ports:
            return False  # it would give the same graph again
        model = self.source.lower()
        tidy(model)
        try:
            lift(model)
        except ShapeError:
            return False
        return True

    def _run_passes(self, model: ir.Model) -> list[manager.PassRecord]:
        dump, records = None, []
        if self.options.dump_passes is not None:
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
    source = frontends.identify(given, _reading(options))
    _output_folder(source, options).check()
    progress("Reading the source")
    weights = source.weights()
    folder = _output_folder(source, options)  # by now all its files are known
    with folder.scratch() as scratch:
        result = weight_export.export(source, weights, options, scratch, folder.path)
        folder.publish(scratch)
    return result


def _reading(options: Options) -> Reading:
    objects = options.custom_objects
    if isinstance(objects, Path):
        defined = vars(user_code.import_file(objects))
        objects = {name: item for name, item in defined.items() if callable(item)}
    return Reading(
        inputs=options.inputs,
        output_tensors=options.output_tensors,
        fix=options.fix,
        weights=options.weights,
        arguments=options.arguments,
        custom_objects=objects,
        trust=options.trust,
        trainable=options.trainable,
    )


def _install(extra: str) -> str:
    return f'In a clone of irconv, run: pip install ".[{extra}]"'


def _check_frameworks(target: Target, verify: bool) -> None:
    needed = dict.fromkeys([*target.build_modules, *(target.run_modules if verify else ())])
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    if missing:
        only_to_verify = not set(missing) & set(target.build_modules)
        raise SetupError(
            f"The {target.name} target needs {' and '.join(missing)}, which this Python lacks.\n"
            + _install(target.extra or "all")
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
