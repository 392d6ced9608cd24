"""The transfer command."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from irconv import command
from irconv.cli import display, flags, terminal
from irconv.matching.result import TransferReport
from irconv.options import CheckOptions

app = typer.Typer()


@app.command()
def transfer(
    source: flags.Source,
    into: Annotated[
        str,
        Option(metavar="SPEC", help="Your PyTorch or Keras class or factory, as in net.py:Net."),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .pt or .safetensors for PyTorch, a .weights.h5 for Keras.",
        ),
    ],
    into_arguments: Annotated[
        flags.Repeated,
        flags.repeated("--into-argument", "NAME=VALUE", "A Python literal for SPEC."),
    ] = None,
    mapping: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Says which layer is which, where the dataflow does not."),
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
    edit: flags.Edit = None,
    plugin_files: flags.Plugins = None,
    data: flags.Data = None,
    tolerance: flags.Tolerance = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = None,
    force: flags.Force = False,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Put a model's weights into one that you wrote, and check that they agree."""
    with terminal.failures(debug):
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
            edit=edit,
            data=data,
            tolerance=tolerance,
            device=device,
            timeout=timeout,
            force=force,
        )
        given = flags.literals("--into-argument", into_arguments)
        with terminal.working(debug) as progress:
            from irconv.matching import steps

            request = steps.Request(
                source=source,
                into=into,
                options=options,
                output=output,
                into_arguments=given,
                mapping=mapping,
            )
            with command.running(plugin_files, options, arguments=given):
                report = steps.run(request, progress)
        if as_json:
            print(json.dumps(report.to_json(), indent=2))
        else:
            _show(report)
        steps.require_pass(report)


def _show(report: TransferReport) -> None:
    if report.weights:
        rows = [
            [x.weight, str(x.shape), ", ".join(x.sources) or "-", x.how] for x in report.weights
        ]
        display.table([["your weight", "shape", "from", "how"], *rows])
        print()
    owners = {"model": "your", "source": "the source's"}
    facts = [("unmatched", f"{owners[x.side]} {x.weight}: {x.reason}") for x in report.unmatched]
    if report.status == "passed":
        facts = facts or [("unmatched", "nothing, on either side")]
        measured = f"largest error {report.max_error:.1e}, tolerance {report.tolerance:g}"
        facts += [
            ("verified", f"{measured}, against the source in {' and '.join(report.references)}"),
            *(("note", note) for note in report.notes),
            ("written", str(report.file)),
            ("load", str(report.usage)),
        ]
    if facts:
        display.table(facts)
