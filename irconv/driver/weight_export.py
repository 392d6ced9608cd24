"""A build of the `npy` target, which takes the source's weights and no graph."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from irconv.backends import npy
from irconv.core.errors import SourceError, VerificationError
from irconv.core.interfaces.source import Source
from irconv.core.interfaces.target import Emitted
from irconv.core.provenance import WeightOrigin
from irconv.debug import dumps
from irconv.driver import context, html, lineage, report
from irconv.driver.load import Importer
from irconv.driver.output_folder import OutputFolder
from irconv.driver.recipe import Recipe
from irconv.options import Options
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification.result import Divergence, Verification


def compare(weights: dict[str, np.ndarray], names: dict[str, str], folder: Path) -> Verification:
    """`names` has the weight that each file holds."""
    result = Verification(
        "failed", reference="the source's weights", method="direct", tolerance=0.0
    )
    paths = {name: path for path, name in names.items()}
    for name, weight in weights.items():
        try:
            is_same = np.array_equal(
                np.load(folder / paths[name]), npy.storable(weight), equal_nan=True
            )
        except (KeyError, OSError, ValueError, EOFError):
            is_same = False
        if not is_same:
            problem = f"{paths.get(name, 'The folder')} does not read back as the weight {name!r}"
            result.message = f"{problem}."
            result.divergence = Divergence(name, None, None, None, problem, [])
            return result
    result.status, result.max_error = "passed", 0.0
    return result


def run(importer: Importer, options: Options, hashes: lineage.Hashes) -> report.Report:
    """Build the `npy` folder."""
    source = importer.source
    OutputFolder.of(source, options).check()
    context.progress("Reading the source")
    weights = source.weights()
    folder = OutputFolder.of(source, options)  # by now all its files are known
    hashes.add(importer.roles)
    with folder.scratch() as scratch:
        verification = _write(source, weights, options, scratch)
        result = report.Report(
            verification=verification,
            folder=folder.path,
            usage=npy.usage(folder.path),
            **lineage.report_fields(options, scratch, hashes),
        )
        report.write_report(result, scratch)
        if page := html.start(options, f"{source.title} to npy"):
            page.write(verification)
        folder.publish(scratch)
    return result


def _write(
    source: Source, weights: dict[str, np.ndarray], options: Options, scratch: Path
) -> Verification:
    if not weights:
        raise SourceError(f"{source.title} holds no weights.")
    notes = list(source.notes)  # those on the weights, before `lower` replaces them
    if options.dump_passes is not None:
        tidy(model := source.lower())
        dumps.Dumps(options.dump_passes, source.files).write(lift(model), None)
    paths = npy.write(weights, scratch)
    origins = {path: WeightOrigin(name) for name, path in paths.items()}
    report.write_provenance(
        Emitted([], [], weights=origins), Recipe.of(options, (), scratch), scratch
    )
    verification = Verification.skipped()
    if options.verify:
        verification = compare(weights, {path: name for name, path in paths.items()}, scratch)
        if verification.status != "passed":
            raise VerificationError(verification.message)
    verification.notes[:0] = notes
    return verification
