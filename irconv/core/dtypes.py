"""The dtype policy: what counts as a float or an integer, its tolerance, and how it widens.

Do not test `dtype.kind`: it is "V" for bfloat16, most float8 types and the 4-bit integers.
"""

from __future__ import annotations

import enum
from typing import Any, cast

import ml_dtypes
import numpy as np

DType = Any  # of NumPy, onnx_ir, PyTorch or TensorFlow, or a name such as "float32"

HALVES = "float16", "bfloat16"
TOLERANCE, HALF_TOLERANCE = 1e-3, 1e-2  # the default relative errors of verification
MIN_SNR = 20.0  # dB; the default of `--min-snr`
BFLOAT16_OPSET = 22  # the first in which Conv, the pools and most activations take bfloat16
# The attributes that hold a dtype.
DTYPE_ATTRIBUTES = {"dtype", "output_dtype", "output_datatype", "precision", "to"}
DTYPE_ATTRIBUTES |= {"softmax_precision", "stash_type"}

# NumPy's own functions reject the dtypes that ml_dtypes adds. These take both.
finfo, iinfo = ml_dtypes.finfo, ml_dtypes.iinfo


def _name(dtype: DType) -> str:
    if isinstance(dtype, enum.Enum):  # onnx_ir's, which a child process need not import
        return cast("Any", dtype).numpy().name if dtype else ""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point type of any width, bfloat16 and float8 included."""
    return _name(dtype).startswith(("float", "bfloat"))


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return _name(dtype) in HALVES


def is_native(dtype: np.dtype) -> bool:
    """Whether NumPy has it itself. Most libraries cannot exchange the others with NumPy."""
    return np.dtype(dtype).isbuiltin != 2


def is_complex(dtype: DType) -> bool:
    """Whether each element is a pair of floats."""
    return _name(dtype).startswith("complex")


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or complex, so that results are compared within a tolerance."""
    return is_float(dtype) or is_complex(dtype)


def is_signed(dtype: DType) -> bool:
    """Whether it is a signed integer. This is false for floats."""
    return _name(dtype).startswith("int")


def is_unsigned(dtype: DType) -> bool:
    """Whether it is an unsigned integer. This is false for bool."""
    return _name(dtype).startswith("uint")


def is_integer(dtype: DType) -> bool:
    """Whether it is an integer of any width, signed or not. This is false for bool."""
    return _name(dtype).startswith(("int", "uint"))


def is_bool(dtype: DType) -> bool:
    """Whether its elements are true or false."""
    return _name(dtype) == "bool"


def is_integral(dtype: DType) -> bool:
    """Whether it is an integer or bool."""
    return is_integer(dtype) or is_bool(dtype)


def is_real(dtype: DType) -> bool:
    """Whether it is a float, an integer or bool."""
    return is_float(dtype) or is_integral(dtype)


def is_text(dtype: DType) -> bool:
    """Whether it holds strings. ONNX's strings are arrays of objects in NumPy."""
    return _name(dtype).startswith(("object", "str", "bytes"))


def tolerance(dtype: DType) -> float:
    """The relative error that verification allows by default in a result of this dtype."""
    return HALF_TOLERANCE if is_half(dtype) else TOLERANCE


def epsilon(dtype: DType) -> float:
    """The distance from 1 to the next float of this dtype."""
    return float(finfo(_name(dtype)).eps)


def largest(dtype: DType) -> float:
    """The largest finite float of this dtype."""
    return float(finfo(_name(dtype)).max)


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype to accumulate in: float32, or a wider one if that cannot hold the values."""
    return np.promote_types(dtype, np.float32)


def widest(dtype: DType) -> type:
    """The dtype to measure errors in: float64, or complex128 for complex values."""
    return np.complex128 if is_complex(dtype) else np.float64
