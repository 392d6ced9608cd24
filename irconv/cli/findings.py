"""The results of inspect, diff, reduce and transfer, as people read them."""

from __future__ import annotations

import collections
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from irconv.cli import display
from irconv.cli.terminal import printable

if TYPE_CHECKING:
    from irconv.debug.difference import Change, DiffReport
    from irconv.driver.inspection import InspectReport, Part
    from irconv.driver.reduce.search import ReduceReport
    from irconv.matching.result import TransferReport

MOST_NAMES = 4  # in one line; --json has them all
WIDTH = 86


def inspection(result: InspectReport) -> None:
    """The result of `irconv inspect`."""
    rows = [("source", result.source)]
    if likely := result.likely:
        rows.append(("ports", "The graph does not tell them. Likely:"))
        rows += _labelled("", [shlex.join(likely.flags()), *(likely.obstacle or "").splitlines()])
    if result.parameters is not None:
        rows += [("input", display.port_text(port)) for port in result.inputs]
        rows += [("output", display.port_text(port)) for port in result.outputs]
        counts = ", ".join(f"{count}\0{name}" for name, count in result.operators.items())
        lines = textwrap.wrap(f"{sum(result.operators.values()):,} in all: {counts}", WIDTH)
        rows += _labelled("operators", [line.replace("\0", " ") for line in lines])
        rows.append(("parameters", f"{result.parameters:,} ({_si(result.parameter_bytes)}B)"))
        sizes = ", ".join(f"{name}={size}" for name, size in result.flops_at.items())
        text = _si(result.flops).strip() + (f" at {sizes}" if sizes else "")
        if result.flops_uncounted:
            text += f", without {result.flops_uncounted} nodes that only a run could count"
        rows.append(("FLOPs", text))
        rows += _labelled("blocks", _blocks(result.blocks))
    if result.unsupported is not None:
        lines = "\n".join(_with_names(x.problem, x.nodes) for x in result.unsupported).splitlines()
        rows += _labelled("unsupported", lines or [f"nothing, for {result.target}"])
    display.table(rows)


def _blocks(parts: Sequence[Part]) -> Iterator[str]:
    """One line for each kind, and below it what all of that kind hold."""
    kinds = collections.defaultdict(list)
    for part in parts:
        kinds[part.kind].append(part)
    for kind, alike in kinds.items():
        names = [part.name for part in alike if part.name]
        size = sum(part.parameters for part in alike)
        yield _with_names(f"{len(alike)} {kind}, {size:,} parameters", names)
        yield from (f"  {line}" for line in _blocks([x for part in alike for x in part.blocks]))


def difference(result: DiffReport) -> None:
    """The result of `irconv diff`."""
    lines = []
    for sign, lone in (("-", result.removed), ("+", result.added)):
        for item in lone:
            lines.append(
                _with_names(f"{sign} {item.operator} {item.name!r}", item.reads, ", after")
            )
    for node in result.changed:
        renamed = f", now {node.new_name!r}" if node.new_name != node.name else ""
        lines += [f"~ {node.operator} {node.name!r}{renamed}", *map(_change, node.changes)]
    counts = f"{len(result.removed)} removed, {len(result.added)} added, {len(result.changed)}"
    summary = "The same graph and weights:" if result.same else f"{counts} changed,"
    print("\n".join(map(printable, [*lines, f"{summary} {result.unchanged} nodes unchanged."])))


def _change(change: Change) -> str:
    if change.before != change.after:
        return f"    {change.what}: {change.before or 'unset'} -> {change.after or 'unset'}"
    size = change.largest_difference
    return f"    {change.what}: {change.before} differs" + (f" by up to {size:.3g}" if size else "")


def reduction(result: ReduceReport) -> None:
    """The result of `irconv reduce`."""
    rows = [("wrote", ", ".join(str(path) for path in (result.file, result.data) if path))]
    left = f"{result.nodes_before} -> {result.nodes_after}: {', '.join(result.operators)}"
    rows.append(("nodes", textwrap.shorten(left, WIDTH, placeholder=" ...")))
    rows += _labelled(result.failure, result.message.splitlines())
    rows += [("note", note) for note in result.notes]
    display.table([*rows, ("repeat", result.command)])


def _labelled(label: str, lines: Iterable[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _with_names(text: str, names: Sequence[str], joint: str = ":") -> str:
    if names:
        text += f"{joint} {', '.join(map(repr, names[:MOST_NAMES]))}"
    return f"{text} and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else text


def _si(count: int | None) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{(count or 0) / 1000**power:.4g} {' kMGTP'[power].strip()}"


def transfer(report: TransferReport) -> None:
    """Where each weight came from, and what is left over."""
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
