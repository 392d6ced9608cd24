"""Finds the limits of dtypes among the numbers of generated code, so that they can be named."""

from __future__ import annotations

import re
from collections.abc import Callable

from irconv.core import dtypes

_LARGEST = {repr(float(dtypes.largest(name))): name for name in ("bfloat16", "float32", "float64")}
_LARGEST |= {str(2**63 - 1): "int64"}
_LIMITS = {text: (name, "max") for text, name in _LARGEST.items()}
_LIMITS |= {f"-{text}": (name, "min") for text, name in _LARGEST.items() if name != "int64"}
_LIMITS |= {str(-(2**63)): ("int64", "min")}
_NUMBERS = "|".join(map(re.escape, _LIMITS))
# A quoted text is matched only to be left as it is.
_LIMIT = re.compile(rf"'[^'\n]*'|(?<![\w.)\]])({_NUMBERS})\b")


def named(code: str, spell: Callable[[str, str], str]) -> str:
    """Replace each limit by `spell(dtype, side)`, where the side is "min" or "max"."""
    return _LIMIT.sub(lambda match: spell(*_LIMITS[match[1]]) if match[1] else match[0], code)
