"""Sets of inputs, each with what the imported graph gives for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from irconv.core import dtypes
from irconv.verification.graph_runtime import Stats, Tensors
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.values import Feed


@dataclass(frozen=True)
class Purpose:
    """Why a trial was chosen. At "edge" sizes, a model is allowed to raise an error."""

    category: Literal["ordinary", "values", "sizes", "edge"]
    text: str
    scale: float = 1  # about how large its floats are


ORDINARY, GIVEN = (
    Purpose("ordinary", "ordinary values"),
    Purpose("ordinary", "the values of --data"),
)


@dataclass(frozen=True, eq=False)
class Trial:
    """One set of inputs, with the imported graph's results."""

    feed: Feed
    expected: Tensors
    stats: Stats = field(default_factory=dict)
    purpose: Purpose = ORDINARY
    usual: Tensors = field(default_factory=dict)  # in a hard trial: the first trial's results

    @property
    def is_hard(self) -> bool:
        return self.purpose.category != "ordinary"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.feed]


@dataclass
class TrialSet:
    runs: list[Trial]
    sizes: Sizes  # of the first
    distribution: int | None  # an index into `DISTRIBUTIONS`, or None with --data
    refused: list[tuple[Feed, Purpose]] = field(default_factory=list)  # the graph raises on these
    notes: list[str] = field(default_factory=list)


def is_empty(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.size == 0


def is_floats(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and dtypes.is_inexact(tensor.dtype) and tensor.size > 0


def has_numbers(x: Any) -> bool:
    """False for a tensor without finite values, or with at least 99% NaN."""
    return not is_floats(x) or bool(np.isfinite(x).any() and np.isnan(x).mean() < 0.99)


def has_new_nonfinite(
    tensors: Mapping[str, Any], usual: Mapping[str, Any], names: Iterable[str]
) -> bool:
    """Whether one of the named tensors holds NaN or infinity, and usually does not."""
    return any(
        test(tensors[name]).any() and not (is_floats(usual.get(name)) and test(usual[name]).any())
        for name in names
        if is_floats(tensors.get(name))
        for test in (np.isnan, np.isinf)
    )


def are_informative(tensors: Sequence[Any]) -> bool:
    """Whether the tensors hold several values, so that a wrong model is unlikely to match."""
    if not all(isinstance(x, np.ndarray) and not dtypes.is_text(x.dtype) for x in tensors):
        return True
    seen = set()
    for tensor in tensors:
        finite = tensor[np.isfinite(tensor)]
        if finite.size:
            seen |= {finite.min().item(), finite.max().item()}
    return len(seen) > 1 or (any(seen) and all(tensor.size == 1 for tensor in tensors))


def is_informative(runs: Sequence[Trial], name: str) -> bool:
    return are_informative([run.expected[name] for run in runs])
