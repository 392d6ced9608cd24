"""The settings of a verification, and its result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from irconv.core.files.user_data import Data

if TYPE_CHECKING:
    from irconv.core.ports import Port

Status = Literal["passed", "failed", "inconclusive", "skipped"]
Aspect = Literal["values", "shape", "dtype"]
Device = Literal["auto", "cpu", "cuda"]

ASK_FOR_DATA = "Give real inputs with --data FILE.npz."


@dataclass(frozen=True)
class Settings:
    data: Data | None = None
    tolerance: float | None = None
    device: Device = "auto"
    timeout: float | None = None  # seconds for one run of one model
    precision: str | None = None
    min_snr: float | None = None


@dataclass(frozen=True)
class Comparison:
    """The result for one tensor on one set of inputs."""

    name: str  # the source's
    role: str  # "output", or why an inner tensor was looked at
    error: float | None = None  # None where the measure does not apply
    tolerance: float | None = None
    problem: str | None = None  # a phrase for the user; None if the tensor matches
    differs_in: Aspect | None = None  # set whenever `problem` is


@dataclass(frozen=True)
class ComparedPair:
    """The result for two of: the source's framework, the imported graph, the built files."""

    subject: str  # "imported graph" or "built files"
    against: str  # "imported graph", or the source's framework
    max_error: float | None
    agrees: bool


@dataclass
class Divergence:
    """The first tensor that differs."""

    tensor: str  # the source's name
    node: str | None
    operator: str | None
    error: float | None
    problem: str
    unseen: list[str]  # the nodes just before it whose results could not be compared
    module: str | None = None  # the node's, where its name does not say
    counterpart: str | None = None  # its node in a second model
    layer: str | None = None  # in model.py, where it has no expression of its own
    line: int | None = None  # of model.py
    code: str | None = None
    call: int | None = None  # which run of that line, from 1, where it runs several times
    line_is_certain: bool = True  # edits can leave it in doubt

    def __str__(self) -> str:
        maker = f", from {self.operator} {self.node!r}" if self.operator else ""
        maker += f" in the module {self.module!r}" if self.module else ""
        lines = [f"The first tensor that differs is {self.tensor!r}{maker}: {self.problem}."]
        if self.unseen:
            more = f" and {len(self.unseen) - 4} more" if len(self.unseen) > 4 else ""
            lines.append(
                "The cause may also be just before it, where nothing could be compared: "
                f"{', '.join(self.unseen[-4:])}{more}."
            )
        if self.counterpart:
            lines.append(f"In the other model it comes from {self.counterpart}.")
        if self.layer:
            lines.append(f"It is the result of the layer {self.layer}.")
        if self.line:
            run = f", in call {self.call} of its block" if self.call else ""
            doubt = "" if self.line_is_certain else "probably "
            lines.append(f"It is {doubt}computed in model.py, line {self.line}{run}: {self.code}")
        return "\n".join(lines)


@dataclass
class Blame:
    """The stage of a build that made it fail."""

    stage: Literal["front end", "pass", "back end", "plugin", "unknown"]
    name: str | None = None  # of the pass, the target or the plugin's operator
    skip_pass: str | None = None  # a build without it was seen to pass


@dataclass(frozen=True)
class TrainingCheck:
    """The result of checking a trainable build in training mode."""

    compared: bool = False  # whether its gradients are the source's
    reason: str | None = None  # why that was not shown, as a clause
    weights: int = 0  # how many weights had their gradient compared
    max_error: float | None = None  # of those gradients, unless they are zero but for rounding
    within_rounding: int = 0  # how many exceed the tolerance only by what rounding explains

    @staticmethod
    def without_mode(target: str) -> TrainingCheck:
        return TrainingCheck(reason=f"the {target} target has no training mode")


@dataclass
class Verification:
    """The verdict on a model, with what was measured."""

    status: Status
    message: str = ""
    reference: str | None = None
    provider: str | None = None
    framework: str | None = None  # in which the source itself ran
    compared: list[ComparedPair] = field(default_factory=list)
    at_fault: Literal["import", "build", "other", "both"] | None = None
    max_error: float | None = None
    tolerance: float | None = None
    method: str | None = None
    data: str | None = None  # "given" or "generated"
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)  # one for each run
    aims: list[str] = field(default_factory=list)  # for each run, what its inputs were chosen for
    tensors: list[Comparison] = field(default_factory=list)  # the worst comparison of each tensor
    notes: list[str] = field(default_factory=list)  # what the check could not see
    divergence: Divergence | None = None
    blame: Blame | None = None
    training: TrainingCheck | None = None  # None unless a trainable build got that far
    snr: float | None = None  # dB; the lowest seen, where `--precision` is lossy

    @property
    def first_divergence(self) -> str | None:
        """The source's name of the first tensor that differs."""
        return self.divergence.tensor if self.divergence else None

    @staticmethod
    def skipped() -> Verification:
        return Verification("skipped", "Not verified.")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"first_divergence": self.first_divergence}


@dataclass
class VerifyReport(Verification):
    """What `irconv.verify` gives: the verdict, and the ports of what was checked."""

    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)


class Inconclusive(Exception):
    """The check can show neither a match nor a mismatch. The text says why."""
