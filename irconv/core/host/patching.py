"""Replaces an attribute temporarily."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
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
