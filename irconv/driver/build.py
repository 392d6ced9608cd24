"""`irconv build`: read the source, run the passes, write the files, verify and publish them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from irconv import backends
from irconv.core import training
from irconv.core.constraints import Constraints
from irconv.core.errors import IrconvError, UnsupportedError, UsageError, VerificationError
from irconv.core.graph import walk
from irconv.core.interfaces.target import Emitted
from irconv.core.ops.support import NO_ENTRY
from irconv.driver import context, html, lineage, machine, precision, quantising, reference, report
from irconv.driver.compile import Plan, compile
from irconv.driver.context import progress
from irconv.driver.load import Importer
from irconv.driver.output_folder import OutputFolder
from irconv.driver.recipe import Recipe
from irconv.options import Options, check_choice
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.manager import PassRecord
from irconv.verification.result import TrainingCheck, Verification

if TYPE_CHECKING:
    from irconv.driver.blame import Rerun
    from irconv.verification import Verifier

_NEEDS_ROOM = "The build needs free space and write access in the folder above its output."
_EXTEND = (
    "For an operator that irconv does not know, give a decomposition with --plugin FILE.py, or "
    "replace it with --edit FILE.py:FUNCTION. See docs/extending.md."
)


def run(given: object, options: Options) -> report.Report:
    """Build the source into the output folder, which is replaced whole or not at all."""
    html.check(options, [given])
    with context.running(options), machine.writing(_NEEDS_ROOM), lineage.Hashes() as hashes:
        check_choice("--target", options.target, backends.names())
        if options.verify and isinstance(options.data, Path):
            hashes.add({options.data: "data"})
        if options.target == "npy":
            if options.precision is not None:
                message = "--precision: the npy target keeps the source's own values."
                raise UsageError(message, option="precision")
            from irconv.driver import weight_export

            return weight_export.run(Importer(given, options), options, hashes)
        return _Build(given, options).run(hashes)


class _Build:
    def __init__(self, given: object, options: Options) -> None:
        self.options = options
        self.target = target = backends.target(options.target)
        self.budget = quantising.Budget.of(options, target)
        options = quantising.in_float(options, target)
        choices = options.io_layout, options.trainable, options.passes, options.skip_passes
        self.plan = Plan.of(target, *choices, options.precision)
        machine.require_frameworks(target, build=True, verify=options.verify)
        self.importer, self.settings = Importer(given, options, target), options.settings
        self.source = self.importer.source
        self.page = html.start(options, f"{self.source.title} to {target.name}")

    def run(self, hashes: lineage.Hashes) -> report.Report:
        options, importer = self.options, self.importer
        OutputFolder.of(self.source, options).check()
        hashes.add(importer.roles)
        with contextlib.ExitStack() as stack:
            verifier = None
            if options.verify:
                from irconv.verification import Verifier

                verifier = stack.enter_context(Verifier(self.target, self.settings))

            progress("Reading the source")
            with _noting("In the front end."):
                precision.check_before_import(self.target, self.source, self.settings.precision)
                model = importer.enter()
                precision.check_graph(self.target, model, importer.options)
                if self.budget is not None:
                    self.budget.read(model, verifier)
                    self.budget.require_calibration_set()
                importer.settle_training(model)
                self.target.check_size(model)
                self.target.refuse_unchecked_conditions(model)
                folder = OutputFolder.of(self.source, options)  # by now all its files are known
                hashes.add(importer.roles)
                scratch = stack.enter_context(folder.scratch())
                self.declared = DeclaredOutputs.of(model)
                self.definitions = reference.start(verifier, importer, model, lift=True)
            if self.page is not None:
                self.page.draw(model)
            records = self._compile(model)

            progress(f"Writing the {self.target.name} model")
            with _noting(f"In the {self.target.name} back end."):
                emitted = self.target.emit(model, scratch, self.source.title)
            emitted.is_trainable = importer.imports_training
            emitted.dropped = training.Training.of(model).dropped
            recipe = Recipe.of(
                replace(options, inputs=importer.options.inputs),
                self.definitions.operators,
                scratch,
            )
            report.write_provenance(emitted, recipe, scratch)
            if self.budget is None:  # else the files are replaced
                hashes.add_written(scratch)
            verification = Verification.skipped()
            if verifier is not None:
                verification = self._verify(verifier, scratch, emitted, recipe)
            quantisation = None
            if self.budget is not None and verification.status in ("passed", "skipped"):
                quantisation = self.budget.apply(self.target, model, scratch, emitted, verifier)
                self.budget.conclude(quantisation, verification, verifier, scratch, emitted)
                report.write_provenance(emitted, recipe, scratch)
            verification.notes[:0] = importer.notes
            if self.page is not None:
                progress("Writing the page")
                self.page.passes, self.page.code = records, recipe.code
                self.page.quantisation = quantisation
                self.page.write(verification)

            progress("Writing the report")
            result = report.Report(
                inputs=emitted.inputs,
                outputs=[self.declared.with_size_names(port) for port in emitted.outputs],
                conditions=[item.text for item in Constraints.of(model).required],
                custom_layers=emitted.custom_layers,
                delegates=emitted.delegates,
                quantisation=quantisation,
                passes=records,
                verification=verification,
                folder=folder.path,
                usage=self.target.usage(folder.path, emitted),
                **lineage.report_fields(options, scratch, hashes),
            )
            report.write_report(result, scratch)
            if verification.status not in ("passed", "skipped"):
                message = f"{verification.message}\n{_keep(scratch, folder)}{html.pointer(options)}"
                raise VerificationError(message, replace(result, folder=folder.failed().path))
            folder.publish(scratch)
        return result

    def _compile(self, model: ir.Model) -> list[PassRecord]:
        """Run the passes, with dumps if they are asked for, and add a way out to any error."""
        dumps, pending = None, [item.name for item in self.plan.passes]
        if self.options.dump_passes is not None:
            from irconv.debug.dumps import Dumps

            dumps = Dumps(self.options.dump_passes, self.source.files)

        def observe(model: ir.Model, record: PassRecord | None) -> None:
            if dumps is not None:
                dumps.write(model, record)
            if self.page is not None:
                self.page.add_dump(model)
            if record is not None:
                del pending[0]
            if pending:
                count = len(self.plan.passes)
                progress(f"Pass {count - len(pending) + 1} of {count}: {pending[0]}")

        try:
            return compile(model, self.plan, observe)
        except UnsupportedError as error:
            if any(self.target.objection(node) is NO_ENTRY for node in walk(model.graph)):
                raise error.reworded(f"{error}\n{_EXTEND}") from error
            raise
        except (IrconvError, MemoryError, OSError):
            raise
        except Exception as error:
            if pending and self._rerun(self.importer.enter).avoids_crash(pending[0]):
                error.add_note(f"The passes run through with --skip-pass {pending[0]}.")
            raise

    def _verify(
        self, verifier: Verifier, folder: Path, emitted: Emitted, recipe: Recipe
    ) -> Verification:
        progress("Verifying")
        files = verifier.files(folder, emitted)
        result = verifier.check(files)
        self.definitions.check(verifier, result)
        if result.status == "inconclusive":
            result.message += "\nTo build it unchecked, use --no-verify."
        if self.options.trainable and not self.target.trains:
            result.training = TrainingCheck.without_mode(self.target.name)
        if result.status == "failed" or self.page is not None:
            from irconv.debug import code, locating
            from irconv.driver import blame

            progress("Comparing every tensor")
            written = code.Code(folder, recipe.code, emitted.tensors)
            trace = locating.locate(result, verifier, files, written)
            if self.page is not None:
                self.page.trace = trace
            if result.status == "failed" and result.blame is None:
                entered = (
                    self.importer.enter if self.definitions.operators else verifier.reference.graph
                )
                blame.assign(result, verifier, self._rerun(entered))
        return result

    def _rerun(self, entered: Callable[[], ir.Model]) -> Rerun:
        from irconv.driver.blame import Rerun

        def lifted() -> ir.Model:
            model = entered()
            model.meta["declared"] = self.declared
            if training.KEY in model.meta:  # the verifier's copy has no marks to settle
                self.importer.settle_training(model)
            return self.importer.lift(model)

        return Rerun(lifted, self.plan)


@contextlib.contextmanager
def _noting(stage: str) -> Iterator[None]:
    """Tell a bug report in which stage it crashed."""
    try:
        yield
    except IrconvError:
        raise
    except Exception as error:
        error.add_note(stage)
        raise


def _keep(scratch: Path, folder: OutputFolder) -> str:
    """Set a failed build aside, and say where."""
    failed = folder.failed()
    try:
        failed.publish(scratch)
    except (UsageError, OSError) as error:
        return f"The build was not kept: {error}"
    return f"The build is kept in {failed.path}."
