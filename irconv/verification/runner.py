"""What the checks run: built files, a second model, or a model that was given weights."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from irconv.core.interfaces.source import Source
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.values import Feed


@dataclass(frozen=True)
class Results:
    """The outputs of one run in order, and its inner tensors by the source's names."""

    outputs: list[Any]
    inner: Tensors


@dataclass(frozen=True)
class OwnGraph:
    """The graph of a model that was not built from the source."""

    model: ir.Model
    inputs: Sequence[ir.Value]  # in the order of the source's
    tensors: Callable[[Feed, Sequence[str]], Tensors]  # by its own names, on the source's inputs
    uncut: Source | None = None  # set if its framework could not run it between these ports


class Runner(abc.ABC):
    """A model under test, seen in the source's layout. `load` and `run` may raise `ChildError`."""

    noun: str  # what messages call it
    label: str  # what the report calls it
    pairs_are_guessed = False  # whether an inner tensor may be paired with the wrong one
    takes_fewer_sizes = False  # whether it may reject every size but the first

    def has_tensor(self, name: str) -> bool:
        """Whether it can return this inner tensor of the source."""
        return False

    def graph(self) -> OwnGraph | None:
        """Its own graph, or None if it was built from the source's."""
        return None

    def load(self, inner: Iterable[str]) -> None:  # noqa: B027  (not all need loading)
        """Make later runs also return those of the inner tensors that it has."""

    @abc.abstractmethod
    def run(self, feed: Feed) -> Results: ...
