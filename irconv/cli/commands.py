"""The commands and their flags."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from irconv import api, backends
from irconv.cli import display, terminal
from irconv.core.errors import UsageError
from irconv.options import Options

app = typer.Typer(
    help="Compile a neural network to PyTorch, Keras, TensorFlow or ONNX, and check the numbers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts several times sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks and the frameworks' logs.")]
Repeated = list[str] | None


def _repeated(flag: str, form: str, text: str) -> Any:
    return Option(flag, metavar=form, help=f"{text} Repeatable.")


@app.command()
def build(
    source: Annotated[Path, Argument(metavar="SOURCE", readable=False, help="An ONNX file.")],
    target: Annotated[
        str, Option("--target", "-t", metavar="TARGET", help=f"{', '.join(backends.NAMES)}.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="By default <source stem>_<target>."),
    ] = None,
    inputs: Annotated[
        Repeated,
        _repeated(
            "--input",
            "NAME[:SHAPE[:DTYPE]]",
            "The inputs in order, as in x:Nx3x200x200. An inner tensor cuts the graph there.",
        ),
    ] = None,
    output_tensors: Annotated[
        Repeated, _repeated("--output-tensor", "NAME", "The outputs in order.")
    ] = None,
    fix: Annotated[Repeated, _repeated("--fix", "NAME=VALUE", "Make an input a constant.")] = None,
    rename: Annotated[
        Repeated, _repeated("--rename", "OLD=NEW", "Rename an input or an output.")
    ] = None,
    io_layout: Annotated[
        Literal["native", "keep"],
        Option(help="Give feature maps the target's layout, or keep the source's."),
    ] = "native",
    passes: Annotated[
        str | None, Option(metavar="A,B", help="Run these passes in place of the default ones.")
    ] = None,
    skip_passes: Annotated[Repeated, _repeated("--skip-pass", "NAME", "Leave a pass out.")] = None,
    dump_passes: Annotated[
        Path | None, Option(metavar="DIR", help="Write the graph after each pass.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Real inputs to verify with, by name.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="X", help="The largest relative error: 1e-3, or 1e-2 for float16."),
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="Where onnxruntime runs the source.")
    ] = "auto",
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="When to give up on a verification run.")
    ] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not check the numbers.")] = False,
    force: Annotated[
        bool, Option("--force", help="Replace DIR even if it holds edited or other files.")
    ] = False,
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
            fix=_pairs("--fix", fix),
            rename=_pairs("--rename", rename),
            io_layout=io_layout,
            passes=None if passes is None else _split([passes]),
            skip_passes=_split(skip_passes or []),
            dump_passes=dump_passes,
            data=data,
            tolerance=tolerance,
            device=device,
            verify=not no_verify,
            timeout=timeout,
            force=force,
        )
        with terminal.working(debug) as progress:
            from irconv import pipeline

            report = pipeline.run(source, options, progress)
        if as_json:
            print(json.dumps(report.to_json(), indent=2))
        else:
            display.summary(report)


@app.command("passes")
def list_passes(as_json: Json = False, debug: Debug = False) -> None:
    """List the passes, in their default order."""
    with terminal.failures(debug):
        passes = api.list_passes()
        if as_json:
            print(json.dumps(passes, indent=2))
        else:
            display.table(
                [item["name"], item["summary"] + " (required)" * item["required"]]
                for item in passes
            )


@app.command("ops")
def list_ops(
    target: Annotated[
        str | None, Option("--target", "-t", metavar="TARGET", help="Show one, with its limits.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List the operators, and how each target takes them."""
    with terminal.failures(debug):
        operators = api.list_ops(target)
        if as_json:
            print(json.dumps(operators, indent=2))
        else:
            display.operators(operators)


def _split(lists: list[str]) -> list[str]:
    return [name.strip() for text in lists for name in text.split(",") if name.strip()]


def _pairs(flag: str, texts: Repeated) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise UsageError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        if name in pairs:
            raise UsageError(f"{flag} names {name!r} twice.")
        pairs[name] = value
    return pairs
