"""Python text for numbers, tuples and calls. Text from a model only ever passes through `ascii`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def number(value: Any, element: np.dtype | type = np.float32) -> str:
    """The shortest text that gives the same value of that dtype."""
    if np.dtype(element).kind in "biu":
        return repr(np.asarray(value, element).item())
    if not math.isfinite(value):
        return f"float({str(float(value))!r})"
    if np.dtype(element) == np.float64 or abs(value) == np.finfo(np.float32).max:
        return repr(float(value))  # the short text of the largest float32 lies past it
    return repr(float(str(np.float32(value))))


def nested(contents: np.ndarray) -> str:
    """An array as nested lists."""
    if contents.ndim == 0:
        return number(contents.item(), contents.dtype)
    return f"[{', '.join(nested(np.asarray(row)) for row in contents)}]"


def tuple_of(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def one_or_all(items: Sequence[object]) -> str:
    """`3` for (3, 3), as frameworks take it."""
    return str(items[0]) if len(set(map(str, items))) == 1 else tuple_of(items)


def unless(value: object, default: object) -> object:
    """None for an argument that may be left out."""
    return None if str(value) == str(default) else value


def call(function: str, /, *arguments: object, **keywords: object) -> str:
    """Each argument is code already. Those that are None are left out."""
    named = (f"{name}={code}" for name, code in keywords.items() if code is not None)
    return (
        f"{function}({', '.join([*(str(code) for code in arguments if code is not None), *named])})"
    )


def docstring(lines: Sequence[str]) -> str:
    escaped = (ascii(line)[1:-1].replace('"', "'") for line in lines)
    return '"""' + "\n".join(escaped) + '\n"""'
