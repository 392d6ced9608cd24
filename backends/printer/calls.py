"""Writes calls and their literal arguments. Text from a model must go through `ascii` first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from irconv.backends.printer.trees import DEFAULT
from irconv.core import dtypes


def number(value: Any, element: np.dtype | type = np.float32) -> str:
    """The shortest literal that reads back as the same value in the dtype `element`."""
    if dtypes.is_integral(element):
        return repr(np.asarray(value, element).item())
    if not math.isfinite(value):
        return f"float({str(float(value))!r})"
    if np.dtype(element) == np.float64 or abs(value) >= dtypes.largest("bfloat16"):
        return repr(float(value))  # the short text of a dtype's largest number lies past it
    return repr(float(str(np.float32(value))))


def array_literal(contents: np.ndarray) -> str:
    """Write an array as nested lists."""
    if contents.ndim == 0:
        return number(contents.item(), contents.dtype)
    return f"[{', '.join(array_literal(np.asarray(row)) for row in contents)}]"


def tuple_of(items: Iterable[object]) -> str:
    """Write a tuple of the items, each of which is code."""
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def one_or_list(items: Sequence[str]) -> str:
    """Write a single item bare, and several as a list."""
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def one_or_tuple(items: Sequence[object]) -> str:
    """Write a single item bare, and several as a tuple."""
    return str(items[0]) if len(items) == 1 else tuple_of(items)


def one_or_all(items: Sequence[object]) -> str:
    """Write `3` for (3, 3), and a tuple if the items differ."""
    return str(items[0]) if len(set(map(str, items))) == 1 else tuple_of(items)


@dataclass(frozen=True)
class Default:
    """An argument that equals its default. It is dropped only after blocks are merged."""

    code: object

    def __bool__(self) -> bool:
        return False


def unless(value: object, default: object) -> object:
    """Mark an argument of `call` to be left out if it equals `default`."""
    return Default(value) if str(value) == str(default) else value


class Call(str):
    """The text of a call, which also keeps its parts. `call` makes one."""

    function: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]

    def with_keywords(self, **more: object) -> Call:
        """The same call with further keyword arguments."""
        return call(self.function, *self.arguments, **self.keywords, **more)


def call(function: str, /, *arguments: object, **keywords: object) -> Call:
    """Write a call. Each argument must be code already, or None to leave it out."""
    placed = [str(code) for code in arguments if code is not None and not isinstance(code, Default)]
    named = [
        f"{name}={DEFAULT}({code.code})" if isinstance(code, Default) else f"{name}={code}"
        for name, code in keywords.items()
        if code is not None
    ]
    text = Call(f"{function}({', '.join([*placed, *named])})")
    text.function, text.arguments, text.keywords = function, arguments, keywords
    return text
