"""The commands that look at models: inspect, diff and reduce."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from irconv import command
from irconv.cli import findings, flags, terminal
from irconv.cli.flags import Debug, Json, Repeated
from irconv.debug import api
from irconv.options import Options

app = typer.Typer()

Trainable = Annotated[bool, Option("--trainable", help="As for build.")]


@app.command()
def inspect(
    source: flags.Source,
    target: Annotated[
        str | None, Option("--target", "-t", metavar="TARGET", help="List all that it cannot take.")
    ] = None,
    inputs: flags.Inputs = None,
    output_tensors: flags.OutputTensors = None,
    fix: flags.Fix = None,
    weights: flags.Weights = None,
    arguments: flags.Arguments = None,
    custom_objects: flags.CustomObjects = None,
    trust: flags.Trust = False,
    assume: flags.Assume = None,
    signature: flags.Signature = None,
    edit: flags.Edit = None,
    trainable: Trainable = False,
    plugin_files: flags.Plugins = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a model's ports, operators, parameters, FLOPs and blocks."""
    with terminal.failures(debug):
        options = _reading(
            inputs,
            output_tensors,
            fix,
            weights,
            arguments,
            custom_objects,
            trust,
            assume,
            signature,
        )
        with terminal.working(debug) as progress:
            progress("Reading the source")
            result = api.inspect(
                source,
                target,
                edit=edit,
                trainable=trainable,
                plugins=plugin_files or (),
                **options,
            )
        _show(result, findings.inspection, as_json)


@app.command()
def diff(
    a: Annotated[Path, Argument(metavar="A", readable=False, help="A model, or a pass's dump.")],
    b: Annotated[Path, Argument(metavar="B", readable=False, help="Another, in any format.")],
    inputs: flags.Inputs = None,
    output_tensors: flags.OutputTensors = None,
    fix: flags.Fix = None,
    weights: flags.Weights = None,
    arguments: flags.Arguments = None,
    custom_objects: flags.CustomObjects = None,
    trust: flags.Trust = False,
    assume: flags.Assume = None,
    signature: flags.Signature = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show the nodes that were added, removed or changed, whatever their names and order."""
    with terminal.failures(debug):
        options = _reading(
            inputs,
            output_tensors,
            fix,
            weights,
            arguments,
            custom_objects,
            trust,
            assume,
            signature,
        )
        with terminal.working(debug) as progress:
            progress("Comparing")
            result = api.diff(a, b, **options)
        _show(result, findings.difference, as_json)


@app.command()
def reduce(
    source: flags.Source,
    target: Annotated[
        str, Option("--target", "-t", metavar="TARGET", help="The one whose build fails.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The small ONNX file.")],
    random_weights: Annotated[
        bool, Option("--random-weights", help="Leave no weight or name of a private model in it.")
    ] = False,
    inputs: flags.Inputs = None,
    output_tensors: flags.OutputTensors = None,
    fix: flags.Fix = None,
    weights: flags.Weights = None,
    arguments: flags.Arguments = None,
    custom_objects: flags.CustomObjects = None,
    trust: flags.Trust = False,
    assume: flags.Assume = None,
    signature: flags.Signature = None,
    edit: flags.Edit = None,
    trainable: Trainable = False,
    io_layout: Annotated[Literal["native", "keep"], Option(help="As for build.")] = "native",
    passes: Annotated[str | None, Option(metavar="A,B", help="As for build.")] = None,
    skip_passes: Annotated[Repeated, flags.repeated("--skip-pass", "NAME", "As for build.")] = None,
    data: flags.Data = None,
    tolerance: flags.Tolerance = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Look for no mismatch.")] = False,
    force: flags.Force = False,
    plugin_files: flags.Plugins = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Shrink a model that is refused, crashes or mismatches to a few nodes that still do."""
    with terminal.failures(debug):
        options = Options.of(
            **_reading(
                inputs,
                output_tensors,
                fix,
                weights,
                arguments,
                custom_objects,
                trust,
                assume,
                signature,
            ),
            target=target,
            output=output,
            edit=edit,
            trainable=trainable,
            io_layout=io_layout,
            passes=None if passes is None else flags.names([passes]),
            skip_passes=flags.names(skip_passes),
            data=data,
            tolerance=tolerance,
            device=device,
            timeout=timeout,
            verify=not no_verify,
            force=force,
        )
        with terminal.working(debug) as progress:
            from irconv.debug import reduction

            with command.running(plugin_files, options):
                result = reduction.run(source, options, random_weights, progress)
        _show(result, findings.reduction, as_json)


def _reading(
    inputs: Repeated,
    output_tensors: Repeated,
    fix: Repeated,
    weights: Path | None,
    arguments: Repeated,
    custom_objects: Path | None,
    trust: bool,
    assume: flags.Repeated,
    signature: str | None,
) -> dict[str, Any]:
    return {
        "inputs": inputs,
        "output_tensors": output_tensors,
        "fix": flags.pairs("--fix", fix),
        "weights": weights,
        "arguments": flags.literals("--argument", arguments),
        "custom_objects": custom_objects,
        "trust": trust,
        "assume": assume or (),
        "signature": signature,
    }


def _show(result: Any, for_people: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        for_people(result)
