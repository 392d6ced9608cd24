"""Reads the user's own inputs, and refuses those that do not fit the model."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from irconv.core import dtypes
from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.wording import listed
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.values import Feed

_HOW = "Write it with numpy.savez(file, **{input name: array})."


def read(path: Path, inputs: Sequence[Input], constraints: Constraints) -> tuple[Feed, Sizes]:
    """The arrays of `--data` in the order of the inputs, and the free sizes that they set."""
    arrays = _arrays(path)
    keys = _keys(path, inputs, list(arrays))
    feed, sizes = Feed(), Sizes()
    for item, key in zip(inputs, keys, strict=True):
        where = f"--data {path}: {key!r}"
        if item.dtype is None:
            raise UsageError(f"{where} is no tensor in the model, so an array cannot give it.")
        _check_shape(where, item, arrays[key].shape, sizes)
        feed.append(_converted(where, arrays[key], item.dtype))
    for condition in constraints.required:
        if condition.names <= sizes.keys() and not condition.holds(sizes):
            found = ", ".join(f"{name} = {sizes[name]}" for name in sorted(condition.names))
            raise UsageError(f"--data {path} has {found}, but the build needs {condition.text}.")
    return feed, sizes


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise UsageError(f"--data {path} is not an .npz file. {_HOW}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
    except OSError as error:
        raise UsageError(f"--data {path} cannot be read: {error.strerror or error}.") from error
    except (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)  # NumPy raises a plain ValueError
        cause = "holds pickled objects, which can run code" if is_pickle else f"is damaged: {error}"
        raise UsageError(f"--data {path} {cause}. {_HOW}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"--data {path} is a zip file, but not an .npz file. {_HOW}")
    return arrays


def _keys(path: Path, inputs: Sequence[Input], given: list[str]) -> list[str]:
    """Each input's key. The source's names win, so that swapped renames cannot mix arrays up."""
    keys = [item.source_name for item in inputs]
    if set(keys) != set(given):
        keys = [item.label if item.label in given else item.source_name for item in inputs]
    missing = [item.label for item, key in zip(inputs, keys, strict=True) if key not in given]
    extra = [key for key in given if key not in keys]
    if missing or extra:
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"holds {listed(extra)}, which the model does not take"] if extra else []
        names = listed([item.label for item in inputs]) or "none"
        raise UsageError(f"--data {path} {' and '.join(faults)}.\nThe inputs are {names}. {_HOW}")
    return keys


def _check_shape(where: str, item: Input, shape: tuple[int, ...], sizes: Sizes) -> None:
    if item.shape is None:
        return
    pairs = list(zip(item.shape, shape, strict=False))
    if len(shape) != len(item.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        wanted = ", ".join(map(str, item.shape))
        raise UsageError(
            f"{where} has the shape {shape}, but the model takes ({wanted}).\n"
            "Give it in the source's layout, whatever the target's is."
        )
    for dim, size in pairs:
        if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
            raise UsageError(
                f"{where} has the shape {shape}, where the dimension {dim} is {size}, "
                f"but it is {sizes[dim]} elsewhere in the file."
            )


def _converted(where: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast to the input's dtype. Another width is allowed, as NumPy defaults to 64 bits."""
    if np.issubdtype(array.dtype, np.str_) and dtypes.is_text(dtype):
        return array.astype(object)
    is_float = dtypes.is_float(array.dtype) and dtypes.is_float(dtype)
    is_integer = dtypes.is_integer(array.dtype) and dtypes.is_integer(dtype)
    if array.dtype == dtype or is_float or is_integer:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C", copy=False)
        kept = np.isfinite(converted) == np.isfinite(array) if is_float else converted == array
        if array.dtype == dtype or np.all(kept):
            return converted
        raise UsageError(f"{where} has values that do not fit in the input's dtype, {dtype}.")
    raise UsageError(f"{where} has the dtype {array.dtype}, but the model takes {dtype}.")
