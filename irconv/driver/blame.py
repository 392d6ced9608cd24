"""Finds the stage that made a build fail, and a pass whose absence is seen to cure it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from irconv import backends
from irconv.core import provenance
from irconv.core.graph import attributes, kind, present
from irconv.core.interfaces.target import Emitted
from irconv.core.onnx_io import saving
from irconv.core.ports import Port, ports
from irconv.driver.compile import Plan, compile
from irconv.driver.context import progress
from irconv.passes import manager
from irconv.verification import Verification, Verifier
from irconv.verification.result import Blame

MOST_REBUILDS = 3


@dataclasses.dataclass(frozen=True)
class Rerun:
    """What it takes to run the passes of a failed build again."""

    graph: Callable[[], ir.Model]  # as the first pass got it
    plan: Plan

    def without(self, name: str) -> ir.Model:
        """The graph after all other passes."""
        compile(model := self.graph(), self.plan.without(name))
        return model

    def avoids_crash(self, name: str) -> bool:
        """Whether the passes run through once this optional one is skipped."""
        with contextlib.suppress(Exception):
            return not manager.PASSES[name].required and self.without(name) is not None
        return False


def assign(report: Verification, verifier: Verifier, rerun: Rerun) -> None:
    """Set the report's `blame`, and add it to the message."""
    if report.at_fault == "import":
        report.blame = Blame("front end")  # as the message says
    elif report.at_fault == "build" and not verifier.gave_up:
        blame, text, suspects = _search(report, verifier, rerun)
        optional = {item.name for item in rerun.plan.passes if not item.required}
        tried = [name for name in dict.fromkeys(suspects) if name in optional][:MOST_REBUILDS]
        blame.skip_pass = next((name for name in tried if _is_cured(name, verifier, rerun)), None)
        if blame.skip_pass:
            text += f"\nThe build passes with --skip-pass {blame.skip_pass}."
        elif tried:
            text += f"\nSkipping {' or '.join(tried)} does not help."
        report.blame, report.message = blame, f"{report.message}\n{text}"


def _search(report: Verification, verifier: Verifier, rerun: Rerun) -> tuple[Blame, str, list[str]]:
    """The stage, words for it, and the passes that may be involved, the likeliest first."""
    unsure: list[str] = []  # the passes since the last graph that was seen to be right
    suspects: list[str] = []
    makers: list[object] = []
    verdicts: list[bool | None] = []

    def is_wrong(model: ir.Model, record: manager.PassRecord | None) -> bool:
        makers.append(_maker(model, report.first_divergence))
        verdicts.append(_dump_agrees(model, verifier))
        if record is not None:
            progress(f"Looking for the fault: {record.name}")
            if makers[-1] != makers[-2]:
                suspects.insert(0, record.name)
            unsure[:] = [] if verdicts[-1] else [*unsure, record.name]
        return verdicts[-1] is False

    records = compile(rerun.graph(), rerun.plan, is_wrong)
    if verdicts[-1] is False and not records:
        text = "The front end is at fault: the graph is wrong once it is lifted to a newer opset."
        return Blame("front end"), text, []
    if verdicts[-1] is False and len(unsure) == 1:
        text = f"The pass {unsure[0]} is at fault: the graph is right before it, not after."
        return Blame("pass", unsure[0]), text, [*unsure, *suspects]
    target = rerun.plan.goal.target
    if unsure:
        text = f"The stage at fault is unknown: the graph cannot be run after the pass {unsure[0]}."
        return Blame("unknown"), text, suspects
    text = f"The {target.name} back end is at fault: the graph is right after every pass."
    return Blame("back end", target.name), text, [*suspects, "structure"]


def _maker(model: ir.Model, tensor: str | None) -> object:
    """Enough of the node that makes a source tensor to tell whether a pass changed it."""
    for node in model.graph:
        if any(tensor in provenance.sources(value) for value in node.outputs):
            return kind(node), repr(attributes(node)), [str(x.shape) for x in present(node)]
    return None


def _dump_agrees(model: ir.Model, verifier: Verifier) -> bool | None:
    def named(side: list[Port], values: Sequence[ir.Value]) -> list[Port]:
        return [dataclasses.replace(p, name=str(v.name)) for p, v in zip(side, values, strict=True)]

    graph, (inputs, outputs) = model.graph, ports(model)
    emitted = Emitted(named(inputs, list(graph.inputs)), named(outputs, list(graph.outputs)))
    for value in (value for node in graph for value in node.outputs if value.name):
        emitted.locate(value, value.name)
    with _scratch() as folder:
        saving.save(model, folder / "model.onnx")
        return verifier.agrees(verifier.files(folder, emitted, backends.target("onnx")))


def _is_cured(name: str, verifier: Verifier, rerun: Rerun) -> bool:
    progress(f"Building again without {name}")
    with _scratch() as folder, contextlib.suppress(Exception):  # then it is no cure
        emitted = rerun.plan.goal.target.emit(rerun.without(name), folder, "model")
        return verifier.check_files(folder, emitted).status == "passed"
    return False


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="irconv-") as folder:
        yield Path(folder)
