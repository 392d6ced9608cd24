"""Chooses which of a model's signatures is converted."""

from __future__ import annotations

from collections.abc import Collection

from irconv.core.errors import UsageError
from irconv.core.wording import listed

DEFAULT = "serving_default"


def choose(names: Collection[str], asked: str | None, is_needed: bool = True) -> str | None:
    """The signature that was asked for, else the default, else the only one.

    None if there is no signature, or if there are several and none is needed.
    """
    if asked is not None and asked not in names:
        if not names:
            raise UsageError(
                f"--signature {asked}: the model has no signatures.", option="signature"
            )
        raise _must_choose(f"The model has no signature {asked!r}.", names)
    if asked is not None or DEFAULT in names:
        return asked or DEFAULT
    if len(names) > 1 and is_needed:
        raise _must_choose("The model has several signatures, and no default.", names)
    return next(iter(names)) if len(names) == 1 else None


def _must_choose(cause: str, names: Collection[str]) -> UsageError:
    flags = [("--signature", name) for name in names]
    message = "\n  ".join([f"{cause} Add one of:", *map(" ".join, flags)])
    return UsageError(message, option="signature", suggestions=flags)


def notes(names: Collection[str], asked: str | None, chosen: str | None) -> list[str]:
    """A note for the report on the other signatures, unless the user chose one."""
    others = [name for name in names if name != chosen]
    if asked is not None or not others:
        return []
    return [f"Signatures that were not converted: {listed(others)}. Choose one with --signature."]
