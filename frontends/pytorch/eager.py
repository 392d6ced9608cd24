"""Runs a module eagerly as the reference, and undoes the side effects of the call."""

from __future__ import annotations

import collections
import contextlib
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from irconv.core.onnx_io.trial_run import agree
from irconv.frontends.pytorch.tensors import array


class _PassThrough(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook and not args[0].requires_grad:
            return RemovableHandle(collections.OrderedDict())  # PyTorch would raise
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """Run without gradients, and without the fast path of `TransformerEncoder`.

    The fast path zeroes padded positions. Any function mode disables it, and unlike
    `torch.backends.mha` a mode applies to this thread only.
    """
    with torch.no_grad(), _PassThrough():
        yield


class Snapshot:
    """Saves a module's attributes, buffers and caches, so that they can be restored."""

    def __init__(self, module: Any, skip: Callable[[Any], bool] = lambda item: False) -> None:
        """Objects for which `skip` is true are not looked into."""
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        pending: list[Any] = [module]
        seen = {}
        while pending:
            item = pending.pop()
            if id(item) not in seen and not isinstance(item, str | int | float | None):
                seen[id(item)] = item
                pending += [] if skip(item) else self._record(item)

    def _record(self, item: Any) -> list[Any]:
        """Save one object, and return the objects that it holds."""
        if isinstance(item, torch.Tensor):
            if type(item) is torch.Tensor and item.layout == torch.strided and not item.is_meta:
                self._tensors.append((item, item.detach().clone()))
            return []
        if isinstance(item, dict | list | set | collections.deque):
            self._containers.append((item, contents := _contents(item)))
            return contents
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, torch.jit.ScriptModule):
            return list(item.buffers())
        return [vars(item)] if _is_plain_object(item) else []

    def restore(self) -> bool:
        """Put everything back, and say whether anything had changed."""
        changed = False
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                changed = True
                _refill(container, before)
        for tensor, saved in self._tensors:
            if tensor.dtype != saved.dtype or not torch.equal(tensor, saved):
                changed = True
                tensor.data = saved.clone()
        return changed


def _is_plain_object(item: Any) -> bool:
    """Whether to save its attributes. A lazy module is left out, as it changes its own class."""
    if isinstance(item, type | types.ModuleType | LazyModuleMixin) or not hasattr(item, "__dict__"):
        return False
    is_standard = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    return isinstance(item, nn.Module | types.SimpleNamespace) or not is_standard


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()] if container else []
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        middle = len(contents) // 2
        container.update(zip(contents[:middle], contents[middle:], strict=True))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def arrays(result: Any) -> list[np.ndarray]:
    """The tensors and numbers in what `forward` returned."""
    leaves = (x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor | int | float))
    return [array(torch.as_tensor(item)) for item in leaves]


def output_tensors(result: Any, count: int) -> list[torch.Tensor]:
    """The tensors that `forward` returned. With fewer than `count`, returned sizes count too."""
    leaves = [item for item in pytree.tree_leaves(result) if item is not None]
    tensors = list(filter(torch.is_tensor, leaves))
    return tensors if len(tensors) >= count else list(map(torch.as_tensor, leaves))


def same_results(got: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> bool:
    """Whether two calls gave equal results."""
    pairs = zip(got, expected, strict=False)
    return len(got) == len(expected) and all(agree(a, b, tolerance) for a, b in pairs)


@contextlib.contextmanager
def restoring_rng() -> Iterator[None]:
    """Restore PyTorch's random state afterwards, so that the next call draws the same numbers."""
    before = torch.get_rng_state()
    try:
        yield
    finally:
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)


def noise(shape: tuple[int, ...], dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Random normal floats. Other dtypes get 0 and 1, which are valid as ids and as a mask."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(2, shape, generator=generator).to(dtype)


@contextlib.contextmanager
def restoring_all_rngs() -> Iterator[None]:
    """Restore the random state of PyTorch, Python and NumPy afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with restoring_rng():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
