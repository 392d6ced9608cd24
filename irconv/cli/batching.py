"""The batch command."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from irconv.batching.summary import BatchReport, BuildResult
from irconv.cli import display, flags, terminal

app = typer.Typer()


@app.command()
def batch(
    manifest: Annotated[
        Path,
        Argument(
            metavar="MANIFEST",
            readable=False,
            help="A TOML file: [[build]] tables with source, target and build's other options.",
        ),
    ],
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", metavar="N", help="Builds at once: 1, or all that a cluster takes."),
    ] = None,
    rerun_failed: Annotated[
        bool, Option("--rerun-failed", help="Leave out what the last run built, if unchanged.")
    ] = False,
    summary: Annotated[
        Path | None, Option(metavar="FILE", help="By default <manifest stem>.summary.json.")
    ] = None,
    junit: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the summary as JUnit XML.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Build on a Dask cluster with shared storage.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Let the summaries replace files of another kind.")
    ] = False,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Run many builds, each in its own process."""
    with terminal.failures(debug, as_json):
        from irconv.batching import running

        request = running.Request(
            manifest=manifest,
            jobs=jobs,
            rerun_failed=rerun_failed,
            summary=summary,
            junit=junit,
            scheduler=scheduler,
            force=force,
            debug=debug,
        )
        with _progress(scheduler, debug) as progress:
            report = running.run(request, progress)
        if as_json:
            terminal.print_json(report.to_json())
        else:
            rows = [[x.status, x.output, _detail(x)] for x in report.builds]
            display.table([*rows, ["summary", str(report.file), ""]])
        if report.failed:
            for line in f"error: {running.failures(report)}".split("\n"):
                print(terminal.printable(line[: terminal.LONGEST_LINE]), file=sys.stderr)
            sys.exit(report.exit_code)


@contextlib.contextmanager
def _progress(
    scheduler: str | None, debug: bool
) -> Iterator[Callable[[BatchReport, BuildResult | None], None]]:
    """A line on standard error as each build ends, and on a terminal a bar below them."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Building", total=None)

    def show(report: BatchReport, build: BuildResult | None) -> None:
        due = [x for x in report.builds if not x.reused]
        done = sum(x.status != "pending" for x in due)
        bar.update(task, completed=done, total=len(due))
        if build is None:
            place = f", on the workers of {scheduler}" if scheduler else ""
            line = f"{len(due)} of {len(report.builds)} builds to run{place}"
        else:
            line = f"[{done}/{len(due)}] {build.status} {build.output}"
            line += f" in {build.seconds:.1f} s" if build.seconds else ""
        console.print(terminal.printable(line))

    logging.disable(logging.NOTSET if debug else logging.CRITICAL)  # Dask logs what it also raises
    try:
        with bar:
            yield show
    finally:
        logging.disable(logging.NOTSET)


def _detail(build: BuildResult) -> str:
    if build.status == "failed":
        return f"exit {build.exit_code}"
    text = "not verified" if build.max_error is None else f"largest error {build.max_error:.1e}"
    return f"{text}, from the run before" if build.reused else text
