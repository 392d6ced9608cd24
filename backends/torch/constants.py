"""Writes dtypes, and the constants that are short enough to be literals."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import calls
from irconv.backends.printer.calls import call, unless
from irconv.core import provenance, weights
from irconv.core.graph import array, dtype, rank

LARGEST_LITERAL = 8  # elements


def torch_dtype(value: ir.Value) -> str:
    """The value's dtype as code, such as `torch.int64`."""
    return f"torch.{dtype(value).name}"


def unusual_dtype(value: ir.Value) -> object:
    """A `dtype` argument that is left out for float32."""
    return unless(torch_dtype(value), "torch.float32")


def limit(element: str, side: str) -> str:
    """The code of a dtype's lowest or highest number."""
    return f"torch.{'i' if element.startswith('int') else 'f'}info(torch.{element}).{side}"


def as_frequencies(value: ir.Value, device: str | None) -> str | None:
    """The formula of rotary embedding, if a PyTorch source has filled this buffer with it."""
    origin, shape = provenance.weight_origin(value), weights.shape_of(value)
    if origin is None or not origin.is_buffer or origin.steps or len(shape) != 1 or shape[0] < 2:
        return None
    known, width = array(value).astype(np.float64), 2 * shape[0]
    if not 0 < known[-1] < 1:
        return None
    base = float(f"{known[-1] ** (width / (2 - width)):.5g}")
    powers = (np.arange(0, width, 2, dtype=np.float32) / np.float32(width)).astype(np.float64)
    if not np.allclose(known, base**-powers, rtol=2**-23, atol=0):  # its own rounding
        return None
    steps = call("torch.arange", 0, width, 2, device=device)
    return f"1 / {base} ** ({steps}.float() / {width})"


def as_literal(value: ir.Value) -> str | None:
    """The code that creates a constant, or None if that would be long."""
    shape = weights.shape_of(value)
    count = int(np.prod(shape))
    if 0 < count <= LARGEST_LITERAL:
        plain = dtype(value).name in ("bool", "float32", "int64")
        element = None if plain else torch_dtype(value)
        is_column = rank(value) > 1 and count > 1 and shape[-1] == 1
        numbers = array(value).ravel() if is_column else array(value)
        code = call("torch.tensor", calls.array_literal(numbers), dtype=element)
        return f"{code}.reshape{shape}" if is_column else code
    if dtype(value).name == "int64" and _counts_up(value):
        return f"torch.arange({count})" + (f".reshape{shape}" if len(shape) > 1 else "")
    return None


def filled(value: ir.Value) -> str | None:
    """The code that creates a constant of all zeros or all ones. None for any other."""
    for name, fill in (("torch.zeros", 0), ("torch.ones", 1)):
        if (array(value) == fill).all():
            return call(name, *weights.shape_of(value), dtype=unusual_dtype(value))
    return None


def _counts_up(value: ir.Value) -> bool:
    numbers = array(value).ravel()
    return numbers.size > 0 and bool((numbers == np.arange(numbers.size)).all())
