"""The pairs that a user states where the dataflow leaves a choice. See docs/transfer.md."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from irconv.core.errors import UsageError
from irconv.core.files import toml_file
from irconv.core.wording import unknown_name
from irconv.matching.layers import Layer
from irconv.matching.pairing import Pairing

_TABLE = "weights"
_FORM = f'Write [{_TABLE}], and under it lines such as "left.weight" = "branch_a/kernel".'


def read(given: Path | Mapping[str, str] | None) -> dict[str, str]:
    """Map the names of the user's weights to those of the source's."""
    if not isinstance(given, Path):
        return dict(_pairs(given or {}, "mapping"))
    where = f"--mapping {given}"
    document = toml_file.read(given, where, _FORM)
    if list(document) != [_TABLE] or not isinstance(document[_TABLE], dict):
        found = ", ".join(map(repr, document)) or "nothing"
        raise UsageError(f"{where} must hold one table, [{_TABLE}], but holds {found}.\n{_FORM}")
    pairs = list(_pairs(document[_TABLE], where))
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{where} names {twice[0]!r} twice.")
    return dict(pairs)


def _pairs(table: Mapping[str, Any], where: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """TOML reads `left.weight` without quotes as a key in a table."""
    for key, item in table.items():
        if isinstance(item, Mapping):
            yield from _pairs(item, where, f"{prefix}{key}.")
        elif isinstance(item, str):
            yield f"{prefix}{key}", item
        else:
            raise UsageError(f"{where}: {prefix}{key} must be the name of a weight, in quotes.")


def check_names(mapping: Mapping[str, str], ours: Sequence[Layer], theirs: Sequence[Layer]) -> None:
    """Refuse a mapping that names a weight which does not exist."""
    own, others = ([name for layer in side for name in layer.weights] for side in (ours, theirs))
    for name, source in mapping.items():
        if name not in own:
            raise unknown_name("--mapping", "weight", name, dict.fromkeys(own))
        if source not in others:
            raise unknown_name("--mapping", "weight", source, dict.fromkeys(others), "the source")


def check_followed(mapping: Mapping[str, str], pairing: Pairing) -> None:
    """Refuse a mapping that contradicts the dataflow."""
    for name, source in mapping.items():
        found = [theirs for ours, theirs in pairing.partners.items() if name in ours.weights]
        if found and not any(source in layer.weights for layer in found):
            raise UsageError(
                f"--mapping pairs {name!r} with {source!r}, but its place is that of "
                f"{found[0].weights[0]!r}.\nA mapping chooses among layers in the same place, "
                "each once. Correct that line, or remove it."
            )


def refuse_ties(pairing: Pairing) -> None:
    """Refuse an ambiguous pairing, and print a mapping file to start from."""
    if not pairing.ties:
        return
    lines = ["The dataflow does not tell which of these layers is which:"]
    for ours, theirs in pairing.ties:
        own, others = (", ".join(layer.name for layer in side) for side in (ours, theirs))
        lines.append(f"  yours: {own}; the source's: {others}")
    lines += ["Save these lines, put the right sides in order, and give the file with --mapping:"]
    mapping = {
        a.weights[0]: b.weights[0]
        for tie in pairing.ties
        for a, b in zip(*tie, strict=True)
        if a.weights and b.weights
    }
    lines += [f"  [{_TABLE}]", *(f"  {_quoted(a)} = {_quoted(b)}" for a, b in mapping.items())]
    raise UsageError("\n".join(lines))


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
