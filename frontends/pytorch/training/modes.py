"""Puts a model in training mode, but for the modules whose training cannot be imported."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from irconv.frontends.pytorch.loading.saved_files import array


@dataclass(frozen=True)
class Obstacle:
    """Something that a module does in training and no graph can hold."""

    path: str
    detail: str
    cause: str = field(default="", compare=False)  # its words may vary from run to run


class Modes:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._resting: dict[Obstacle, str] = {}  # with the module whose flag is off because of it
        self._is_all_resting = False
        self._rewriters = _rewriters(root)
        self.cumulative = {
            path: part
            for path, part in root.named_modules(remove_duplicate=False)
            if isinstance(part, _BatchNorm) and part.momentum is None
        }

    @property
    def obstacles(self) -> list[Obstacle]:
        """Each under the path of the module that rests."""
        found = [Obstacle(path, "weights that train() changes") for path in self._rewriters]
        for item, path in self._resting.items():
            found.append(
                Obstacle(path, f"{item.detail} ({item.cause})" if item.cause else item.detail)
            )
        if self._is_all_resting:
            found.append(Obstacle("", "the training mode of all its layers"))
        return found

    def rest(self, obstacles: list[Obstacle]) -> bool:
        """Switch a flag off for each. If one is back, that was not the flag, so try the parent's.

        False if there is nothing left to switch off.
        """
        if self._is_all_resting:
            return False
        for item in dict.fromkeys(obstacles):
            tried = self._resting.get(item)
            self._is_all_resting |= tried == ""
            self._resting[item] = item.path if tried is None else tried.rpartition(".")[0]
        return True

    def train(self, root: nn.Module | None = None) -> None:
        """`root` may be a copy of the model."""
        root = self.root if root is None else root
        parts = dict(root.named_modules(remove_duplicate=False))
        root.train(not self._is_all_resting)
        for path in self._rewriters:
            flags = {inner: inner.training for inner in parts[path].modules()}
            parts[path].eval()
            for inner, flag in flags.items():
                inner.training = flag and inner is not parts[path]
        for path in self._resting.values():
            parts[path].training = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A trace cannot read the count of batches that stands in for a missing momentum."""
        self.train()
        for part in self.cumulative.values():
            part.momentum = 0.0
        try:
            yield
        finally:
            for part in self.cumulative.values():
                part.momentum = None
            self.root.eval()


def overrides_train(part: nn.Module) -> bool:
    return "train" in vars(part) or type(part).train is not nn.Module.train


def _rewriters(root: nn.Module) -> list[str]:
    """The modules whose weights differ between the modes, as those of a merged LoRA layer do."""
    if not any(map(overrides_train, root.modules())):
        return []
    before = _checksums(root.eval())
    after = _checksums(root.train())
    root.eval()
    parts = dict(root.named_modules())
    found = []
    for path in (path for path in parts if before.get(path) != after.get(path)):
        while path and not overrides_train(parts[path]):
            path = path.rpartition(".")[0]
        found.append(path)
    return list(dict.fromkeys(found))


def _checksums(root: nn.Module) -> dict[str, list[int]]:
    return {
        path: [
            zlib.crc32(np.ascontiguousarray(array(x)).reshape(-1).view(np.uint8).data)
            for x in (*part.parameters(recurse=False), *part.buffers(recurse=False))
            if x.layout == torch.strided
        ]
        for path, part in root.named_modules()
    }
