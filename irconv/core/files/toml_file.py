"""Reads a TOML file that a user wrote."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from irconv.core.errors import UsageError


def read(path: Path, name: str, form: str) -> dict[str, Any]:
    """Parse the file. Error messages call it `name`, and show `form` as the expected layout."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not text in UTF-8. Save it in that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name} is not TOML: {error}.\n{form}") from error
