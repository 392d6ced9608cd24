"""Converts tensors to and from NumPy, and tells which of them are tied."""

from __future__ import annotations

from collections.abc import Hashable

import ml_dtypes
import numpy as np
import torch

_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def array(tensor: torch.Tensor) -> np.ndarray:
    """Like `Tensor.numpy`, but also for bfloat16 and float8."""
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        bits = tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return array(bits).view(getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch.")))
    return tensor.numpy(force=True)


def from_array(contents: np.ndarray) -> torch.Tensor:
    """Copy an array into a contiguous tensor. Unlike `torch.tensor`, this takes bfloat16."""
    contents = np.array(contents, order="C")
    if contents.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(contents.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(contents)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for two views of the same elements, such as tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
