"""The commands. Each calls the public function of its name, and shows the result."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from irconv import api, backends
from irconv.cli import batching, display, findings, flags, terminal
from irconv.cli.flags import Debug, Json
from irconv.core.errors import UsageError, VerificationError
from irconv.driver import context

_ParsingError: Any = typer.BadParameter.__base__  # Typer does not export it


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """With `--json`, an unknown or a missing flag is answered in JSON too."""
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except _ParsingError as error:
            if as_json:
                terminal.print_json({"error": UsageError(error.format_message()).to_json()})
            raise


app = typer.Typer(
    cls=_Commands,
    help="Compile a neural network to PyTorch, Keras, TensorFlow or ONNX, and check the numbers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts several times sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(batching.app)


def _model(name: str, text: str) -> Any:
    return Argument(metavar=name, readable=False, help=text)


def _target(text: str) -> Any:
    return Option("--target", "-t", metavar="TARGET", help=text)


def _output(form: str, text: str) -> Any:
    return Option("--output", "-o", metavar=form, help=text)


Source = Annotated[
    Path,
    _model("SOURCE", "An ONNX, Keras, TensorFlow or PyTorch model, or a class as in net.py:Net."),
]


def _run(
    call: Callable[..., Any],
    given: dict[str, Any],
    show: Callable[[Any], None],
    as_json: bool,
    debug: bool,
    show_mismatch: Callable[[Any], None] = lambda report: None,
) -> None:
    with terminal.failures(debug, as_json):
        keywords = flags.keywords(given)
        try:
            with terminal.working(debug) as listener, context.reporting_to(listener):
                result = call(**keywords)
        except VerificationError as error:
            if error.report is not None and not as_json:
                show_mismatch(error.report)
            raise
        if as_json:
            terminal.print_json(result.to_json() if hasattr(result, "to_json") else result)
        else:
            show(result)


@app.command()
@flags.like(api.build)
def build(
    source: Source,
    target: Annotated[str, _target(f"{', '.join(backends.NAMES)}.")],
    output: Annotated[Path | None, _output("DIR", "By default <source stem>_<target>.")] = None,
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Compile a model, and check the result against it."""
    show = functools.partial(display.summary, page=given["html"], dumps=given["dump_passes"])
    _run(functools.partial(api.build, source, target, output), given, show, as_json, debug)


@app.command()
@flags.like(api.verify)
def verify(
    source: Source,
    other: Annotated[Path, _model("OTHER", "A built folder, edited or not, or a second model.")],
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Check a built folder or a second model, and name the first tensor that differs."""
    show = functools.partial(display.verdict, page=given["html"])
    _run(functools.partial(api.verify, source, other), given, show, as_json, debug)


@app.command()
@flags.like(api.transfer)
def transfer(
    source: Source,
    into: Annotated[str, Option(metavar="SPEC", help="net.py:Net, a Keras file or a hub folder.")],
    output: Annotated[
        Path, _output("FILE", "A .pt or .safetensors for PyTorch, a .weights.h5 for Keras.")
    ],
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Put a model's weights into one that you wrote, and check that they agree."""
    call = functools.partial(api.transfer, source, into, output)
    _run(call, given, findings.transfer, as_json, debug, show_mismatch=findings.transfer)


@app.command()
@flags.like(api.inspect)
def inspect(
    source: Annotated[Path, _model("SOURCE", "Anything that build takes, or a built folder.")],
    target: Annotated[str | None, _target("List all that it cannot take.")] = None,
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Show a model's ports, operators, parameters, FLOPs and blocks."""
    _run(functools.partial(api.inspect, source, target), given, findings.inspection, as_json, debug)


@app.command()
@flags.like(api.diff)
def diff(
    a: Annotated[Path, _model("A", "A model, a pass's dump or a built folder.")],
    b: Annotated[Path, _model("B", "Another, in any format.")],
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Show the nodes that were added, removed or changed, whatever their names and order."""
    _run(functools.partial(api.diff, a, b), given, findings.difference, as_json, debug)


@app.command()
@flags.like(api.reduce)
def reduce(
    source: Source,
    target: Annotated[str, _target("The one whose build fails.")],
    output: Annotated[Path, _output("FILE", "The small ONNX file.")],
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Shrink a model that is refused, crashes or mismatches to a few nodes that still do."""
    call = functools.partial(api.reduce, source, target, output)
    _run(call, given, findings.reduction, as_json, debug)


@app.command("passes")
@flags.like(api.list_passes)
def list_passes(*, as_json: Json = False, debug: Debug = False, **given: Any) -> None:
    """List the passes, in their default order."""
    _run(api.list_passes, given, display.passes, as_json, debug)


@app.command("ops")
@flags.like(api.list_ops)
def list_ops(
    target: Annotated[str | None, _target("Show one, with its limits.")] = None,
    *,
    as_json: Json = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """List the operators, and how each target takes them."""
    _run(functools.partial(api.list_ops, target), given, display.operators, as_json, debug)
