"""`irconv diff`: loads two models, dumps or built folders, and compares their graphs."""

from __future__ import annotations

import dataclasses
import os

import onnx_ir as ir

from irconv.core.errors import InapplicableOption, SourceError, UsageError
from irconv.core.files.paths import usable
from irconv.core.interfaces.source import Source
from irconv.core.ops import operators
from irconv.debug.difference import DiffReport, compare
from irconv.driver import built_folder, context
from irconv.driver.load import Importer
from irconv.options import SourceOptions
from irconv.passes.enter.lift import lift


def run(a: object, b: object, options: SourceOptions) -> DiffReport:
    """An option of one format, such as --weights, goes to whichever model has that format."""
    general = dataclasses.replace(
        options, weights=None, arguments={}, custom_objects={}, signature=None
    )
    models, refusals = [], 0
    with context.running(options):
        context.progress("Comparing")
        for given in (a, b):
            if built_folder.is_built(given):
                # The options describe a source, and the folder's report describes its own ports.
                models.append(_enter(*built_folder.as_source(given, SourceOptions())))
                continue
            try:
                models.append(_enter(_graph_of_dump(given), options))
            except InapplicableOption:
                if (refusals := refusals + 1) == 2:
                    raise
                models.append(_enter(_graph_of_dump(given), general))
        # Not strictly: an edit that broke the shapes is just what a user would look for.
        return compare(*(lift(model, strict=False) for model in models))


def _enter(given: object, options: SourceOptions) -> ir.Model:
    importer = Importer(given, options)
    importer.source = _KeepingOwnOperators(importer.source)
    return importer.enter()


def _graph_of_dump(given: object) -> object:
    """A dump's text has no weights, so the graph beside it is read."""
    if not isinstance(given, str | os.PathLike):
        return given
    if (path := usable(given, SourceError)).suffix == ".txt":
        if path.with_suffix(".onnx").is_file():
            return path.with_suffix(".onnx")
        if path.is_file():
            raise UsageError(
                f"There is no {path.with_suffix('.onnx').name} beside {path}.\n"
                "Two text dumps alone can be compared with the system's diff."
            )
    return given


class _KeepingOwnOperators(Source):
    """A dump defines operators such as Linear by functions. Inlined, they would hide a change."""

    def __init__(self, source: Source) -> None:
        self.title, self.files, self.selects_ports = source.title, [], source.selects_ports
        self._source = source

    def lower(self) -> ir.Model:
        model = self._source.lower()
        for key in [key for key in model.functions if key[0] == operators.DOMAIN]:
            del model.functions[key]
        return model
