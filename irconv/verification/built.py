"""The written files, loaded in a child as a user would load them, seen in the source's layout."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from irconv import plugins
from irconv.core import axes
from irconv.core.axes import Perm
from irconv.core.interfaces.target import Emitted, Target
from irconv.core.interfaces.trainee import Plan, Weight
from irconv.verification.graph_runtime import LOAD_SECONDS
from irconv.verification.inputs.values import Feed
from irconv.verification.runner import Results
from irconv.verification.workers import ChildError, Profile, Worker


def profile(target: Target | None, sees_gpu: bool = False) -> Profile:
    if target is None:
        return Profile(("irconv.core.onnx_io.runtime",))
    return Profile((type(target).__module__, *target.run_modules), sees_gpu)


class BuiltFiles:
    noun, label = "built model", "built files"
    pairs_are_guessed = takes_fewer_sizes = False
    _loader: tuple[str, ...] = ("load",)
    _preloaded: tuple[list[str] | None, ChildError | None] = None, None

    def __init__(
        self, worker: Worker, target: Target, folder: Path, emitted: Emitted, seconds: float
    ) -> None:
        self._worker, self._folder = worker, folder.resolve()
        self.emitted, self._seconds, self.target = emitted, seconds, target

    def on(self, device: str, worker: Worker) -> BuiltFiles:
        """The same files, in a child that sees that device."""
        moved = self._loaded_by(("load_on", device), f"on {device}")
        moved._worker = worker
        return moved

    def in_predict(self) -> BuiltFiles:
        """The same files, run by Keras's `predict`."""
        return self._loaded_by(("load_to_predict",), "in predict")

    def _loaded_by(self, loader: tuple[str, ...], how: str) -> BuiltFiles:
        other = copy.copy(self)
        other._loader, other.noun, other.label = loader, f"{self.noun} {how}", f"{self.label} {how}"
        return other

    def has_tensor(self, name: str) -> bool:
        """Whether the source's tensor is still there, after all the passes."""
        return name in self.emitted.tensors

    def graph(self) -> None:
        """What a build writes comes from the source's own graph."""

    def save_from_source(self, file: str) -> None:
        self._worker.ask("save_from_source", self._folder, file, seconds=LOAD_SECONDS)

    def preload(self, inner: Iterable[str]) -> None:
        """Do the next `load` now. That call then only tells how it went."""
        try:
            self.load(inner)
            self._preloaded = list(inner), None
        except ChildError as error:
            self._preloaded = list(inner), error

    def load(self, inner: Iterable[str]) -> None:
        """From now on, runs also give those of the inner tensors that are there."""
        emitted, inner = self.emitted, list(inner)
        (loaded, error), self._preloaded = self._preloaded, (None, None)
        if error is not None:
            raise error
        if loaded == inner:
            return
        self._worker.ask(
            "load_built",
            self.target.name,
            plugins.current().files,
            self._loader,
            self._folder,
            [port.name for port in emitted.inputs],
            [port.name for port in emitted.outputs],
            {name: emitted.tensors[name].place for name in inner if self.has_tensor(name)},
            seconds=max(LOAD_SECONDS, self._seconds),
        )

    def load_to_train(self) -> tuple[str, dict[str, Weight]] | None:
        """Gives the framework and the weights. None if the target cannot be run so."""
        arguments = self.target.name, plugins.current().files, self._folder
        return self._worker.ask(
            "load_trainee", *arguments, seconds=max(LOAD_SECONDS, self._seconds)
        )

    def train(self, request: str, plan: Plan) -> Any:
        """After `load_to_train`. A backward pass costs as much as two forward ones."""
        return self._worker.ask(request, plan, seconds=self._seconds * (len(plan.feeds) + 2))

    def run(self, feed: Feed) -> Results:
        emitted = self.emitted
        arrays = [
            to_built_layout(x, port.perm) for x, port in zip(feed, emitted.inputs, strict=True)
        ]
        outputs, inner = self._worker.ask("run", arrays, seconds=self._seconds)
        perms = dict(enumerate(port.perm for port in emitted.outputs))
        return Results(
            [to_source_layout(array, perms.get(index)) for index, array in enumerate(outputs)],
            {
                name: to_source_layout(array, emitted.tensors[name].perm)
                for name, array in inner.items()
            },
        )


def to_built_layout(array: np.ndarray, perm: Perm | None) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(perm)) if perm else array


def to_source_layout(array: Any, perm: Perm | None) -> Any:
    """An array of the wrong rank is left for the comparison to refuse."""
    if isinstance(array, np.generic):
        return np.asarray(array)
    return array.transpose(axes.inverse(perm)) if perm and np.ndim(array) == len(perm) else array
