"""Results as people read them. Text goes to Rich as `Text`, so none of it is read as markup."""

from __future__ import annotations

import collections
import functools
import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irconv.cli.terminal import printable
from irconv.driver.report import Report

if TYPE_CHECKING:
    from irconv.core.interfaces.quantising import Quantisation
    from irconv.core.ports import Port
    from irconv.verification.result import ComparedPair, TrainingCheck, Verification, VerifyReport

wrap = functools.partial(textwrap.wrap, width=86, break_on_hyphens=False)

MOST_PORTS = 8  # a side; ports that moved are all listed
MOST_LAYERS = 3


def summary(report: Report, page: Path | None, dumps: Path | None) -> None:
    """What a build made, and how it was checked."""
    rows = [("built", f"{report.folder} ({report.target})")]
    rows += _ports(report.inputs, report.outputs, "report.json")
    rows += [("requires", condition) for condition in report.conditions]
    if report.passes:  # else it holds weights alone
        if not any(port.perm for port in (*report.inputs, *report.outputs)):
            rows.append(("layout", "every port keeps the source's axes"))
        first, last = report.passes[0], report.passes[-1]
        rows.append(("nodes", f"{first.nodes_before} -> {last.nodes_after}"))
    if dumps is not None:
        rows.append(("dumps", str(dumps)))
        idle = [f"{i:02}-{x.name}" for i, x in enumerate(report.passes, 1) if not x.changed]
        rows += [("", line) for line in wrap(f"changed nothing: {', '.join(idle)}") if idle]
    if report.quantisation is not None:
        rows += _quantised(report.quantisation)
    for name, delegate in report.delegates.items():
        rows.append((name, _left_to_cpu(delegate["unsupported"])))
    rows += _verified(report.verification, page)
    rows += [("" if i else "load", line) for i, line in enumerate(report.usage.split("\n"))]
    table(rows)


def verdict(result: VerifyReport, page: Path | None) -> None:
    """The result of `irconv verify`."""
    table([*_ports(result.inputs, result.outputs, "--json"), *_verified(result, page)])


def _ports(inputs: list[Port], outputs: list[Port], where_all: str) -> list[tuple[str, str]]:
    rows = []
    for side, ports in (("input", inputs), ("output", outputs)):
        shown = [port for index, port in enumerate(ports) if index < MOST_PORTS or port.perm]
        rows += [(side, port_text(port)) for port in shown]
        if len(shown) < len(ports):
            rows.append((side, f"and {len(ports) - len(shown)} more, in {where_all}"))
    return rows


def _quantised(result: Quantisation) -> list[tuple[str, str]]:
    size = f"{result.bytes:,} bytes, {result.bytes / result.float_bytes:.2f} of float32"
    rows = [(result.precision, size)]
    measured = [item for item in result.signals if item.snr is not None]
    lowest = sorted(measured, key=lambda item: item.snr or 0)[:MOST_PORTS]
    rows += [("signal", f"{item.signal}: {item.snr:.1f} dB") for item in lowest]
    noisy = sorted((x for x in result.layers if x.snr is not None), key=lambda x: x.snr or 0)
    rows += [("noisiest", f"{layer.node}: {layer.snr} dB") for layer in noisy[:MOST_LAYERS]]
    if wide := sorted(result.wide, key=lambda x: math.inf if x.snr_alone is None else x.snr_alone):
        share = f"with {1 - result.share:.0%} of the weights"
        count = f"{len(wide)} of {len(result.layers)} layers, {share}"
        names = ", ".join(layer.node for layer in wide[:MOST_LAYERS])
        rows += [("wider", count), ("", f"the costliest: {names}")]
    return rows


def _left_to_cpu(operators: list[dict[str, str]]) -> str:
    if not operators:
        return "the delegate's rules allow every operator"
    counts = collections.Counter(item["operator"] for item in operators)
    names = ", ".join(f"{count} {name}" for name, count in counts.most_common(MOST_PORTS))
    return f"left to the CPU: {names}{', ...' * (len(counts) > MOST_PORTS)} (see report.json)"


def _verified(result: Verification, page: Path | None) -> list[tuple[str, str]]:
    rows = []
    if result.status == "passed":
        measured = f"largest error {result.max_error:.1e}, tolerance {result.tolerance:g}"
        if result.snr is not None:
            measured = f"lowest signal-to-noise ratio {result.snr:g} dB"
        rows.append(
            ("verified", f"{measured}, on {result.provider}" if result.provider else measured)
        )
        if result.framework or len(result.compared) > 1:
            rows += [("", _pairing(pair)) for pair in result.compared]
        if result.method != "direct":
            rows.append(("method", str(result.method)))
        if result.training is not None:
            rows.append(("training", _training(result.training)))
    else:
        rows.append(("verified", "no (--no-verify)"))
    rows += [("note", note) for note in result.notes]
    return [*rows, ("page", str(page))] if page else rows


def _training(check: TrainingCheck) -> str:
    if not check.compared:
        return f"gradients were not compared: {check.reason}"
    text = f"matches the source in the gradients of {check.weights} weight"
    text += "" if check.weights == 1 else "s"
    if check.max_error is not None:
        text += f", largest error {check.max_error:.1e}"
    if check.within_rounding:
        text += f"; rounding in the source explains the {check.within_rounding} largest"
    return text


def _pairing(pair: ComparedPair) -> str:
    error = "" if pair.max_error is None else f": {pair.max_error:.1e}"
    return f"{pair.subject} against {pair.against}{error}"


def port_text(port: Port) -> str:
    """A port's name, dtype and shape, and how they differ from the source's."""
    sizes = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    text = f"{port.name}: {port.dtype} ({'...' if port.shape is None else sizes})"
    if port.name != port.source_name:
        text += f", was {port.source_name}"
    if port.perm:
        text += f", moved to channels {'last' if port.perm[-1] == 1 else 'first'} {port.perm}"
    return text


def passes(found: list[dict[str, Any]]) -> None:
    """The result of `irconv passes`."""
    table([x["name"], x["summary"] + (" (required)" if x["required"] else "")] for x in found)


def operators(support: dict[str, dict[str, dict[str, Any]]]) -> None:
    """There is room for the limits of one target. Those of several are marked."""
    targets = list(next(iter(support.values())))

    def cell(status: str, limits: list[str]) -> str:
        if not limits:
            return status
        return f"{status}*" if len(targets) > 1 else f"{status}, but not with {'; '.join(limits)}"

    rows = [[name, *(cell(**item) for item in row.values())] for name, row in support.items()]
    table([["operator", *targets], *rows])
    if len(targets) > 1:
        print("* with limits, which --target shows")


def table(rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns, the first in bold. Lines are not wrapped, so that code can be pasted."""
    from rich.console import Console
    from rich.text import Text

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    console = Console(soft_wrap=True)
    for row in cells:
        line = Text("".join(map(str.ljust, row, widths)).rstrip())
        line.stylize("bold", 0, len(row[0]))
        console.print(line)
