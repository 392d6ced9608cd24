"""What a folder keeps in `provenance.json` so that it can be verified later."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from irconv.core import privacy
from irconv.options import Options

SOURCE_FILE = "model.py"
_NUMBERS = re.compile(r"(?:[-+.,\[\]\s\de]|true|false|inf|nan)+")


@dataclass(frozen=True)
class Recipe:
    inputs: Sequence[str] = ()
    output_tensors: Sequence[str] = ()
    fix: dict[str, Any] = field(default_factory=dict)
    rename: dict[str, str] = field(default_factory=dict)
    trainable: bool = False
    io_layout: str = "native"
    edit: str | None = None  # the function's name: a folder never says what code to run
    defined: Sequence[str] = ()  # the operators that plugins spelled out
    code: str | None = None  # model.py as written, to which the places refer
    assume: Sequence[str] = ()
    signature: str | None = None
    drop_training: Sequence[str] = ()

    @staticmethod
    def of(options: Options, defined: Sequence[str], folder: Path) -> Recipe:
        edit, path = options.edit, folder / SOURCE_FILE
        return Recipe(
            options.inputs,
            options.output_tensors,
            stored_fix(options.fix),
            dict(options.rename),
            options.trainable,
            options.io_layout,
            None if edit is None else _name_of(edit),
            defined,
            path.read_text(encoding="utf-8") if path.is_file() else None,
            options.assume,
            options.signature,
            options.drop_training,
        )

    @staticmethod
    def read(stored: dict[str, Any]) -> Recipe:
        """Another version of irconv may have stored more keys, or fewer."""
        known = {item.name for item in fields(Recipe)}
        return Recipe(**{key: value for key, value in stored.items() if key in known})


def stored_fix(fix: Mapping[str, Any]) -> dict[str, Any]:
    """The values as JSON. One that holds a secret or a path is withheld, so `verify` needs it."""
    stored = json.loads(json.dumps(dict(fix), default=_listed))
    return {name: privacy.WITHHELD if _is_private(name, x) else x for name, x in stored.items()}


def _is_private(name: str, value: Any) -> bool:
    """Inputs are often called `key` or `token`, so their numbers count as a tensor's."""
    if isinstance(value, str) and privacy.without_folder(value) != value:
        return True
    if _NUMBERS.fullmatch(str(value).lower()):
        return privacy.is_secret(name, 0.0)
    return bool(privacy.secrets_in({name: value}))


def _name_of(edit: object) -> str:
    if callable(edit):
        return getattr(edit, "__name__", type(edit).__name__)
    return str(edit).rpartition(":")[2]


def _listed(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else str(item)  # arrays and tensors have it
