"""Runs a module eagerly, to see what a trace would leave out or hold fixed."""

from __future__ import annotations

import contextlib
import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from irconv.core.errors import IrconvError
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.calls import Call, Tensors
from irconv.frontends.pytorch.failures import cause, own_line
from irconv.frontends.pytorch.training import watching
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Obstacle

_MACHINERY = frozenset(vars(nn.Module()))
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_TOLERANCE = 1e-5


@dataclass
class Rehearsal:
    """What one call did."""

    forms: dict[str, str] = field(default_factory=dict)  # of each module's result, as they ended
    writes: list[tuple[str, str]] = field(default_factory=list)  # a module's path, an attribute
    drawing: list[str] = field(default_factory=list)  # modules that use Python's random numbers
    is_repeatable: bool = True  # whether a second call gives the same
    error: Exception | None = None


def rehearse(root: nn.Module, call: Call, examples: Tensors) -> Rehearsal:
    """In the mode that the module is in. It is left as it was."""
    result = Rehearsal()

    def run() -> list[np.ndarray]:
        with same_draws(), _Unrecorded(root):
            return [x.copy() for x in eager.arrays(call.apply_and_keep(root, examples))]

    with _restored(root) as changed:
        try:
            with _observed(root, result):
                first = run()
        except Exception as error:
            result.error = error
            return result
        result.writes = changed()
    if result.writes:
        with _restored(root), contextlib.suppress(Exception):
            run()
            result.is_repeatable = eager.same_results(run(), first, _TOLERANCE)
    return result


def obstacles(root: nn.Module, training: Rehearsal, inference: Rehearsal) -> list[Obstacle]:
    """What training does beyond inference. `root` is in training mode."""
    if training.error is not None:
        return [failure(root, training.error, "training code that fails")]
    parts = dict(root.named_modules())
    writes = [item for item in training.writes if item not in inference.writes]
    if not writes and inference.is_repeatable and not training.is_repeatable:
        writes = training.writes  # in inference they pass for a cache
    written: dict[str, list[str]] = {}
    for path, name in writes:
        written.setdefault(path, []).append(name)
    found = [Obstacle(path, f"updates of {', '.join(names)}") for path, names in written.items()]
    return found + [
        Obstacle(path, "random numbers from Python or NumPy")
        for path in training.drawing
        if parts[path].training or path not in inference.drawing
    ]


def failure(root: nn.Module, error: BaseException, what: str) -> Obstacle:
    """For the innermost module that was running."""
    first = error
    while first.__cause__ is not None:
        first = first.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(first.__traceback__)]
    path, _ = watching.Paths(root).innermost(reversed(frames))
    if isinstance(first, GuardOnDataDependentSymNode):
        places = filter(None, map(own_line, reversed(traceback.extract_tb(first.__traceback__))))
        return Obstacle(path, "training code that branches on a tensor's values", next(places, ""))
    is_refusal = isinstance(first, IrconvError)
    return Obstacle(path, what, str(first).splitlines()[0] if is_refusal else cause(first))


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """Take back the random numbers of PyTorch, Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with eager.repeatable():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Unrecorded(watching.Running):
    """BatchNorm's updates are imported, so they do not count as writes."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root, Findings(""))
        self._held = {id(x) for x in (*root.buffers(), *root.parameters())}

    def _statistic(self, tensor: Tensor | None) -> Tensor | None:
        return tensor.clone() if tensor is not None and id(tensor) in self._held else tensor


@contextlib.contextmanager
def _observed(root: nn.Module, result: Rehearsal) -> Iterator[None]:
    running: list[str] = []
    state = [b""]

    def note_draws() -> None:
        now = pickle.dumps((hash(random.getstate()), np.random.get_state()))
        if running and now != state[0] and running[-1] not in result.drawing:
            result.drawing.append(running[-1])
        state[0] = now

    def enter(part: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():  # as in `torch.cond`
            note_draws()
            running.append(paths[part])

    def leave(part: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        note_draws()
        leaves = pytree.tree_leaves(output)
        result.forms[running.pop()] = str(
            [(x.dtype, x.shape) for x in leaves if torch.is_tensor(x)]
        )

    paths = {part: path for path, part in root.named_modules()}
    with contextlib.ExitStack() as hooks:
        for part in paths:
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(part.register_forward_hook(leave))
        yield


@contextlib.contextmanager
def _restored(root: nn.Module) -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Gives a function that lists the attributes that have changed. It may put them back."""
    parts = dict(root.named_modules())
    whole = eager.Snapshot(root)
    weights = {x: (x.data, x.detach().clone(), x.requires_grad) for x in root.parameters()}
    before = {
        (path, name): (item, _has_changed(item, parts))
        for path, part in parts.items()
        for name, item in _attributes(part).items()
    }

    def is_written(key: tuple[str, str], item: Any) -> bool:
        if key not in before:
            return True
        old, has_changed = before[key]
        if item is not old:
            return not (
                isinstance(item, int | float | str) and type(item) is type(old) and item == old
            )
        if isinstance(item, nn.Parameter) and item in weights:
            return not _is_equal(item.detach(), weights[item][1])
        return has_changed()

    try:
        yield lambda: [
            (path, name)
            for path, part in parts.items()
            for name, item in _attributes(part).items()
            if is_written((path, name), item)
        ]
    finally:
        whole.restore()
        for weight, (memory, contents, requires_grad) in weights.items():
            weight.data, weight.requires_grad = memory, requires_grad
            if not _is_equal(memory, contents):
                memory.copy_(contents)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or torch.equal(a, b):
        return True
    return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, 0, 0, equal_nan=True)


def _attributes(part: nn.Module) -> dict[str, Any]:
    own = {name: item for name, item in vars(part).items() if name not in _MACHINERY}
    return own | dict(part._buffers.items()) | dict(part._parameters.items())


def _has_changed(item: Any, parts: dict[str, nn.Module]) -> Callable[[], bool]:
    if isinstance(item, _GENERATORS):
        state = pickle.dumps(item)
        return lambda: pickle.dumps(item) != state
    if isinstance(item, int | float | str | nn.Parameter | None):
        return lambda: False
    return eager.Snapshot(item, beyond=lambda held: isinstance(held, nn.Module)).restore
