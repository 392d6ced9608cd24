"""Random numbers. tf2onnx seeds every node with 0, so two of them draw the same numbers."""

from __future__ import annotations

import numpy as np
from onnx import helper

from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates


def _draw(b: Builder, distribution: str, shape: Tensor, dtype: np.dtype) -> Tensor:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return b.op(f"Random{distribution}Like", b.ConstantOfShape(b.vector(shape)), dtype=element)


@translates("RandomStandardNormal")
def normal(b: Builder, shape: Tensor) -> Tensor:
    return _draw(b, "Normal", shape, b.outputs[0].dtype)


@translates("RandomUniform")
def uniform(b: Builder, shape: Tensor) -> Tensor:
    return _draw(b, "Uniform", shape, b.outputs[0].dtype)


@translates("RandomUniformInt")
def uniform_integers(b: Builder, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    count = b.cast(high, np.int64) - b.cast(low, np.int64)
    fraction = _draw(b, "Uniform", shape, np.dtype(np.float64))
    drawn = b.Min(b.cast(fraction * b.cast(count, np.float64), np.int64), count - 1)
    return b.cast(drawn + b.cast(low, np.int64), low.dtype)


@translates("Multinomial")
def categorical(b: Builder, logits: Tensor, count: Tensor) -> Tensor:
    dtype = b.outputs[0].dtype
    require(dtype in (np.int32, np.int64), f"It gives {dtype.name}.")
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return b.Multinomial(logits, sample_size=count.ints("number of samples")[0], dtype=element)
