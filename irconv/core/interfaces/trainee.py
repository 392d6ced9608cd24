"""A model that can take a step of training: a source, or what a build wrote.

Random numbers are fixed and recorded, so that a step can be repeated, also in another framework.
"""

from __future__ import annotations

import abc
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import numpy as np

from irconv.core.axes import Perm

Arrays = dict[str, np.ndarray]

# A draw's level is the value of a uniform draw. A mask drops everything at LOW, else nothing.
LOW, HIGH = 0.0, 1 - 2**-10
_LIBRARIES = ("contextlib", "irconv", "jax", "keras", "tensorflow", "tf_keras", "torch")
_NEAR_ZERO = 1e-6  # times the jitter: how far a weight of exactly 0 moves, so that kinks show


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer of a model."""

    name: str  # the first of its names, if it is tied
    shape: tuple[int, ...]
    is_trainable: bool


@dataclass(frozen=True)
class Draw:
    """One use of random numbers. The kind "layer" is a stock layer that was switched off."""

    kind: Literal["mask", "uniform", "normal", "layer", "other"]
    count: int  # of independent numbers
    rate: float | None = None  # of a mask: the share that it drops, if all places have the same
    name: str = ""  # of the layer's class, or of the other operator
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the layer
    owner: str = ""  # the innermost layer or module
    place: str = ""  # the file and line in the model's own code


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The inputs and settings of one step. Each step starts from the model as it was loaded."""

    feeds: Sequence[list[np.ndarray]]  # those after the first only update the statistics
    backward: bool = True
    watched: Sequence[int] = ()  # the inputs whose gradient is wanted
    perms: Sequence[Perm | None] = ()  # of the outputs' axes, against the source's
    levels: Mapping[int, float] = field(default_factory=dict)  # by the draw's number; else HIGH
    biased_variance: bool = False  # whether running variances divide by n rather than n - 1
    jitter: float = 0.0  # the relative change of the weights and watched inputs; it has a sign
    seed: int = 0  # of the jitter

    def cotangent(self, index: int, shape: Sequence[int]) -> np.ndarray:
        """Random weights for an output in the loss. A softmax's plain sum has no gradient."""
        perm = self.perms[index] if index < len(self.perms) else None
        order = perm if perm and len(perm) == len(shape) else range(len(shape))
        own = [shape[axis] for axis in np.argsort(order)]
        values = np.random.default_rng([1, index]).standard_normal(own, np.float32)
        return np.array(values.transpose(order), order="C")

    def jittered(self, array: np.ndarray, index: int) -> np.ndarray:
        """The array with small random changes, which show how much rounding matters."""
        if not self.jitter:
            return array
        rng = np.random.default_rng([2, self.seed, index])
        change = self.jitter * rng.standard_normal(array.shape, np.float32)
        return np.asarray(array + change * np.where(array == 0, _NEAR_ZERO, array), array.dtype)

    def inputs(self) -> list[np.ndarray]:
        """Copies of the first feed, with the watched inputs jittered."""
        return [
            np.array(self.jittered(x, 2**20 + index) if index in self.watched else x, order="C")
            for index, x in enumerate(self.feeds[0])
        ]


@dataclass
class Step:
    """The results of a step. Weights go by `Weight.name`; those with no gradient are left out."""

    outputs: list[np.ndarray]
    draws: list[Draw]
    gradients: Arrays = field(default_factory=dict)
    input_gradients: dict[int, np.ndarray] = field(default_factory=dict)
    updates: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # from, to
    loss: float = 0.0  # the sum of Keras's `model.losses`
    loss_gradients: Arrays = field(default_factory=dict)
    constrained: list[Arrays] = field(default_factory=list)  # how far each probe was moved


class Trainee(abc.ABC):
    """A model in training mode, whose steps verification compares with another's."""

    framework: str

    @abc.abstractmethod
    def weights(self) -> dict[str, Weight]:
        """The parameters and buffers, under every name that they have."""

    @abc.abstractmethod
    def step(self, plan: Plan) -> Step:
        """Run one step, and leave the model and the process as they were."""

    def padding_ids(self) -> list[int]:
        """The rows of embeddings that get no gradient."""
        return []

    def unswitched(self) -> list[str]:
        """The layers whose dropped behaviours could not be switched off."""
        return []


class NoTraining(Exception):
    """There is nothing to compare training with. The text is a clause that says why."""


class Recorder:
    """Fixes the random draws of one forward pass, and records which layer made each."""

    def __init__(self, owners: Mapping[int, str], levels: Mapping[int, float]) -> None:
        """`owners` has the paths of the model's layers, by their ids."""
        self._owners, self._levels = owners, levels
        self.draws: list[Draw] = []

    def callers(self) -> list[Any]:
        """The layers that are running, the innermost first."""
        held = (x.f_locals.get("self") for x in _frames() if "self" in x.f_code.co_varnames[:1])
        return [item for item in held if id(item) in self._owners]

    def owner(self) -> str:
        """The path of the innermost layer that is running."""
        return next((self._owners[id(layer)] for layer in self.callers()), "")

    def level(self, kind: Any, count: int, merges: bool = False, **details: Any) -> float:
        """Record a draw and return its level. With `merges`, a repeat counts only once."""
        draw = Draw(kind, count, owner=self.owner(), place=_own_place(), **details)
        if not (merges and self.draws[-1:] == [draw]):
            self.draws.append(draw)
        return self._levels.get(len(self.draws) - 1, HIGH)

    def normal(self, count: int) -> float:
        """Record a normal draw and return its fixed value, which differs from its square."""
        return 3 * self.level("normal", count) - 1.5


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _own_place() -> str:
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        if module.endswith(".trainee") and frame.f_code.co_name == "step":
            break
        if module.partition(".")[0] not in _LIBRARIES:
            return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
    return ""
