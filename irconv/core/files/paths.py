"""Paths that users give, and the name of the generated source."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from irconv.core.errors import IrconvError, UsageError

SOURCE_FILE = "model.py"  # of a built folder


def usable(given: str | os.PathLike[str], refusal: type[IrconvError] = UsageError) -> Path:
    """Refuse a path at which no file can be, as `exists` and `resolve` raise on some of those."""
    path = Path(given)
    try:
        path.stat()
    except ValueError as error:
        raise refusal(f"{str(path)!r} is not a valid path: {error}.") from error
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise refusal(f"{path}: {error.strerror}.") from error
    return path
