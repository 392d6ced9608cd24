"""Silences what one thread prints, logs and warns, and lets the other threads through."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from irconv.core.host import process

_lock = threading.Lock()
_silenced: list[int] = []  # threads, each as often as it has entered
_hooks = contextlib.ExitStack()  # in place while any thread is silenced


@contextlib.contextmanager
def this_thread() -> Iterator[None]:
    """Drop what the current thread writes to the standard streams, logs or warns."""
    process.note_libraries()  # what needs silencing is a framework or a user's code
    with _lock:
        if not _silenced:
            _install_hooks()
        _silenced.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _silenced.remove(threading.get_ident())
            if not _silenced:
                _hooks.close()


def _is_audible(record: object = None) -> bool:
    return threading.get_ident() not in _silenced


class _Stream:
    """Stands in for a standard stream. A library that keeps it can go on writing to it later."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(text) if _is_audible() else len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        if _is_audible():
            self._stream.writelines(lines)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _SilencedWarnings:
    """Takes the place of the pattern in a warnings filter."""

    pattern = ""

    def match(self, message: str) -> bool:
        return not _is_audible()


def _install_hooks() -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            setattr(sys, name, stand_in := _Stream(stream))
            _hooks.callback(_restore_stream, name, stand_in, stream)
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    for handler in handlers:
        handler.addFilter(_is_audible)
        _hooks.callback(handler.removeFilter, _is_audible)
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _SilencedWarnings(), Warning, None, 0))
    _hooks.callback(lambda: entry in filters and filters.remove(entry))


def _restore_stream(name: str, stand_in: _Stream, stream: Any) -> None:
    if getattr(sys, name) is stand_in:  # else another thread has redirected it since
        setattr(sys, name, stream)
