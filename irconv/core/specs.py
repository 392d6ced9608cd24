"""Reads what the user wrote in `--input` and `--fix`."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.errors import UsageError
from irconv.core.names import Namespace, identifier
from irconv.core.wording import unknown_name

_FORM = "Write NAME[:SHAPE[:DTYPE]], such as image:Nx3x224x224:float32."
_DTYPES = {item.numpy().name: item for item in ir.DataType if item != ir.DataType.UNDEFINED}


@dataclass(frozen=True)
class InputSpec:
    """One `--input`. What the user left out is None."""

    name: str
    shape: list[int | str | None] | None  # a size of None is free and has no name
    dtype: ir.DataType | None


def parse_input(text: str, names: Collection[str]) -> InputSpec:
    """Parse `NAME[:SHAPE[:DTYPE]]`. A name may hold colons, so the longest known one wins."""
    parts = text.split(":")
    for count in range(len(parts), 0, -1):
        if (name := ":".join(parts[:count])) in names:
            shape, dtype, *rest = [*parts[count:], "", ""]
            if any(rest):
                raise UsageError(f"--input {text}: too many colons. {_FORM}")
            if shape in _DTYPES and not dtype:
                shape, dtype = "", shape
            if dtype and dtype not in _DTYPES:
                raise UsageError(f"--input {text}: {dtype!r} is not a dtype. {_FORM}")
            return InputSpec(name, _parse_shape(shape, text), _DTYPES.get(dtype))
    raise unknown_name("--input", "tensor", parts[0], names)


def _parse_shape(shape: str, text: str) -> list[int | str | None] | None:
    if shape in ("", "scalar"):
        return [] if shape else None
    sizes: list[int | str | None] = []
    for size in shape.removesuffix(",").split("," if "," in shape else "x"):
        if size in ("?", "-1", "None"):
            sizes.append(None)
        elif re.fullmatch(r"[0-9]{1,18}|[A-Za-z][A-Za-z0-9_]*", size):
            sizes.append(int(size) if size.isdigit() else size)
        else:
            raise UsageError(f"--input {text}: {size!r} is neither a number nor a word. {_FORM}")
    return sizes


def named_sizes(shapes: Sequence[Sequence[int | str | None]]) -> list[list[int | str]]:
    """The shapes, with a new name for each unnamed free size."""
    names = Namespace(str(size) for shape in shapes for size in shape)
    return [
        [names.claim(f"d{i}" if i else "N") if size is None else size for i, size in enumerate(own)]
        for own in shapes
    ]


def own_size_name(names: Namespace, word: str, port: str) -> str:
    """A name for one more axis that has the size `word`, such as `L_mask`."""
    return names.claim(identifier(f"{word}_{port[:40]}", word))


def fixed_contents(given: Any, value: ir.Value) -> np.ndarray:
    """Convert the value of a `--fix` to an array with the dtype and shape of `value`."""
    flag = f"--fix {value.name}"
    if not isinstance(value.type, ir.TensorType):
        raise UsageError(f"{flag}: only a tensor of known dtype can be fixed.")
    element = value.type.dtype.numpy()
    try:
        spelled = isinstance(given, str)
        wanted = np.asarray(json.loads(given.lower()) if spelled else given)
        with np.errstate(invalid="ignore"):
            contents = wanted.astype(element)
        fits = not dtypes.is_text(wanted.dtype) and (
            value.type.dtype.is_floating_point() or np.array_equal(contents, wanted)
        )
    except (ValueError, TypeError, OverflowError):
        fits = False
    if not fits:
        raise UsageError(f"{flag}: {given!r} is not a number or a list of {element.name}.")
    if value.shape is None:
        return contents
    aligned = ((1,) * len(value.shape) + contents.shape)[contents.ndim :]
    pairs = zip(value.shape, aligned, strict=True)
    try:
        return np.broadcast_to(contents, [a if isinstance(a, int) else b for a, b in pairs]).copy()
    except ValueError as error:
        shapes = f"shape {list(contents.shape)} does not fit {value.shape}"
        raise UsageError(f"{flag}: a value of {shapes}.") from error
