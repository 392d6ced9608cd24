"""Reads a TensorFlow graph whose ports are not plain, by following the front end's own advice."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import onnx_ir as ir

from irconv.core.errors import IrconvError, UsageError
from irconv.driver.load import Importer
from irconv.options import SourceOptions


@dataclass
class LikelyPorts:
    """What to pass to a build, as far as the graph tells."""

    inputs: list[str] = field(default_factory=list)
    output_tensors: list[str] = field(default_factory=list)
    fix: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None  # why the model cannot be read even so

    def flags(self) -> list[str]:
        """The ports as words for the command line."""
        fixed = [f"{name}={value}" for name, value in self.fix.items()]
        groups = {"--input": self.inputs, "--output-tensor": self.output_tensors, "--fix": fixed}
        return [word for flag, texts in groups.items() for text in texts for word in (flag, text)]

    def take(self, error: IrconvError) -> bool:
        """Add what the error advises, and say whether any of it is new."""
        before = self.flags()
        for flag, text in error.suggestions:
            names = self.inputs if flag == "--input" else self.output_tensors
            if flag == "--fix":
                name, _, value = text.rpartition("=")
                self.fix[name] = value
            elif flag in ("--input", "--output-tensor") and text not in names:
                names.append(text)
        return self.flags() != before


def read(given: object, importer: Importer) -> tuple[ir.Model | None, LikelyPorts | None]:
    """The entered model. Ports come with it only if they had to be guessed."""
    likely, options = LikelyPorts(), importer.options
    try:
        return importer.enter(), None
    except UsageError as error:
        # For a PyTorch model the suggested shapes are only guesses.
        if importer.source.framework == "torch" or not likely.take(error):
            raise
    while True:
        try:
            model = Importer(given, _with(options, likely)).enter()
        except IrconvError as error:
            if not likely.take(error):
                likely.obstacle = str(error)
                return None, likely
        else:
            if not (options.inputs or likely.inputs):
                likely.inputs = [str(value.name) for value in model.graph.inputs]
            return model, likely


def _with(options: SourceOptions, likely: LikelyPorts) -> SourceOptions:
    return dataclasses.replace(
        options,
        inputs=(*options.inputs, *likely.inputs),
        output_tensors=(*options.output_tensors, *likely.output_tensors),
        fix={**options.fix, **likely.fix},
    )
