"""What the user asked of a build, checked as far as it can be without the model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from irconv import backends
from irconv.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Options:
    """`irconv.build` describes each field."""

    target: str
    output: Path | None
    inputs: Sequence[str]
    output_tensors: Sequence[str]
    fix: Mapping[str, Any]
    rename: Mapping[str, str]
    weights: Path | None
    arguments: Mapping[str, Any]
    custom_objects: Mapping[str, Any] | Path
    trust: bool
    trainable: bool
    io_layout: Literal["native", "keep"]
    passes: Sequence[str] | None
    skip_passes: Sequence[str]
    dump_passes: Path | None
    data: Path | None
    tolerance: float | None
    device: Literal["auto", "cpu", "cuda"]
    verify: bool
    timeout: float | None
    force: bool

    def __post_init__(self) -> None:
        check_choice("--target", self.target, backends.NAMES)
        check_choice("--io-layout", self.io_layout, ("native", "keep"))
        check_choice("--device", self.device, ("auto", "cpu", "cuda"))
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise UsageError(f"--tolerance takes a number from 0 up, not {self.tolerance}.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout takes a positive number of seconds, not {self.timeout}.")
        for flag, path in (("--weights", self.weights), ("--custom-objects", self.custom_objects)):
            if isinstance(path, Path) and not path.is_file():
                raise UsageError(f"{flag}: there is no file {path}.")
        if self.verify and self.data is not None and not self.data.is_file():
            raise UsageError(f"--data: there is no file {self.data}.")


def check_choice(flag: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise UsageError(f"{flag} takes {', '.join(choices[:-1])} or {choices[-1]}, not {given!r}.")
