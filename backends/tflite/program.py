"""A TFLite model between its lowering and its file. The steps in between rewrite these objects."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from irconv.core.graph import Dim

Shape = tuple[Dim | None, ...]  # free sizes are equal only if they are one symbol

FLOAT = np.dtype(np.float32)
# Stands for a quantiser of the source: it rounds floats to the option `grid`. It is never written.
ROUND_TO_GRID = "ROUND_TO_GRID"


@dataclass(frozen=True)
class Grid:
    """Integers that stand for `(level - zero) * scale`. Several scales go along `axis`."""

    dtype: np.dtype
    scales: tuple[float, ...]
    zero: int = 0
    axis: int = 0

    def steps(self, rank: int) -> np.ndarray:
        """The scales, shaped to broadcast against a tensor of that rank."""
        shape = [-1, *[1] * (rank - self.axis - 1)] if self.scales[1:] else []
        return np.array(self.scales, np.float32).reshape(shape)

    def levels(self, real: np.ndarray) -> np.ndarray:
        """The nearest integers."""
        bounds, steps = np.iinfo(self.dtype), self.steps(real.ndim)
        exact = np.rint(real / steps.astype(np.float64 if bounds.bits > 8 else np.float32))
        return np.clip(exact + self.zero, bounds.min, bounds.max).astype(self.dtype)


@dataclass(eq=False)
class Tensor:
    """A constant has `contents`, which is called late, so that weights stay lazy."""

    dtype: np.dtype
    shape: Shape
    name: str = ""
    contents: Callable[[], np.ndarray] | None = None
    grid: Grid | None = None
    was_quantised: bool = False  # a float weight that the source stores as integers

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int | None:
        """The number of elements, if it is fixed."""
        return volume(self.shape)

    def array(self) -> np.ndarray:
        assert self.contents is not None
        return self.contents()

    def reshaped(self, shape: Sequence[Any]) -> Tensor:
        """A constant in another shape."""
        return replace(self, shape=tuple(shape), contents=lambda: self.array().reshape(shape))


@dataclass(eq=False)
class Operator:
    """`options` are fields of the schema's options for `code`."""

    code: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    node: str = ""  # the source's
    bodies: dict[str, Subgraph] = field(default_factory=dict)  # by the option that holds the index
    is_check: bool = False  # it is there to fail on bad sizes, and nothing reads its result

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are computed."""
        return [x for x in self.inputs if x.contents is None]


@dataclass(eq=False)
class Subgraph:
    """The main one is the whole program."""

    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def nested(self) -> Iterator[Subgraph]:
        """This subgraph, and then all that it calls."""
        yield self
        for operator in self.operators:
            for body in operator.bodies.values():
                yield from body.nested()

    def readers(self) -> dict[Tensor, list[Operator | None]]:
        """Who reads each tensor. None stands for the caller of the subgraph."""
        found: dict[Tensor, list[Operator | None]] = collections.defaultdict(list)
        for operator in self.operators:
            for tensor in operator.inputs:
                found[tensor].append(operator)
        for tensor in self.outputs:
            found[tensor].append(None)
        return found

    def prune(self) -> None:
        """Drop the operators whose results nothing needs."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if operator.is_check or not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]


def constant(contents: Any, dtype: Any = np.int32, name: str = "") -> Tensor:
    """A small constant. Sizes and axes are int32 in TFLite."""
    with np.errstate(over="ignore"):
        held = np.asarray(contents, dtype)
    return Tensor(held.dtype, held.shape, name, lambda: held)


def codes(names: str) -> frozenset[str]:
    """A set of operators, from their names with spaces between them."""
    return frozenset(names.split())


def volume(shape: Sequence[Dim | None]) -> int | None:
    """The product of the sizes, if all are fixed."""
    fixed = [size for size in shape if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(shape) else None


def fixed_target(shape: Sequence[Dim | None]) -> list[int] | None:
    """The constant operand of a RESHAPE to `shape`, if there is one."""
    target = [size if isinstance(size, int) else -1 for size in shape]
    return target if target.count(-1) <= (0 not in target) else None


def same_size(a: Dim | None, b: Dim | None) -> bool:
    return a is not None and a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))
