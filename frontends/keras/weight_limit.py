"""Keeps a small file from having Keras initialise weights that the file cannot hold."""

from __future__ import annotations

import contextlib
import math
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from irconv.core import work_limits
from irconv.core.errors import SourceError


@contextlib.contextmanager
def within_file(keras: Any, path: Path) -> Iterator[None]:
    """Keras makes every weight that the config asks for before it reads any."""
    layer, thread = keras.layers.Layer, threading.get_ident()
    add_weight, stored, asked = layer.add_weight, _unzipped_size(path), 0

    def counted(self: Any, *placed: Any, **named: Any) -> Any:
        nonlocal asked
        shapes = (x for x in (named.get("shape"), *placed[:2]) if not isinstance(x, str | None))
        if threading.get_ident() == thread:
            with contextlib.suppress(TypeError, ValueError):  # Keras reports a wrong shape
                asked += 4 * math.prod(map(int, next(shapes, ())))
            work_limits.check_unpacked(f"The weights that {path} describes", asked, stored)
        return add_weight(self, *placed, **named)

    layer.add_weight = counted
    try:
        yield
    except SourceError:  # by now Keras may have wrapped the cause in errors of its own
        work_limits.check_unpacked(f"The weights that {path} describes", asked, stored)
        raise
    finally:
        layer.add_weight = add_weight


def _unzipped_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
