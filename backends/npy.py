"""The `npy` target: the source's weights as they are, one file each. It takes no graph."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from irconv.core import dtypes
from irconv.core.errors import UnsupportedError
from irconv.core.names import Namespace

FOLDER = "weights"
LONGEST_NAME = 200  # bytes, within every file system's limit


def write(weights: Mapping[str, np.ndarray], folder: Path) -> dict[str, str]:
    """Save each weight as a .npy file, and return the paths relative to `folder`."""
    if foreign := [name for name, x in weights.items() if dtypes.is_text(x.dtype)]:
        raise UnsupportedError(
            f"A .npy file cannot hold the dtype of: {', '.join(map(repr, foreign))}"
        )
    (folder / FOLDER).mkdir()
    stems = Namespace()
    paths = {name: f"{FOLDER}/{stems.claim(_stem(name))}.npy" for name in weights}
    for name, path in paths.items():
        np.save(folder / path, storable(weights[name]), allow_pickle=False)
    return paths


def storable(weight: np.ndarray) -> np.ndarray:
    """The same values in a dtype of numpy's own: bfloat16 and float8 as float32, int4 as int8."""
    if weight.dtype.type.__module__ == "numpy":
        return weight
    return weight.astype(np.int8 if dtypes.is_integer(weight.dtype) else np.float32)


def usage(folder: Path) -> str:
    """A line of Python that loads the weights."""
    return f"weights = {{p.stem: numpy.load(p) for p in Path({str(folder / FOLDER)!r}).iterdir()}}"


def _stem(name: str) -> str:
    """A file name for a weight: slashes become dots, and forbidden characters underscores."""
    plain = re.sub(r'[\\:*?"<>|\x00-\x1f]', "_", name.replace("/", "."))
    return plain.encode()[-LONGEST_NAME:].decode(errors="ignore").lstrip(".") or "weight"
