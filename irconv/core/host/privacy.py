"""Keeps secrets and this machine's paths out of the files that irconv writes."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

WITHHELD = "<withheld>"
SHORTEST_SOUGHT = 6  # characters; a shorter secret cannot be told from the words of a message

_SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|secret|credential|apikey)s?"
    r"|o?auth(ori[sz]ation|entication|n|z)?|bearer|cookies?|creds?|jwt|pwd"
)
# Models use these words too, so they mark a number only as the last word of a name.
_TOKEN_WORD = re.compile(r".*token|(access|api|auth|license|private|secret|ssh)?key")
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]+)=([^&;#\s'\"]+)")
# In a traceback, the lines under a frame quote the source.
_QUOTED_SOURCE = re.compile(r'^(( *)File ".*", line \d+.*)(?:\n\2 +.*)+', re.MULTILINE)
_SIGNATURES = ("sig", "signature")

_secrets = contextvars.ContextVar[frozenset[str]]("secrets", default=frozenset())


def is_secret(name: object, value: object) -> bool:
    """Whether the name marks this value as a secret: `hf_token` does, and `num_tokens` does not."""
    if value is None or isinstance(value, bool):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value if isinstance(item, str | bytes))
    if isinstance(value, str | bytes):
        return any(_TOKEN_WORD.fullmatch(word.removesuffix("s")) for word in words)
    return isinstance(value, int) and bool(words and _TOKEN_WORD.fullmatch(words[-1]))


def withhold(item: Any, found: set[str] | None = None) -> Any:
    """A copy of nested arguments without their secrets, which are added to `found`."""
    found = set() if found is None else found
    if isinstance(item, Mapping):
        return {name: _withhold_named(name, value, found) for name, value in item.items()}
    if isinstance(item, list | tuple):
        if len(item) == 2 and isinstance(item[0], str):  # such as an HTTP header
            return [withhold(item[0], found), _withhold_named(item[0], item[1], found)]
        return [withhold(value, found) for value in item]
    return _without_url_secrets(item, found) if isinstance(item, str) else item


def secrets_in(*arguments: Any) -> frozenset[str]:
    """The texts that `withhold` would take out."""
    found: set[str] = set()
    for item in arguments:
        withhold(item, found)
    return frozenset(found)


@contextlib.contextmanager
def withholding(*arguments: Any) -> Iterator[None]:
    """Add the secrets in these arguments to `current_secrets` for the duration."""
    token = _secrets.set(_secrets.get() | secrets_in(*arguments))
    try:
        yield
    finally:
        _secrets.reset(token)


def current_secrets() -> frozenset[str]:
    """The secrets among the arguments of the running command."""
    return _secrets.get()


class Scrubber:
    """Takes secrets and source lines out of a message, and cuts paths to their last name."""

    def __init__(self, secrets: Iterable[str]) -> None:
        sought = (secret for secret in secrets if len(secret) >= SHORTEST_SOUGHT)
        self._secrets = sorted(sought, key=len, reverse=True)
        folders = {tempfile.gettempdir(), sys.prefix, sys.base_prefix}
        for find in (Path.cwd, Path.home):
            with contextlib.suppress(OSError, RuntimeError):
                folders.add(str(find()))
        # These are spelled out, as their names may hold spaces.
        known = "|".join(map(re.escape, sorted(folders - {"/"}, key=len, reverse=True)))
        part = r"/[^\s/'\"`:,;()\[\]<>]+"
        self._path = re.compile(rf"(?<![\w.~-])(?:({known})(?![\w-])(?:{part})*|(?:{part}){{2,}})")

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, WITHHELD)
        text = _QUOTED_SOURCE.sub(r"\1", text)
        return self._path.sub(self._shortened, _without_url_secrets(text, set()))

    def prose(self, item: Any) -> Any:
        """Scrub the sentences in nested JSON. A single word is a name, and is left as it is."""
        if isinstance(item, dict):
            return {key: self.prose(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [self.prose(value) for value in item]
        return self(item) if isinstance(item, str) and " " in item else item

    @staticmethod
    def _shortened(match: re.Match[str]) -> str:
        """Shorten a path only if it exists, since tensors have names like `/conv/Conv`."""
        path = PurePath(match[0])
        if match[0].rstrip(".") == match[1]:
            return "<folder>"
        return path.name if match[1] or os.path.lexists(PurePath(*path.parts[:3])) else match[0]


def without_folder(text: str) -> str:
    """An argument that is an absolute path, cut to its last name."""
    is_path = text.startswith(("/", "~/", "file:/"))
    return PurePath(text).name or text if is_path else text


def _withhold_named(name: object, value: Any, found: set[str]) -> Any:
    if not is_secret(name, value):
        return withhold(value, found)
    found.update(_texts(value))
    return WITHHELD


def _texts(item: Any) -> Iterator[str]:
    if isinstance(item, Mapping | list | tuple):
        for value in item.values() if isinstance(item, Mapping) else item:
            yield from _texts(value)
    else:
        yield item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _without_url_secrets(text: str, found: set[str]) -> str:
    def user(match: re.Match[str]) -> str:
        found.update((match[0], match[0].rpartition(":")[2]))
        return WITHHELD

    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        if not (is_secret(name, value) or name.lower().rpartition("-")[2] in _SIGNATURES):
            return match[0]
        found.add(value)
        return f"{name}={WITHHELD}"

    return _URL_PARAMETER.sub(parameter, _URL_USER.sub(user, text))
