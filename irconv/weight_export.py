"""A build of the `npy` target, which takes the source's weights and no graph."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path

import numpy as np

from irconv import dumps, report
from irconv.backends import npy
from irconv.core.errors import SourceError, VerificationError
from irconv.core.provenance import WeightOrigin
from irconv.core.source import Source
from irconv.core.target import Emitted
from irconv.options import Options
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification.result import Verification


def export(
    source: Source, weights: dict[str, np.ndarray], options: Options, scratch: Path, folder: Path
) -> report.Report:
    """Write into `scratch`, which will become `folder`."""
    if not weights:
        raise SourceError(f"{source.title} holds no weights.")
    if options.dump_passes is not None:
        tidy(model := source.lower())
        dumps.Dumps(options.dump_passes, source.files).write(dumps.FIRST, lift(model))
    paths = npy.write(weights, scratch)
    origins = {path: WeightOrigin(name) for name, path in paths.items()}
    report.write_provenance(Emitted([], [], weights=origins), scratch)
    verification = Verification.skipped()
    if options.verify:
        for name, path in paths.items():
            if not np.array_equal(np.load(scratch / path), weights[name], equal_nan=True):
                raise VerificationError(f"{path} does not read back as the weight {name!r}.")
        verification = Verification(
            "passed",
            reference="the source's weights",
            method="direct",
            max_error=0.0,
            tolerance=0.0,
        )
    result = report.Report(
        irconv_version=importlib.metadata.version("irconv"),
        target=options.target,
        inputs=[],
        outputs=[],
        custom_layers=[],
        passes=[],
        verification=verification,
        files=report.hash_files(scratch),
        folder=folder,
        usage=npy.usage(folder),
    )
    report.write_report(result, scratch)
    return result
