"""Replaces an attribute or a function temporarily."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Patch an attribute. It writes to `__dict__`, since layers track what is assigned."""
    held = vars(owner)
    is_own, before = name in held, held.get(name)

    def put(item: Any) -> None:
        if isinstance(owner, type):
            setattr(owner, name, item)
        else:
            held[name] = item

    put(stand_in)
    try:
        yield
    finally:
        if is_own:
            put(before)
        elif isinstance(owner, type):
            delattr(owner, name)
        else:
            del held[name]


@contextlib.contextmanager
def redirected(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Patch a Python function itself, so that it is replaced under every name that it has.

    Where `stand_in` returns `NotImplemented`, the function's own code runs.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    function.__kwdefaults__ = {**(defaults or {}), "_choices": (stand_in, original)}
    function.__code__ = _first_that_answers.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _first_that_answers(*args: Any, _choices: Any, **kwargs: Any) -> Any:
    result = _choices[0](*args, **kwargs)
    return _choices[1](*args, **kwargs) if result is NotImplemented else result
