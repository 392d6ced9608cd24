"""Reads a manifest into builds. docs/batch.md defines the format."""

from __future__ import annotations

import difflib
import glob
import importlib.metadata
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from irconv import backends, plugins
from irconv.batching.jobs import READ, WRITTEN, Job
from irconv.core.errors import UsageError
from irconv.core.files import toml_file
from irconv.options import FLAGS, Form, check_choice, check_value

SCHEMA = 1
DEFAULT_OUTPUT = "{stem}_{target}"
_FORM = 'Start each build with [[build]], then source = "model.onnx" and target = "torch".'


def _is_text(item: Any) -> bool:
    return isinstance(item, str) and item != "" and "\0" not in item


def _is_texts(item: Any) -> bool:
    return all(map(_is_text, item)) if isinstance(item, list) else _is_text(item)


Kind = tuple[Callable[[Any], bool], str]  # a test of a value, and words for what passes it

_TEXT: Kind = _is_text, "text in quotes"
_TEXTS: Kind = _is_texts, "text in quotes, or a list of such"
_TABLE: Kind = (lambda item: isinstance(item, dict)), "a table, as in { name = 1 }"
_KINDS: dict[Form, Kind] = {
    Form.SWITCH: (lambda item: isinstance(item, bool), "true or false"),
    Form.NUMBER: (lambda item: type(item) in (int, float), "a number"),
    **dict.fromkeys([Form.TEXT, Form.PATH], _TEXT),
    **dict.fromkeys([Form.LIST, Form.NAMES], _TEXTS),
    **dict.fromkeys([Form.PAIRS, Form.LITERALS], _TABLE),
}
KEYS = {name: _KINDS[flag.form] for name, flag in FLAGS.items()} | {
    "source": _TEXTS,
    "target": _TEXTS,
    "rename": (
        lambda item: isinstance(item, dict) and all(map(_is_text, item.values())),
        'a table, as in { "old.name" = "new" }',
    ),
}


def read(path: Path) -> list[Job]:
    """All that is wrong with the text is refused here. A missing model fails only its own build."""
    document = toml_file.read(path, f"The manifest {path}", _FORM)
    try:
        return list(_jobs(document, path.parent))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _jobs(document: Mapping[str, Any], folder: Path) -> Iterator[Job]:
    schema = document.get("schema", SCHEMA)
    if type(schema) is not int or schema != SCHEMA:
        raise UsageError(
            f"this irconv reads schema = {SCHEMA}, not {schema!r}. Correct it, or upgrade irconv."
        )
    for key in document:
        if key in KEYS:
            raise UsageError(f"{key} belongs under [defaults] or under a [[build]].")
        _check_known(key, ("schema", "defaults", "build"))
    defaults, builds = document.get("defaults", {}), document.get("build")
    if not isinstance(defaults, dict):
        raise UsageError("the defaults go under one [defaults], in single brackets.")
    if not (builds and isinstance(builds, list) and all(isinstance(x, dict) for x in builds)):
        raise UsageError(f"there is no [[build]], in double brackets.\n{_FORM}")
    where = "[defaults]"
    try:
        _check_table(defaults)
        for number, table in enumerate(builds, 1):
            where = f"build {number}"
            _check_table(table)
            yield from _expanded(number, {"output": DEFAULT_OUTPUT} | defaults | table, folder)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


def _check_known(key: str, known: Collection[str]) -> None:
    if key not in known:
        nearest = difflib.get_close_matches(key.lower(), known, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(sorted(known))}."
        raise UsageError(f"there is no key {key!r}. {hint}")


def _check_table(table: Mapping[str, Any]) -> None:
    for key, item in table.items():
        _check_known(key, KEYS)
        fits, kind = KEYS[key]
        if not fits(item):
            raise UsageError(f"{key} takes {kind}, not {item!r}.")
        try:
            json.dumps(item)
        except TypeError as error:
            raise UsageError(f"{key} holds a date or a time. Put it in quotes.") from error
        if key in FLAGS:
            check_value(key, item, key)


def _expanded(number: int, table: dict[str, Any], folder: Path) -> Iterator[Job]:
    """One job for each source and target."""
    for key in ("source", "target"):
        if not table.get(key):
            raise UsageError(f"it has no {key}.\n{_FORM}")
    for key in table.keys() & {*READ, *WRITTEN}:
        table[key] = _at_home(table[key])
    patterns, targets = _listed(table.pop("source")), _listed(table.pop("target"))
    if not (table.get("plugins") or importlib.metadata.entry_points(group=plugins.GROUP)):
        for target in targets:
            check_choice("target", target, backends.NAMES)
    for source in (match for pattern in patterns for match in _matches(pattern, folder)):
        for target in targets:
            words = {"{stem}": _stem(source, folder), "{target}": target}
            filled = {key: _filled(key, table[key], words) for key in WRITTEN if key in table}
            yield Job(number, table | filled | {"source": source, "target": target})


def _listed(item: str | list[str]) -> list[str]:
    return [item] if isinstance(item, str) else item


def _at_home(item: str | list[str]) -> str | list[str]:
    """No shell has been at a leading `~`."""
    if isinstance(item, list):
        return [str(_at_home(text)) for text in item]
    return str(Path(item).expanduser()) if item.startswith("~/") else item


def _matches(pattern: str, folder: Path) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    stars_only = "*".join(map(glob.escape, pattern.split("*")))
    if found := sorted(glob.glob(stars_only, root_dir=folder)):  # noqa: PTH207 (skips hidden files)
        return found
    raise UsageError(f"nothing in {folder.resolve()} matches the source {pattern!r}.")


def _stem(source: str, folder: Path) -> str:
    place, colon, name = source.rpartition(":")
    if colon and not (folder / source).exists():
        return Path(place).stem if place.endswith(".py") else name.rpartition(".")[2]
    path = Path(source)
    if path.name in ("", "..", "saved_model.pb"):
        path = (folder / source.removesuffix("saved_model.pb")).resolve()
    return path.stem


def _filled(key: str, text: str, words: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[0] not in words:
            raise UsageError(f"{key} can hold {' and '.join(words)}, but not {match[0]}.")
        return words[match[0]]

    return re.sub(r"\{[^{}]*\}|[{}]", fill, text)
