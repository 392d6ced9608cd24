"""Reads the user's own inputs, and refuses those that do not fit the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from irconv.core import dtypes
from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.files import user_data
from irconv.core.files.user_data import Data
from irconv.core.wording import listed
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.values import Feed


def read(data: Data, inputs: Sequence[Input], constraints: Constraints) -> tuple[Feed, Sizes]:
    """The arrays of `--data` in the order of the inputs, and the free sizes that they set."""
    arrays, label = user_data.read(data), user_data.label(data)
    keys = _keys(data, inputs, list(arrays))
    feed, sizes = Feed(), Sizes()
    for item, key in zip(inputs, keys, strict=True):
        where = f"{label}: {key!r}"
        if item.dtype is None:
            raise UsageError(f"{where} is no tensor in the model, so an array cannot give it.")
        _check_shape(where, item, arrays[key].shape, sizes)
        feed.append(_converted(where, arrays[key], item.dtype))
    for condition in constraints.required:
        if condition.names <= sizes.keys() and not condition.holds(sizes):
            found = ", ".join(f"{name} = {sizes[name]}" for name in sorted(condition.names))
            raise UsageError(f"{label} has {found}, but the build needs {condition.text}.")
    return feed, sizes


def samples(
    data: Data, inputs: Sequence[Input], splits_batches: bool
) -> list[dict[str, np.ndarray]]:
    """Cut `--data` along its first axis into sets of inputs. An array with only one serves all.

    Where that axis is free, each row is a sample if `splits_batches`.
    """
    arrays, parts = user_data.read(data), {}
    for item, key in zip(inputs, _keys(data, inputs, list(arrays)), strict=True):
        array, shape = arrays[key], item.shape
        rows = shape[0] if shape and isinstance(shape[0], int) else int(splits_batches)
        if shape is not None and array.ndim == len(shape) + 1:
            parts[key] = [np.asarray(row) for row in array]
        elif shape and array.ndim == len(shape) and rows and not 0 < len(array) <= rows:
            parts[key] = [array[i : i + rows] for i in range(0, len(array) - rows + 1, rows)]
        else:
            parts[key] = [array]
    counts = {key: len(own) for key, own in parts.items() if len(own) != 1}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f"{count} of {key!r}" for key, count in counts.items())
        raise UsageError(
            f"{user_data.label(data)} needs samples, as many of each input, but has {found}.",
            option="data",
        )
    count = max(counts.values(), default=1)
    return [{key: own[i % len(own)] for key, own in parts.items()} for i in range(count)]


def _keys(data: Data, inputs: Sequence[Input], given: list[str]) -> list[str]:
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
        advice = "" if isinstance(data, Mapping) else f" {user_data.HOW_TO_WRITE}"
        raise UsageError(
            f"{user_data.label(data)} {' and '.join(faults)}.\nThe inputs are {names}.{advice}"
        )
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
                f"but it is {sizes[dim]} elsewhere in the data."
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
