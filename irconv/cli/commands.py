"""The commands and their flags."""

import ast
import json
import re
from collections.abc import Callable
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
    source: Annotated[
        Path,
        Argument(
            metavar="SOURCE",
            readable=False,
            help="An ONNX, Keras, TensorFlow or PyTorch model, or a class as in net.py:Net.",
        ),
    ],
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
    weights: Annotated[
        Path | None,
        Option(metavar="FILE", help="A state dict or safetensors file for a PyTorch class."),
    ] = None,
    arguments: Annotated[
        Repeated,
        _repeated("--argument", "NAME=VALUE", "A Python literal for a PyTorch class or factory."),
    ] = None,
    custom_objects: Annotated[
        Path | None,
        Option(
            metavar="FILE.py", help="Defines the classes and functions that a Keras file names."
        ),
    ] = None,
    trust: Annotated[
        bool, Option("--trust", help="Allow a file whose loading can run code.")
    ] = False,
    trainable: Annotated[
        bool, Option("--trainable", help="Keep BatchNorm, Dropout and every weight as they are.")
    ] = False,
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
            weights=weights,
            arguments=_literals(_pairs("--argument", arguments, str.partition)),
            custom_objects=custom_objects or {},
            trust=trust,
            trainable=trainable,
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


def _literals(texts: dict[str, str]) -> dict[str, Any]:
    """A bare word is a string, since the shell has eaten its quotes."""
    values = {}
    for name, text in texts.items():
        if text in ("true", "false", "none", "null"):  # as strings, all would count as true
            raise UsageError(f"--argument {name}: write True, False or None, or \"'{text}'\".")
        try:
            values[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError) as error:
            if not re.fullmatch(r"[\w./-]+", text):
                raise UsageError(f"--argument {name}: {text!r} is no Python literal.") from error
            values[name] = text
    return values


def _pairs(
    flag: str, texts: Repeated, split: Callable[[str, str], tuple[str, str, str]] = str.rpartition
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, sign, value = split(text, "=")
        if not (name and sign):
            raise UsageError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        if name in pairs:
            raise UsageError(f"{flag} names {name!r} twice.")
        pairs[name] = value
    return pairs
