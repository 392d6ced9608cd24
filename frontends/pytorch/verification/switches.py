"""Disables the training behaviour that `--drop-training` removed, in the reference module."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import function
from torch.utils import checkpoint
from torch.utils.hooks import RemovableHandle

from irconv.core.host.patching import replaced
from irconv.core.interfaces.trainee import Recorder
from irconv.core.training import Dropped, Kind
from irconv.frontends.pytorch.calls import class_name
from irconv.frontends.pytorch.training.modes import Modes
from irconv.frontends.pytorch.training.observers import HOOKING


class Switches:
    """Disables dropped behaviour. The front end has already removed the backward hooks."""

    def __init__(self, module: nn.Module, modes: Modes | None, dropped: Sequence[Dropped]) -> None:
        """Puts the module in training mode."""
        if modes is None:
            module.train()
        else:
            modes.train(module)
        root = class_name(module)
        in_eval = {(x.path or root, x.detail) for x in modes.obstacles} if modes else set()
        self._left = [item for item in dropped if (item.owner, item.description) not in in_eval]
        self._bypassed: set[str] = set()
        parts = dict(module.named_modules(remove_duplicate=False)) | {root: module}
        for item in dropped:
            if item.kind == Kind.MODE and item.owner in parts:
                parts[item.owner].training = False

    @property
    def doubtful(self) -> list[str]:
        """The modules whose dropped behaviour may still be on, or where more was disabled."""
        counts = collections.Counter(item.owner for item in self._left)
        return [
            item.owner
            for item in self._left
            if item.kind != Kind.OTHER or item.owner not in self._bypassed or counts[item.owner] > 1
        ]

    @contextlib.contextmanager
    def off(self, recorder: Recorder) -> Iterator[None]:
        """Bypass custom backward passes and tensor hooks. A build has none, so all were dropped."""
        if not any(item.kind == Kind.OTHER for item in self._left):
            yield
            return

        def note() -> None:
            self._bypassed.add(recorder.owner())

        # `Function.apply` hands over to this class, even where a caller has kept the method.
        base = function._SingleLevelFunction
        with replaced(base, "apply", classmethod(_plain_apply(note))), _WithoutHooks(note):
            yield


def _plain_apply(note: Callable[[], None]) -> Callable[..., Any]:
    """An `apply` that only calls `forward`, so that autograd differentiates its operators."""
    thread, base = threading.get_ident(), function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or cls.__module__ == checkpoint.__name__:
            return super(base, cls).apply(*args, **kwargs)
        note()
        if cls.setup_context is not base.setup_context:
            return cls.forward(*args, **kwargs)
        context: Any = function.FunctionCtx()
        context.needs_input_grad = tuple(torch.is_tensor(x) and x.requires_grad for x in args)
        return cls.forward(context, *args, **kwargs)

    return apply


class _WithoutHooks(torch.overrides.TorchFunctionMode):
    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOOKING:
            self._note()
            return RemovableHandle(collections.OrderedDict())
        return func(*args, **(kwargs or {}))
