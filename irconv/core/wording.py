"""Phrases that many messages share."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

from irconv.core.errors import UsageError


def listed(names: Iterable[object], most: int = 8) -> str:
    """The names, quoted and each given once, as in `'a', 'b' and 3 more`."""
    quoted = list(dict.fromkeys(map(repr, names)))
    shown = ", ".join(quoted[:most])
    return f"{shown} and {len(quoted) - most} more" if len(quoted) > most else shown


def unknown_name(
    flag: str, what: str, name: str, known: Collection[str], owner: str = "the model"
) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    nearest = difflib.get_close_matches(name, known, n=3, cutoff=0.5)
    hint = f"Nearest: {listed(nearest)}." if nearest else f"Some that exist: {listed(known)}."
    return UsageError(f"{flag}: {owner} has no {what} {name!r}. {hint}")
