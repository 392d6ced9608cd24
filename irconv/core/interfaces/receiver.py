"""The interface of a user's own model, which `transfer` fills with weights."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.ports import Port

Arrays = Mapping[str, np.ndarray]


class DoesNotRun(Exception):
    """The model's own code raised an error on some inputs. The text is the cause."""


class Receiver(abc.ABC):
    """A model to fill. Only `adopt` changes the user's object. Feeds use `inputs`' names."""

    framework: str  # "torch" or "keras"
    channels_last: bool  # the framework's default layout
    notes: Sequence[str] = ()  # for the report, on how the weights are stored

    @abc.abstractmethod
    def check_file(self, path: Path) -> None:
        """Refuse a name under which the framework would not read the weights."""

    def writes_folder(self, path: Path) -> bool:
        """Whether `save` makes a folder at this path, and not a file."""
        return False

    def expect_outputs(self, names: Sequence[str]) -> None:  # noqa: B027
        """Learn the source's outputs. A model that always gives more may keep only these."""

    def expect_fixed(self, fix: Mapping[str, Any]) -> None:  # noqa: B027
        """Learn the source's `--fix`. A model with parameters of those names may use it."""

    @abc.abstractmethod
    def inputs(self, wanted: Sequence[Port]) -> list[Port]:
        """The model's input for each of the source's: by name if all names fit, else by position.

        A shape is None where the model does not state one.
        """

    @abc.abstractmethod
    def try_out(self, feed: Arrays) -> None:
        """Run the model once, which creates any lazy weights. May raise `DoesNotRun`."""

    @abc.abstractmethod
    def weights(self) -> dict[str, np.ndarray]:
        """The stored floats, with a shared tensor under its first name only."""

    @abc.abstractmethod
    def parameters(self) -> set[str]:
        """The names in `weights` that start out random, and so must be given a value."""

    @abc.abstractmethod
    def lower(self, weights: Arrays, feed: Arrays) -> ir.Model:
        """The model with these float32 weights, as `Source.lower` gives it, for such inputs."""

    @abc.abstractmethod
    def save(self, weights: Arrays, path: Path) -> None: ...

    @abc.abstractmethod
    def run_saved(self, path: Path, feeds: Sequence[Arrays]) -> list[list[np.ndarray] | DoesNotRun]:
        """Load the file into a fresh model, as its user would, and run that on each feed."""

    @abc.abstractmethod
    def adopt(self, path: Path) -> None:
        """Load the file into the user's own object."""

    @abc.abstractmethod
    def usage(self, path: Path) -> str:
        """How to load the file, in a line of Python."""


Factory = Callable[[], object]


def pair_names(
    wanted: Sequence[Port], own: Sequence[str], needed: Sequence[str]
) -> list[str] | None:
    """Choose one of the model's `own` inputs for each port, or None if they do not fit."""
    for names in ([port.name for port in wanted], list(own[: len(wanted)])):
        if len(names) == len(wanted) and set(needed) <= set(names) <= set(own):
            return names
    return None


def input_flags(feed: Arrays) -> list[str]:
    """The `--input` specifications that describe these arrays."""
    shapes = {name: "x".join(map(str, x.shape)) or "scalar" for name, x in feed.items()}
    return [f"{name}:{shapes[name]}:{x.dtype.name}" for name, x in feed.items()]
