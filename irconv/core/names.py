"""Names that are unique, and identifiers that are safe, made from a model's own text."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

LONGEST = 64


def identifier(text: str, fallback: str = "x") -> str:
    """An ASCII identifier that recalls `text`, with no underscore at either end."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", text)[-LONGEST:].strip("_")
    if not name:
        return fallback
    return f"{fallback}_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


class Namespace:
    """Hands out each name once. Case does not count, as in a TensorFlow graph."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, else `wanted_2`, `wanted_3`, ..."""
        name = wanted
        while name.lower() in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name.lower())
        return name
