"""The report of a transfer."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

SCHEMA = 1


@dataclass(frozen=True)
class Filled:
    """One of the user's weights, and where its numbers came from."""

    weight: str
    shape: tuple[int, ...]
    sources: list[str]
    how: str


@dataclass(frozen=True)
class Unmatched:
    """A weight that has no counterpart on the other side."""

    side: Literal["model", "source"]
    weight: str
    reason: str


@dataclass(frozen=True)
class Difference:
    """One way in which the user's model differs from the source."""

    layers: list[str]  # the user's, that differ in this one way
    setting: str
    message: str  # what differs, and the change that would make the models equal
    place: str = ""  # of the first, such as "between bn1 and conv2", if it has no weights


@dataclass
class TransferReport:
    """`irconv transfer --json` prints these fields."""

    weights: list[Filled] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    status: Literal["passed", "failed", "inconclusive"] = "failed"
    message: str = ""
    max_error: float | None = None
    tolerance: float | None = None
    references: list[str] = field(default_factory=list)  # what the source ran in
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)  # one for each run
    notes: list[str] = field(default_factory=list)
    file: Path | None = None
    usage: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self), "file": self.file and str(self.file)}
