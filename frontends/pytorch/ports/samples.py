"""What `--data` tells about the inputs: their names, shapes and dtypes, and values that run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from irconv.core import dtypes
from irconv.core.errors import UsageError
from irconv.core.files import user_data
from irconv.core.interfaces.source import Reading
from irconv.core.specs import parse_input
from irconv.core.wording import listed
from irconv.frontends.pytorch import calls
from irconv.frontends.pytorch.tensors import from_array

Arrays = Mapping[str, np.ndarray]


def read(reading: Reading) -> dict[str, np.ndarray]:
    """The arrays by the source's names. Empty if there are none."""
    if reading.data is None:
        return {}
    try:
        arrays = user_data.read(reading.data)
    except UsageError:
        if reading.inputs:  # verification reports it, if it needs the file
            return {}
        raise
    olds = {new: old for old, new in reading.rename.items() if old not in arrays}
    return {olds.get(name, name): array for name, array in arrays.items()}


def input_flags(module: nn.Module, reading: Reading, arrays: Arrays) -> list[tuple[str, ...]]:
    """The `--input`s, completed from the arrays. There are several to try if floats differ.

    NumPy makes float64 by default, so such data seldom means that the model takes float64.
    """
    given = reading.inputs or names(module, reading, arrays)
    held = itertools.chain(module.parameters(), module.buffers())
    kept: list[Sequence[str]] = [("float16", "float32"), (), ("float16", "float32", "float64")]
    if not any(tensor.is_floating_point() for tensor in held):
        kept.reverse()
    options = (tuple(_completed(text, arrays, floats) for text in given) for floats in kept)
    return list(dict.fromkeys(options))


def tensors(call: calls.Call, arrays: Arrays) -> dict[str, torch.Tensor]:
    """The arrays that fit an input of the call, in its dtype."""
    found = {}
    for name, shape in call.shapes.items():
        array = arrays.get(name)
        if array is not None and array.ndim == len(shape) and not dtypes.is_text(array.dtype):
            native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
            pairs = zip(shape, array.shape, strict=True)
            if all(size == own for size, own in pairs if isinstance(size, int)):
                found[name] = from_array(native).to(call.dtypes[name])
    return found


def names(module: nn.Module, reading: Reading, arrays: Arrays) -> list[str]:
    """The inputs that the arrays stand for, in the order of the parameters of `forward`."""
    parameters = calls.signature_of(module).parameters
    is_open = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values())
    unknown = [name for name in arrays if name.partition(".")[0] not in parameters]
    if unknown and not is_open and reading.data is not None:
        raise UsageError(
            f"{user_data.label(reading.data)} holds {listed(unknown)}, which "
            f"forward({', '.join(parameters)}) does not take.\nName each array after its "
            "parameter. Tensors in a dict or a list have dotted names, as in batch.image.",
            option="data",
        )
    places = {name: place for place, name in enumerate(parameters)}
    free = (name for name in arrays if name not in reading.fix)
    return sorted(free, key=lambda name: places.get(name.partition(".")[0], len(places)))


def _completed(text: str, arrays: Arrays, floats: Sequence[str]) -> str:
    """`floats` are the float dtypes to keep. Others are left to the dtype of the weights."""
    name, _, rest = text.partition(":")
    if name not in arrays:
        return text
    spec, array = parse_input(text, [name]), arrays[name]
    if dtypes.is_text(array.dtype):
        raise UsageError(f"--data: {name!r} holds text, and a PyTorch model takes numbers.")
    if spec.shape is None:
        shape = "x".join(map(str, array.shape)) or "scalar"
    else:
        shape, floats = rest.partition(":")[0], ()
    dtype = spec.dtype.numpy().name if spec.dtype else array.dtype.name
    if not spec.dtype and dtypes.is_float(array.dtype) and dtype not in floats:
        return f"{name}:{shape}"
    return f"{name}:{shape}:{dtype}"
