"""Leaves the caller's process as it was, whatever the frameworks and the user's code do to it.

Exporting a PyTorch model is not safe in two threads at once, and plugins add to tables that the
whole process shares. So public calls take turns, and each restores the global state as it ends.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to set it


@dataclass
class _Call:
    undo: contextlib.ExitStack
    libraries: set[str] = field(default_factory=set)  # those whose state it has noted


_turn = threading.RLock()
_calls: list[_Call] = []  # nested, and all of the thread whose turn it is


def _reset_after_fork() -> None:
    """The thread whose turn it was does not exist in the child."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Wait for the calls of other threads, and restore the process's state afterwards."""
    with _turn, contextlib.ExitStack() as undo:
        _calls.append(_Call(undo))
        undo.callback(_calls.pop)
        undo.enter_context(warnings.catch_warnings())
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(_restore_items, sys.path, list(sys.path))
        undo.callback(_restore_items, logging.root.handlers, list(logging.root.handlers))
        undo.callback(random.setstate, random.getstate())
        for setting in _python_settings():
            _keep(undo, setting)
        note_libraries()
        yield


def note_libraries() -> None:
    """Also restore the libraries imported since the call began. Call it before a user's code."""
    if not _calls:
        return
    call = _calls[-1]
    for name, keep in (("numpy", _keep_numpy), ("torch", _keep_torch)):
        if sys.modules.get(name) is not None and name not in call.libraries:
            call.libraries.add(name)
            keep(call.undo)


def at_end(action: Callable[[], object]) -> None:
    """Run this when the current call ends. Outside of a call it never runs."""
    if _calls:
        _calls[-1].undo.callback(action)


def _keep(undo: contextlib.ExitStack, setting: Setting) -> None:
    """A setting is written only if it has changed, as some writes have side effects."""
    read, write = setting
    before = read()
    undo.callback(lambda: read() == before or write(before))


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _python_settings() -> Iterator[Setting]:
    yield lambda: logging.root.level, logging.root.setLevel
    yield lambda: logging.root.manager.disable, logging.disable
    yield sys.getrecursionlimit, sys.setrecursionlimit
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in signal.valid_signals():
            if signal.getsignal(number) is not None:
                yield (
                    functools.partial(signal.getsignal, number),
                    functools.partial(signal.signal, number),
                )


def _keep_numpy(undo: contextlib.ExitStack) -> None:
    import numpy as np

    undo.callback(np.random.set_state, np.random.get_state())
    _keep(undo, (np.geterr, lambda before: np.seterr(**before)))


def _keep_torch(undo: contextlib.ExitStack) -> None:
    import torch

    undo.callback(torch.set_rng_state, torch.get_rng_state())
    settings: list[Setting] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        _attribute(torch.backends.mkldnn, "enabled"),
        _attribute(torch.backends.cudnn, "enabled"),
        _attribute(torch.backends.cudnn, "benchmark"),
        _attribute(torch.backends.cudnn, "deterministic"),
    ]
    for setting in settings:
        _keep(undo, setting)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in before.items() if os.environ.get(name) != text})


def _restore_items(items: MutableSequence[Any], before: list[Any]) -> None:
    items[:] = before
