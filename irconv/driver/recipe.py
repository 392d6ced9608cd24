"""What a folder keeps in `provenance.json` so that it can be verified later."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from irconv.core.files.paths import SOURCE_FILE
from irconv.core.host import privacy
from irconv.options import Options

# The options that `verify` takes from the folder, unless they are given again.
REMEMBERED: tuple[str, ...] = (
    "inputs",
    "output_tensors",
    "fix",
    "rename",
    "assume",
    "signature",
    "drop_training",
)
REMEMBERED += ("precision", "kv_cache")
_NUMBERS = re.compile(r"(?:[-+.,\[\]\s\de]|true|false|inf|nan)+")


@dataclass(frozen=True)
class Recipe:
    """The options of a build, and its `model.py` as it was written."""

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
    precision: str | None = None
    kv_cache: bool = False
    min_snr: float | None = None

    @staticmethod
    def of(options: Options, defined: Sequence[str], folder: Path) -> Recipe:
        """`folder` holds the files that the build has written."""
        edit, path = options.edit, folder / SOURCE_FILE
        given = {name: getattr(options, name) for name in (*REMEMBERED, "trainable", "io_layout")}
        given.update(fix=stored_fix(options.fix), rename=dict(options.rename))
        return Recipe(
            **given,
            edit=None if edit is None else _name_of(edit),
            defined=defined,
            min_snr=options.min_snr,
            code=path.read_text(encoding="utf-8") if path.is_file() else None,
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
