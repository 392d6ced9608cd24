"""What the user asked for, checked as far as it can be without the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from irconv import output_file
from irconv.core import paths, privacy
from irconv.core.errors import UsageError
from irconv.verification.result import Settings

_NAMES = ("inputs", "output_tensors", "assume", "drop_training", "passes", "skip_passes")
_PATHS = ("weights", "custom_objects", "output", "dump_passes", "data", "html")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Those that bear on the imported graph. `irconv.build` describes each field."""

    inputs: Sequence[str] = ()
    output_tensors: Sequence[str] = ()
    fix: Mapping[str, Any] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    weights: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    custom_objects: Mapping[str, Any] | Path = field(default_factory=dict)
    trust: bool = False
    assume: Sequence[str] = ()
    signature: str | None = None
    trainable: bool = False
    drop_training: Sequence[str] = ()
    edit: str | Callable[[Any], object] | None = None

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From keywords as users write them: None for a default, text for a path or one name."""
        fields = {key: item for key, item in given.items() if item is not None}
        for key, item in fields.items():
            if key in _NAMES:
                fields[key] = (item,) if isinstance(item, str) else tuple(item)
            elif key in _PATHS and not isinstance(item, Mapping):
                fields[key] = paths.usable(item)
        return cls(**fields)

    def __post_init__(self) -> None:
        for flag, path in (("--weights", self.weights), ("--custom-objects", self.custom_objects)):
            if isinstance(path, Path) and not path.is_file():
                raise UsageError(f"{flag}: there is no file {path}.")
        if self.drop_training and not self.trainable:
            raise UsageError("--drop-training is for a build with --trainable.")
        for name, value in self.fix.items():
            if isinstance(value, str) and value == privacy.WITHHELD:
                raise UsageError(
                    f"The folder does not store the value of --fix {name}, as it may be private.\n"
                    "Give the build's --fix again."
                )


@dataclass(frozen=True, kw_only=True)
class CheckOptions(SourceOptions):
    """Those of a verification."""

    verify: bool = True
    data: Path | None = None
    tolerance: float | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout: float | None = None
    html: Path | None = None
    force: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--device", self.device, ("auto", "cpu", "cuda"))
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise UsageError(f"--tolerance takes a number from 0 up, not {self.tolerance}.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout takes a positive number of seconds, not {self.timeout}.")
        if self.verify and self.data is not None and not self.data.is_file():
            raise UsageError(f"--data: there is no file {self.data}.")
        if self.html is not None:
            output_file.check_kind(self.html, "web page of irconv's", _is_page, self.force)

    def check_page(self, models: Iterable[object], plugins: str | Path | Iterable[Any]) -> None:
        """Refuse a page in the place of a file that the command reads, even with `force`."""
        if self.html is None or not self.html.exists() or _is_page(self.html):
            return
        plugins = [plugins] if isinstance(plugins, str | Path) else plugins
        given = [*models, *plugins, self.weights, self.custom_objects, self.data, self.edit]
        for text in (str(item) for item in given if isinstance(item, str | Path)):
            for path in map(Path, filter(None, (text, text.rpartition(":")[0]))):  # net.py:Net
                page, place = self.html.resolve(), path.resolve()
                # The files of a checkpoint, and external data, add to the model's name.
                if page.is_relative_to(place) or str(page).startswith(f"{place}."):
                    raise UsageError(
                        f"{self.html} is one of the files being read. Choose another --html."
                    )

    @property
    def settings(self) -> Settings:
        return Settings(self.data, self.tolerance, self.device, self.timeout)

    @property
    def page_line(self) -> str:
        """For the end of a message."""
        return f"\nThe page is {self.html}." if self.html else ""


@dataclass(frozen=True, kw_only=True)
class Options(CheckOptions):
    """Those of a build."""

    target: str
    output: Path | None = None
    io_layout: Literal["native", "keep"] = "native"
    passes: Sequence[str] | None = None
    skip_passes: Sequence[str] = ()
    dump_passes: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--io-layout", self.io_layout, ("native", "keep"))


def _is_page(path: Path) -> bool:
    start = output_file.head(path)
    return start.startswith(b"<!DOCTYPE html>") and b'<header id="verdict"' in start


def check_choice(flag: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise UsageError(f"{flag} takes {', '.join(choices[:-1])} or {choices[-1]}, not {given!r}.")
