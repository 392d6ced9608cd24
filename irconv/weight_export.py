"""A build of the `npy` target, which takes the source's weights and no graph."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path

import numpy as np

from irconv import dumps, lineage, report
from irconv.backends import npy
from irconv.core.errors import SourceError, VerificationError
from irconv.core.provenance import WeightOrigin
from irconv.core.source import Source
from irconv.core.target import Emitted
from irconv.options import Options
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.recipe import Recipe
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


def export(
    source: Source,
    weights: dict[str, np.ndarray],
    options: Options,
    hashes: lineage.SourceHashes,
    scratch: Path,
    folder: Path,
) -> report.Report:
    """Write into `scratch`, which will become `folder`."""
    if not weights:
        raise SourceError(f"{source.title} holds no weights.")
    notes = list(source.notes)  # those on the weights, before `lower` replaces them
    if options.dump_passes is not None:
        tidy(model := source.lower())
        dumps.Dumps(options.dump_passes, source.files).write(dumps.FIRST, lift(model))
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
    result = report.Report(
        irconv_version=importlib.metadata.version("irconv"),
        target=options.target,
        inputs=[],
        outputs=[],
        custom_layers=[],
        passes=[],
        verification=verification,
        options=lineage.options_of(options),
        libraries=lineage.libraries(),
        files=report.hash_files(scratch),
        sources=hashes.results(),
        folder=folder,
        usage=npy.usage(folder),
    )
    report.write_report(result, scratch)
    if options.html is not None:
        from irconv.debug.page import Page

        Page(options.html, f"{source.title} to npy").write(verification)
    return result
