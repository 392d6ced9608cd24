"""What the checks run: built files, a second model, or a model that was given weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from irconv.core.interfaces.source import Source
from irconv.verification.graph_runtime import Tensors
from irconv.verification.inputs.values import Feed


@dataclass(frozen=True)
class Results:
    outputs: list[Any]
    inner: Tensors


@dataclass(frozen=True)
class OwnGraph:
    """The graph of a model that was not built from the source."""

    model: ir.Model
    inputs: Sequence[ir.Value]  # in the order of the source's
    tensors: Callable[[Feed, Sequence[str]], Tensors]  # by its own names, on the source's inputs
    uncut: Source | None = None  # set if its framework could not run it between these ports


class Runner(Protocol):
    """Inputs and results are in the source's layout. `load` and `run` may raise `ChildError`."""

    noun: str  # in messages
    label: str  # in the report
    pairs_are_guessed: bool  # whether an inner tensor may be taken for the wrong one
    takes_fewer_sizes: bool  # whether it may raise an error at all sizes but the first

    def has_tensor(self, name: str) -> bool:
        """Whether it can give the source's inner tensor."""

    def graph(self) -> OwnGraph | None: ...

    def load(self, inner: Iterable[str]) -> None:
        """From now on, runs also give those of the inner tensors that it holds."""

    def run(self, feed: Feed) -> Results: ...
