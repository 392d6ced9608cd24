"""Measure irconv against a floor and against hand-written models, and print Markdown tables."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import conversion, lite, result
from benchmarks.isolation import isolated
from benchmarks.models import KERAS_MODELS

PARTS = ("conversion", "result", "lite")
PACKAGES = (
    "irconv",
    "torch",
    "tensorflow",
    "keras",
    "transformers",
    "onnxruntime",
    "ai-edge-litert",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default, all")
    parser.add_argument(
        "--target", choices=[*result.MODELS, *lite.MODELS], help="measure only this target"
    )
    parser.add_argument(
        "--model", choices=[*result.MODELS["torch"], *KERAS_MODELS], help="only this model"
    )
    options = parser.parse_args()

    cases = {
        part: [
            (model, target)
            for target, models in module.MODELS.items()
            for model in models
            if options.part in (None, part)
            and options.target in (None, target)
            and options.model in (None, model)
        ]
        for part, module in zip(PARTS, (conversion, result, lite), strict=True)
    }
    if not any(cases.values()):
        parser.error("no benchmark has this part, target and model; docs/speed.md lists them")

    print(_setting())
    with tempfile.TemporaryDirectory(prefix="irconv-benchmarks-") as scratch:
        folder = Path(scratch)
        if chosen := cases["conversion"]:
            _table(conversion.HEADINGS, (conversion.row(*case, folder) for case in chosen))
        if chosen := cases["result"]:
            _table(result.HEADINGS, (isolated(result.row, *case, folder) for case in chosen))
        if chosen := cases["lite"]:
            _table(lite.HEADINGS, (isolated(lite.row, *case, folder) for case in chosen))


def _setting() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return f"{machine}; Python {platform.python_version()}, {versions}."


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row is printed as soon as it is measured."""

    def show(cells: Sequence[str]) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    print()
    show(headings)
    show(["---"] * 2 + ["---:"] * (len(headings) - 2))
    for row in rows:
        show(row)


if __name__ == "__main__":
    main()
