"""Reads `--data`: an `.npz` file, or from Python a mapping of arrays."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irconv.core.errors import UsageError

if TYPE_CHECKING:  # `--help` imports this module, and must not wait for NumPy
    import numpy as np

Data = Path | Mapping[str, "np.ndarray"]

HOW_TO_WRITE = "Write it with numpy.savez(file, **{input name: array})."
_DEEPEST = 16  # a container can hold itself


def label(data: Data) -> str:
    """What messages call it."""
    return f"--data {data}" if isinstance(data, Path) else "data"


def read(data: Data) -> dict[str, np.ndarray]:
    """The arrays by name."""
    import numpy as np

    if not isinstance(data, Path):
        return dict(data)
    try:
        with data.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise UsageError(f"--data {data} is not an .npz file. {HOW_TO_WRITE}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
    except OSError as error:
        raise UsageError(f"--data {data} cannot be read: {error.strerror or error}.") from error
    except (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)  # NumPy raises a plain ValueError
        cause = "holds pickled objects, which can run code" if is_pickle else f"is damaged: {error}"
        raise UsageError(f"--data {data} {cause}. {HOW_TO_WRITE}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"--data {data} is a zip file, but not an .npz file. {HOW_TO_WRITE}")
    return arrays


def from_python(given: object) -> dict[str, np.ndarray]:
    """Copy a mapping of arrays or tensors. Those in nested dicts and lists get dotted names."""
    if not isinstance(given, Mapping) or not given:
        raise UsageError(
            "data takes the path of an .npz file, or a mapping from the inputs' names to arrays.",
            option="data",
        )
    arrays = {}
    for key, item in given.items():
        for name, array in _flattened(str(key), item):
            if name in arrays:
                raise UsageError(f"data holds {name!r} twice.", option="data")
            arrays[name] = array
    return arrays


def _flattened(name: str, item: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(item, list | tuple) and any(map(_holds_arrays, item)):
        item = dict(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    if not isinstance(item, Mapping) or name.count(".") > _DEEPEST:
        yield name, _array(name, item)
        return
    for key, inner in item.items():
        yield from _flattened(f"{name}.{key}", inner)


def _holds_arrays(item: Any, depth: int = 0) -> bool:
    """False for numbers and lists of them, which make one array."""
    if isinstance(item, list | tuple):
        return depth < _DEEPEST and any(_holds_arrays(inner, depth + 1) for inner in item[:1])
    import numpy as np

    return isinstance(item, Mapping) or (hasattr(item, "shape") and not np.isscalar(item))


def _array(name: str, item: Any) -> np.ndarray:
    import numpy as np

    if hasattr(item, "detach"):  # PyTorch's
        item = item.detach().cpu()
        item = item.float().numpy() if "bfloat16" in str(item.dtype) else item.numpy()
    try:
        array = np.array(item, order="C")
        if array.dtype != object:
            return array
        if all(isinstance(text, str) for text in array.flat):
            return array.astype(str)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"data: {name!r} is a {type(item).__name__}, not an array.", option="data")
