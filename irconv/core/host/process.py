"""Leaves the caller's process as it was, whatever the frameworks and the user's code do to it.

Exporting a PyTorch model is not safe in two threads at once, and plugins add to tables that the
whole process shares. So public calls take turns, and each restores the global state as it ends.
"""

from __future__ import annotations

import contextlib
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to set it


@dataclass
class _Call:
    undo: contextlib.ExitStack
    noted: set[str] = field(default_factory=set)  # the libraries whose state it will restore


_lock = threading.RLock()
_calls: list[_Call] = []  # nested, and all from the thread that holds the lock


def _reset_after_fork() -> None:
    """The thread that held the lock does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Wait for the calls of other threads, and restore the process's state afterwards."""
    with _lock, contextlib.ExitStack() as undo:
        _calls.append(_Call(undo))
        undo.callback(_calls.pop)
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(_restore_search_path, list(sys.path))
        for items in (warnings.filters, logging.root.handlers):
            undo.callback(_restore_items, items, list(items))
        for setting in _python_settings():
            _keep(undo, setting)
        yield


def note_libraries() -> None:
    """Have the random states and the libraries' flags restored as the call ends.

    Call it before a user's code or a framework runs. A call that runs neither must not restore
    them, as another thread would then draw the same random numbers twice.
    """
    if not _calls:
        return
    call = _calls[-1]
    for name, keep in (("random", _keep_random), ("numpy", _keep_numpy), ("torch", _keep_torch)):
        if sys.modules.get(name) is not None and name not in call.noted:
            call.noted.add(name)
            keep(call.undo)


def at_end(action: Callable[[], object]) -> None:
    """Run this when the current call ends. Outside of a call it never runs."""
    if _calls:
        _calls[-1].undo.callback(action)


def _keep(undo: contextlib.ExitStack, setting: Setting) -> None:
    """Restore a setting later, but only if it changed, as some writes have side effects."""
    read, write = setting
    before = read()

    def restore() -> None:
        with contextlib.suppress(RuntimeError):  # the build's result matters more
            if read() != before:
                write(before)

    undo.callback(restore)


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _python_settings() -> Iterator[Setting]:
    yield lambda: logging.root.level, logging.root.setLevel
    yield lambda: logging.root.manager.disable, logging.disable
    yield sys.getrecursionlimit, sys.setrecursionlimit
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in signal.valid_signals():
            if signal.getsignal(number) is not None:
                yield partial(signal.getsignal, number), partial(signal.signal, number)


def _keep_random(undo: contextlib.ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())


def _keep_numpy(undo: contextlib.ExitStack) -> None:
    import numpy as np

    undo.callback(np.random.set_state, np.random.get_state())
    _keep(undo, (np.geterr, lambda before: np.seterr(**before)))


def _keep_torch(undo: contextlib.ExitStack) -> None:
    import torch

    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():  # `torch.manual_seed` seeds every device
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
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
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _attribute(torch.backends.cudnn, "allow_tf32"),
    ]
    for setting in settings:
        with contextlib.suppress(RuntimeError):  # it mixes the old and the new way to choose TF32
            _keep(undo, setting)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in before.items() if os.environ.get(name) != text})


def _restore_search_path(before: list[str]) -> None:
    """An installed library that has added its own folder, as setuptools does, still needs it."""
    added = [entry for entry in sys.path if entry not in before]
    sys.path[:] = [*before, *(entry for entry in added if "site-packages" in Path(entry).parts)]


def _restore_items(items: Any, before: list[Any]) -> None:
    items[:] = before
