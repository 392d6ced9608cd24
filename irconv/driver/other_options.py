"""Which of the options of `verify` a second model gets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from irconv.core.errors import IrconvError, UsageError
from irconv.driver.load import Importer
from irconv.options import CheckOptions, SourceOptions
from irconv.passes.enter.cut import cut


def shared_out(
    given: object, other: object, options: CheckOptions, own: SourceOptions
) -> tuple[CheckOptions, SourceOptions]:
    """An option that only one kind of model takes goes to the model of that kind."""
    source = Importer(given, SourceOptions()).source
    with named_in_errors():
        second = Importer(other, SourceOptions()).source
    own = replace(own, trust=options.trust)
    if second.framework == "torch" and source.framework != "torch":
        weights, arguments = own.weights or options.weights, own.arguments or options.arguments
        own = replace(own, weights=weights, arguments=arguments)
        options = replace(options, weights=None, arguments={})
    if "keras" in (second.framework or "") and second.files:
        own = replace(own, custom_objects=own.custom_objects or options.custom_objects)
        if "keras" not in (source.framework or "") or not source.files:
            options = replace(options, custom_objects={})
    return options, own


def cut_alike(other: ir.Model, model: ir.Model, options: SourceOptions, own: SourceOptions) -> None:
    """Where the other model has the tensors at which the source is cut, it is cut there too."""
    names = set(ir.convenience.create_value_mapping(other.graph, include_subgraphs=False))
    inputs, outputs = (
        [str(value.name) for value in side] for side in (model.graph.inputs, model.graph.outputs)
    )
    if not options.inputs or own.inputs or not names.issuperset(inputs):
        inputs = []
    if not options.output_tensors or own.output_tensors or not names.issuperset(outputs):
        outputs = []
    fixed = {x: value for x, value in options.fix.items() if x in names and x not in own.fix}
    if inputs or outputs or fixed:
        del other.meta["labels"]
        cut(other, inputs, outputs, fixed, {})


@contextlib.contextmanager
def named_in_errors() -> Iterator[None]:
    """Say in any error that it is about the other model."""
    try:
        yield
    except IrconvError as error:
        message = f"In the other model: {error}"
        if isinstance(error, UsageError):
            message += "\nIts flags are --other-input, --other-output-tensor and so on."
        raise error.reworded(message) from error
