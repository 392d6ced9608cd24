"""The commands and their flags."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from irconv import api, backends, command
from irconv.cli import batching, display, examining, flags, terminal, transferring
from irconv.cli.flags import Debug, Json, Repeated, repeated
from irconv.core.errors import VerificationError
from irconv.options import CheckOptions, Options, SourceOptions

app = typer.Typer(
    help="Compile a neural network to PyTorch, Keras, TensorFlow or ONNX, and check the numbers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts several times sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(examining.app)
app.add_typer(transferring.app)
app.add_typer(batching.app)


@app.command()
def build(
    source: flags.Source,
    target: Annotated[
        str, Option("--target", "-t", metavar="TARGET", help=f"{', '.join(backends.NAMES)}.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="By default <source stem>_<target>."),
    ] = None,
    inputs: flags.Inputs = None,
    output_tensors: flags.OutputTensors = None,
    fix: flags.Fix = None,
    rename: flags.Rename = None,
    weights: flags.Weights = None,
    arguments: flags.Arguments = None,
    custom_objects: flags.CustomObjects = None,
    trust: flags.Trust = False,
    assume: flags.Assume = None,
    signature: flags.Signature = None,
    trainable: Annotated[
        bool, Option("--trainable", help="Build a model that trains as the source does.")
    ] = False,
    drop_training: Annotated[
        Repeated,
        repeated("--drop-training", "NAME", "Let a layer's inexpressible training behaviour go."),
    ] = None,
    io_layout: Annotated[
        Literal["native", "keep"],
        Option(help="Give feature maps the target's layout, or keep the source's."),
    ] = "native",
    passes: Annotated[
        str | None, Option(metavar="A,B", help="Run these passes in place of the default ones.")
    ] = None,
    skip_passes: Annotated[Repeated, repeated("--skip-pass", "NAME", "Leave a pass out.")] = None,
    dump_passes: Annotated[
        Path | None, Option(metavar="DIR", help="Write the graph after each pass.")
    ] = None,
    data: flags.Data = None,
    tolerance: flags.Tolerance = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not check the numbers.")] = False,
    force: Annotated[
        bool, Option("--force", help="Replace DIR or the page even if edited or not irconv's.")
    ] = False,
    edit: flags.Edit = None,
    plugin_files: flags.Plugins = None,
    html: flags.Html = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compile a model, and check the result against it."""
    with terminal.failures(debug):
        options = Options(
            target=target,
            output=output,
            inputs=inputs or (),
            output_tensors=output_tensors or (),
            fix=flags.pairs("--fix", fix),
            rename=flags.pairs("--rename", rename),
            weights=weights,
            arguments=flags.literals("--argument", arguments),
            custom_objects=custom_objects or {},
            trust=trust,
            assume=assume or (),
            signature=signature,
            trainable=trainable,
            drop_training=drop_training or (),
            io_layout=io_layout,
            passes=None if passes is None else flags.names([passes]),
            skip_passes=flags.names(skip_passes),
            dump_passes=dump_passes,
            data=data,
            tolerance=tolerance,
            device=device,
            verify=not no_verify,
            timeout=timeout,
            force=force,
            edit=edit,
            html=html,
        )
        with _json_of_failure(as_json), terminal.working(debug) as progress:
            from irconv import pipeline

            options.check_page([source], plugin_files or ())
            with command.running(plugin_files, options):
                report = pipeline.run(source, options, progress)
        if as_json:
            print(json.dumps(report.to_json(), indent=2))
        else:
            display.summary(report, html)


@app.command()
def verify(
    source: flags.Source,
    other: Annotated[
        Path,
        Argument(
            metavar="OTHER",
            readable=False,
            help="A built folder, edited or not, or a second model in any form that SOURCE takes.",
        ),
    ],
    inputs: flags.Inputs = None,
    output_tensors: flags.OutputTensors = None,
    fix: flags.Fix = None,
    rename: flags.Rename = None,
    weights: flags.Weights = None,
    arguments: flags.Arguments = None,
    custom_objects: flags.CustomObjects = None,
    trust: flags.Trust = False,
    assume: flags.Assume = None,
    signature: flags.Signature = None,
    other_inputs: Annotated[
        Repeated, repeated("--other-input", "NAME[:SHAPE[:DTYPE]]", "--input for OTHER.")
    ] = None,
    other_outputs: Annotated[
        Repeated, repeated("--other-output-tensor", "NAME", "--output-tensor for OTHER.")
    ] = None,
    other_fix: Annotated[
        Repeated, repeated("--other-fix", "NAME=VALUE", "--fix for OTHER.")
    ] = None,
    other_weights: Annotated[
        Path | None, Option(metavar="FILE", help="--weights for OTHER.")
    ] = None,
    other_arguments: Annotated[
        Repeated, repeated("--other-argument", "NAME=VALUE", "--argument for OTHER.")
    ] = None,
    data: flags.Data = None,
    tolerance: flags.Tolerance = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = None,
    edit: flags.Edit = None,
    plugin_files: flags.Plugins = None,
    html: flags.Html = None,
    force: flags.Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check a built folder or a second model, and name the first tensor that differs."""
    with terminal.failures(debug):
        with _json_of_failure(as_json), terminal.working(debug) as progress:
            options = CheckOptions.of(
                inputs=inputs,
                output_tensors=output_tensors,
                fix=flags.pairs("--fix", fix),
                rename=flags.pairs("--rename", rename),
                weights=weights,
                arguments=flags.literals("--argument", arguments),
                custom_objects=custom_objects,
                trust=trust,
                assume=assume,
                signature=signature,
                data=data,
                tolerance=tolerance,
                device=device,
                timeout=timeout,
                edit=edit,
                html=html,
                force=force,
            )
            other_options = SourceOptions.of(
                inputs=other_inputs,
                output_tensors=other_outputs,
                fix=flags.pairs("--other-fix", other_fix),
                weights=other_weights,
                arguments=flags.literals("--other-argument", other_arguments),
            )
            from irconv import verifying

            options.check_page([source, other, other_weights], plugin_files or ())
            with command.running(plugin_files, options, other_options):
                result = verifying.run(source, other, options, other_options, progress)
        if as_json:
            print(json.dumps(result.to_json(), indent=2))
        else:
            display.verdict(result, html)


@app.command("passes")
def list_passes(
    plugin_files: flags.Plugins = None, as_json: Json = False, debug: Debug = False
) -> None:
    """List the passes, in their default order."""
    with terminal.failures(debug):
        passes = api.list_passes(plugins=plugin_files or ())
        if as_json:
            print(json.dumps(passes, indent=2))
        else:
            display.table(
                [item["name"], item["summary"] + (" (required)" if item["required"] else "")]
                for item in passes
            )


@app.command("ops")
def list_ops(
    target: Annotated[
        str | None, Option("--target", "-t", metavar="TARGET", help="Show one, with its limits.")
    ] = None,
    plugin_files: flags.Plugins = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List the operators, and how each target takes them."""
    with terminal.failures(debug):
        operators = api.list_ops(target, plugins=plugin_files or ())
        if as_json:
            print(json.dumps(operators, indent=2))
        else:
            display.operators(operators)


@contextlib.contextmanager
def _json_of_failure(as_json: bool) -> Iterator[None]:
    """A verdict is a result, even where it ends the command."""
    try:
        yield
    except VerificationError as error:
        if as_json and error.report is not None:
            print(json.dumps(error.report.to_json(), indent=2))
        raise
