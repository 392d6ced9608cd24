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
from irconv.frontends.pytorch.failures import cause, model_line, root_cause
from irconv.frontends.pytorch.loading.all_weights import MODULE_INTERNALS
from irconv.frontends.pytorch.training import observers
from irconv.frontends.pytorch.training.markers import Findings
from irconv.frontends.pytorch.training.modes import Obstacle

_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_TOLERANCE = 1e-5


@dataclass
class Observed:
    """What one eager call did."""

    forms: dict[str, str] = field(default_factory=dict)  # each module's result types, in exit order
    writes: list[tuple[str, str]] = field(default_factory=list)  # a module's path, an attribute
    drawing: list[str] = field(default_factory=list)  # modules that use Python's random numbers
    is_repeatable: bool = True  # whether a second call gives the same
    error: Exception | None = None


def observe(root: nn.Module, call: Call, examples: Tensors) -> Observed:
    """Call the module in its current mode, and then restore it."""
    result = Observed()

    def run() -> list[np.ndarray]:
        with eager.restoring_all_rngs(), _Unrecorded(root):
            return [x.copy() for x in eager.arrays(call.apply_and_keep(root, examples))]

    with _restored(root) as changed:
        try:
            with _observed(root, result):
                first = run()
            if call.outputs.paths:  # the other results may differ between the modes
                result.forms[""] = str([(x.dtype, x.shape) for x in first])
        except Exception as error:
            result.error = error
            return result
        result.writes = changed()
    if result.writes:
        with _restored(root), contextlib.suppress(Exception):
            run()
            result.is_repeatable = eager.same_results(run(), first, _TOLERANCE)
    return result


def obstacles(root: nn.Module, training: Observed, inference: Observed) -> list[Obstacle]:
    """The side effects that only training has. `root` must be in training mode."""
    if training.error is not None:
        return [failure(root, training.error, "training code that fails")]
    parts = dict(root.named_modules())
    writes = [item for item in training.writes if item not in inference.writes]
    if not writes and inference.is_repeatable and not training.is_repeatable:
        writes = training.writes  # in inference they count as a cache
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
    """Turn an error into an obstacle of the innermost module that was running."""
    first = root_cause(error)
    frames = [frame for frame, _ in traceback.walk_tb(first.__traceback__)]
    path, _ = observers.ModulePaths(root).innermost(reversed(frames))
    if isinstance(first, GuardOnDataDependentSymNode):
        places = filter(None, map(model_line, reversed(traceback.extract_tb(first.__traceback__))))
        return Obstacle(path, "training code that branches on a tensor's values", next(places, ""))
    is_refusal = isinstance(first, IrconvError)
    return Obstacle(path, what, str(first).splitlines()[0] if is_refusal else cause(first))


class _Unrecorded(observers.Observer):
    """Hides BatchNorm's updates, which are imported and so do not count as writes."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root, Findings(""))
        self._held = {id(x) for x in (*root.buffers(), *root.parameters())}

    def _statistic(self, tensor: Tensor | None) -> Tensor | None:
        return tensor.clone() if tensor is not None and id(tensor) in self._held else tensor


@contextlib.contextmanager
def _observed(root: nn.Module, result: Observed) -> Iterator[None]:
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
        types = [(x.dtype, x.shape) for x in leaves if torch.is_tensor(x)]
        result.forms[running.pop()] = str(types)

    paths = {part: path for path, part in root.named_modules()}
    with contextlib.ExitStack() as hooks:
        for part in paths:
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(part.register_forward_hook(leave))
        yield


@contextlib.contextmanager
def _restored(root: nn.Module) -> Iterator[Callable[[], list[tuple[str, str]]]]:
    """Restore the module afterwards. Yields a function that lists the changed attributes.

    Calling that function may already restore some of them.
    """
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
            is_plain = isinstance(item, int | float | str) and type(item) is type(old)
            return not is_plain or item != old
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
    own = {name: item for name, item in vars(part).items() if name not in MODULE_INTERNALS}
    return own | dict(part._buffers.items()) | dict(part._parameters.items())


def _has_changed(item: Any, parts: dict[str, nn.Module]) -> Callable[[], bool]:
    if isinstance(item, _GENERATORS):
        state = pickle.dumps(item)
        return lambda: pickle.dumps(item) != state
    if isinstance(item, int | float | str | nn.Parameter | None):
        return lambda: False
    return eager.Snapshot(item, skip=lambda held: isinstance(held, nn.Module)).restore
