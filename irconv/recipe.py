"""What a folder keeps in `provenance.json` so that it can be verified later."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from irconv.options import Options

SOURCE_FILE = "model.py"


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

    @staticmethod
    def of(options: Options, defined: Sequence[str], folder: Path) -> Recipe:
        edit, path = options.edit, folder / SOURCE_FILE
        return Recipe(
            options.inputs,
            options.output_tensors,
            json.loads(json.dumps(dict(options.fix), default=_listed)),
            dict(options.rename),
            options.trainable,
            options.io_layout,
            edit and getattr(edit, "__name__", str(edit).rpartition(":")[2]),
            defined,
            path.read_text(encoding="utf-8") if path.is_file() else None,
            options.assume,
            options.signature,
        )

    @staticmethod
    def read(stored: dict[str, Any]) -> Recipe:
        """Another version of irconv may have stored more keys, or fewer."""
        known = {item.name for item in fields(Recipe)}
        return Recipe(**{key: value for key, value in stored.items() if key in known})


def _listed(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else str(item)  # arrays and tensors have it
