"""What verification is asked for, and what it answers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["passed", "failed", "inconclusive", "skipped"]
Device = Literal["auto", "cpu", "cuda"]

ALLOW_MORE_TIME = "If it is only slow, allow more time with --timeout SECONDS."
ASK_FOR_DATA = "Give real inputs with --data FILE.npz, or build unchecked with --no-verify."


@dataclass(frozen=True)
class Settings:
    data: Path | None = None
    tolerance: float | None = None
    device: Device = "auto"
    timeout: float | None = None  # seconds for one run of one model


@dataclass(frozen=True)
class Comparison:
    """One tensor on one set of inputs."""

    name: str  # the source's
    role: str  # "output", or why an inner tensor was looked at
    error: float | None = None  # None where the measure does not apply
    tolerance: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Pairing:
    """Two of the three forms of a model, compared."""

    subject: str  # "imported graph" or "built files"
    against: str  # "imported graph", or the source's framework
    max_error: float | None
    agrees: bool


@dataclass
class Verification:
    status: Status
    message: str = ""
    reference: str | None = None
    provider: str | None = None
    framework: str | None = None  # in which the source itself ran
    compared: list[Pairing] = field(default_factory=list)
    at_fault: Literal["import", "build", "both"] | None = None
    max_error: float | None = None
    tolerance: float | None = None
    method: str | None = None
    data: str | None = None  # "given" or "generated"
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)  # one for each run
    tensors: list[Comparison] = field(default_factory=list)  # each at its worst
    notes: list[str] = field(default_factory=list)  # what the check could not see

    @staticmethod
    def skipped() -> Verification:
        return Verification("skipped", "Not verified.")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Undecided(Exception):
    """The check can show nothing. The text says why, and what to do."""
