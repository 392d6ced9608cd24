"""Puts a model in training mode, except for the modules whose training cannot be imported."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from irconv.frontends.pytorch.tensors import array


@dataclass(frozen=True)
class Obstacle:
    """Something that a module does in training and no graph can hold."""

    path: str
    detail: str
    cause: str = field(default="", compare=False)  # its text may vary from run to run


class Modes:
    """Tracks which modules must stay in eval mode while the rest of the model trains."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._in_eval: dict[Obstacle, str] = {}  # each with the module kept in eval mode
        self._is_all_in_eval = False
        self._rewriters = _rewriters(root)
        self.cumulative = {
            path: part
            for path, part in root.named_modules(remove_duplicate=False)
            if isinstance(part, _BatchNorm) and part.momentum is None
        }

    @property
    def obstacles(self) -> list[Obstacle]:
        """The obstacles found so far, each under the path of the module kept in eval mode."""
        found = [Obstacle(path, "weights that train() changes") for path in self._rewriters]
        for item, path in self._in_eval.items():
            detail = f"{item.detail} ({item.cause})" if item.cause else item.detail
            found.append(Obstacle(path, detail))
        if self._is_all_in_eval:
            found.append(Obstacle("", "the training mode of all its layers"))
        return found

    def keep_in_eval(self, obstacles: list[Obstacle]) -> bool:
        """Keep each obstacle's module in eval mode, or its parent if the obstacle has come back.

        Returns False if the whole model is already in eval mode.
        """
        if self._is_all_in_eval:
            return False
        for item in dict.fromkeys(obstacles):
            tried = self._in_eval.get(item)
            self._is_all_in_eval |= tried == ""
            self._in_eval[item] = item.path if tried is None else tried.rpartition(".")[0]
        return True

    def train(self, root: nn.Module | None = None) -> None:
        """Set the modes. `root` may be a copy of the model."""
        root = self.root if root is None else root
        parts = dict(root.named_modules(remove_duplicate=False))
        root.train(not self._is_all_in_eval)
        for path in self._rewriters:
            flags = {inner: inner.training for inner in parts[path].modules()}
            parts[path].eval()
            for inner, flag in flags.items():
                inner.training = flag and inner is not parts[path]
        for path in self._in_eval.values():
            parts[path].training = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Train inside. A momentum of None becomes 0, as a trace cannot read the batch count."""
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
    """Whether the module has a `train` method of its own."""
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
