"""Switches off what a module does in training and a build does not."""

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
from irconv.frontends.pytorch.training.modes import Modes

_HOOKING = torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook


def root_name(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)


class Switches:
    """The front end has taken the backward hooks off the module."""

    def __init__(self, module: nn.Module, modes: Modes | None, dropped: Sequence[Dropped]) -> None:
        """Puts the module in training mode."""
        if modes is None:
            module.train()
        else:
            modes.train(module)
        root = root_name(module)
        resting = {(x.path or root, x.detail) for x in modes.obstacles} if modes else set()
        self._left = [item for item in dropped if (item.owner, item.description) not in resting]
        self._bypassed: set[str] = set()
        parts = dict(module.named_modules(remove_duplicate=False)) | {root: module}
        for item in dropped:
            if item.kind == Kind.MODE and item.owner in parts:
                parts[item.owner].training = False

    @property
    def doubtful(self) -> list[str]:
        """The owners that may still do what was dropped, or that lack more than that."""
        counts = collections.Counter(item.owner for item in self._left)
        return [
            item.owner
            for item in self._left
            if item.kind != Kind.OTHER or item.owner not in self._bypassed or counts[item.owner] > 1
        ]

    @contextlib.contextmanager
    def off(self, recorder: Recorder) -> Iterator[None]:
        """A build has no custom backward and no hook, so any that runs has been dropped."""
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
    """The gradient is then that of the operators in `forward`."""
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
        if func in _HOOKING:
            self._note()
            return RemovableHandle(collections.OrderedDict())
        return func(*args, **(kwargs or {}))
