"""What surrounds the work of every command."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from irconv import plugins
from irconv.core.host import privacy, process
from irconv.driver import machine
from irconv.options import SourceOptions

_listener: ContextVar[Callable[[str], object]] = ContextVar("listener", default=lambda step: None)


@contextlib.contextmanager
def running(
    options: SourceOptions, *others: SourceOptions, arguments: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Load the plugins, note the secrets, and restore the process's state afterwards.

    `arguments` are any further ones that the command passes to a user's code.
    """
    given = [mapping for item in (options, *others) for mapping in (item.arguments, item.fix)]
    with (
        process.preserved(),
        privacy.withholding(arguments, *given),
        plugins.loaded(options.plugins),
        machine.shortages(),
    ):
        yield


@contextlib.contextmanager
def reporting_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Inside, the listener is told of each step of a command as it starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def progress(step: str) -> None:
    """Announce a step."""
    _listener.get()(step)
