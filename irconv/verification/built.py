"""The written files, loaded in a child as a user would load them, seen in the source's layout."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from irconv import backends, plugins
from irconv.core import axes, dtypes
from irconv.core.axes import Perm
from irconv.core.interfaces.target import Emitted, RunMode, Target
from irconv.core.interfaces.trainee import Plan, Step, Trainee, Weight
from irconv.verification import pool
from irconv.verification.graph_runtime import LOAD_SECONDS
from irconv.verification.inputs.values import Feed
from irconv.verification.runner import Results, Runner
from irconv.verification.workers import ChildError, Profile, Worker


def profile(target: Target | None, sees_gpu: bool = False) -> Profile:
    """The kind of child process that runs the target's files, or else a second model."""
    if target is None:
        return Profile(("irconv.core.onnx_io.runtime",))
    if target.name in backends.NAMES:
        return Profile((), sees_gpu, target.name)
    return Profile((type(target).__module__, *target.run_modules), sees_gpu)


class BuiltFiles(Runner):
    noun, label = "built model", "built files"
    is_narrowed = False  # whether its float ports may be narrower than the source's
    _mode = b""  # pickled apart, so that the child's main thread does the imports
    _preloaded: tuple[list[str] | None, ChildError | None] = None, None

    def __init__(
        self, worker: Worker, target: Target, folder: Path, emitted: Emitted, seconds: float
    ) -> None:
        self._worker, self._folder = worker, folder.resolve()
        self.emitted, self._seconds, self.target = emitted, seconds, target

    @contextlib.contextmanager
    def in_mode(self, mode: RunMode) -> Iterator[BuiltFiles]:
        """The same files, run in one of the target's other modes."""
        other = copy.copy(self)
        other._mode = pickle.dumps(mode.load)
        other.noun, other.label = f"{self.noun} {mode.name}", f"{self.label} {mode.name}"
        with contextlib.ExitStack() as stack:
            if mode.needs_gpu:
                other._worker = pool.acquire(profile(self.target, sees_gpu=True))
                stack.callback(pool.release, other._worker)
            yield other

    def has_tensor(self, name: str) -> bool:
        return name in self.emitted.tensors

    def save_from_source(self, file: str) -> None:
        """Replace the saved model in `file` by the one that `model.py` loads."""
        self._worker.ask("save_from_source", self._folder, file, seconds=LOAD_SECONDS)

    def preload(self, inner: Iterable[str]) -> None:
        """Load ahead of time. An error is kept, and raised by the next `load`."""
        try:
            self.load(inner)
            self._preloaded = list(inner), None
        except ChildError as error:
            self._preloaded = list(inner), error

    def load(self, inner: Iterable[str]) -> None:
        emitted, inner = self.emitted, list(inner)
        (loaded, error), self._preloaded = self._preloaded, (None, None)
        if error is not None:
            raise error
        if loaded != inner:
            ports = [[port.name for port in side] for side in (emitted.inputs, emitted.outputs)]
            places = {name: emitted.tensors[name].place for name in inner if self.has_tensor(name)}
            self._ask_to_load("load_built", self._mode, self._folder, ports, places)

    def _ask_to_load(self, request: str, *arguments: Any) -> Any:
        target = self.target.name, plugins.current().files
        seconds = max(LOAD_SECONDS, self._seconds)
        return self._worker.ask(request, *target, *arguments, seconds=seconds)

    def run(self, feed: Feed) -> Results:
        emitted = self.emitted
        arrays = list(map(to_built_layout, feed, (port.perm for port in emitted.inputs)))
        if self.is_narrowed:
            with np.errstate(over="ignore"):
                ports = zip(arrays, emitted.inputs, strict=True)
                arrays = [
                    x.astype(port.dtype) if dtypes.is_float(port.dtype) else x for x, port in ports
                ]
        outputs, inner = self._worker.ask("run", arrays, seconds=self._seconds)
        if self.is_narrowed:
            outputs = [y.astype(np.float32) if _is_half(y) else y for y in outputs]
        perms = dict(enumerate(port.perm for port in emitted.outputs))
        return Results(
            [to_source_layout(array, perms.get(index)) for index, array in enumerate(outputs)],
            {name: to_source_layout(x, emitted.tensors[name].perm) for name, x in inner.items()},
        )

    def trainee(self) -> BuiltTrainee | None:
        """Load the files in training mode. Returns None if the target has none."""
        loaded = self._ask_to_load("load_trainee", self._folder)
        return loaded and BuiltTrainee(self._worker, self.emitted, self._seconds, *loaded)


@dataclass
class BuiltTrainee(Trainee):
    """The built files as they train in the child, seen in the source's layout."""

    _worker: Worker
    _emitted: Emitted
    _seconds: float
    framework: str
    _weights: dict[str, Weight]

    def weights(self) -> dict[str, Weight]:
        return self._weights

    def step(self, plan: Plan) -> Step:
        step: Step = self._ask("step", plan)
        inputs, perms = self._emitted.inputs, [port.perm for port in self._emitted.outputs]
        if len(step.outputs) == len(perms):
            step.outputs = list(map(to_source_layout, step.outputs, perms))
        gradients = step.input_gradients.items()
        step.input_gradients = {i: to_source_layout(x, inputs[i].perm) for i, x in gradients}
        return step

    def not_finite(self, plan: Plan) -> tuple[bool, list[str]]:
        """Whether an output has NaN or infinity, and the weights whose gradients do."""
        return self._ask("not_finite", plan)

    def _ask(self, request: str, plan: Plan) -> Any:
        perms = [port.perm for port in self._emitted.inputs]
        feeds = [list(map(to_built_layout, feed, perms)) for feed in plan.feeds]
        plan = replace(plan, feeds=feeds, perms=[port.perm for port in self._emitted.outputs])
        # A backward pass costs as much as two forward ones.
        return self._worker.ask(request, plan, seconds=self._seconds * (len(feeds) + 2))


def _is_half(tensor: Any) -> bool:
    return dtypes.is_half(getattr(tensor, "dtype", None))


def to_built_layout(array: np.ndarray, perm: Perm | None) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(perm)) if perm else array


def to_source_layout(array: Any, perm: Perm | None) -> Any:
    """Undo `perm`. An array of the wrong rank is left for the comparison to reject."""
    if isinstance(array, np.generic):
        return np.asarray(array)
    return array.transpose(axes.inverse(perm)) if perm and np.ndim(array) == len(perm) else array
