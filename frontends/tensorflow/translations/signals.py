"""Fourier transforms from and to real signals, and the greedy decoding of labels."""

from __future__ import annotations

import numpy as np

from irconv.core import dtypes
from irconv.frontends.tensorflow.translations.builder import (
    Builder,
    Tensor,
    Untranslatable,
    require,
)
from irconv.frontends.tensorflow.translations.registry import translates

Parts = tuple[Tensor, Tensor]  # real and imaginary
LONGEST = 2**14  # points; a table takes their number squared
_FREE_LENGTH = "Its length is not fixed. Give the size with --input."


def _tables(length: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of the transform's matrix."""
    require(length <= LONGEST, f"Its length is past the limit of {LONGEST:,} points.")
    steps = np.arange(length)
    angles, phases = -2 * np.pi * steps / length, np.outer(steps[:rows], steps[:columns]) % length
    # An exact zero keeps the angle of a real bin from jumping between pi and -pi.
    return np.cos(angles)[phases], np.where(2 * steps % length, np.sin(angles), 0)[phases]


def _waves(b: Builder, x: Tensor, axis: int, length: int, bins: int) -> tuple[Tensor, Parts]:
    """The signal, cropped to `length`, and the transform's rows for the samples that it has."""
    cos, sin = (b.tensor(wave, x.dtype) for wave in _tables(length, length, bins))
    if x.has_rank and x.shape[axis] == length:
        return x, (cos, sin)
    cos, sin = (b.slice(wave, 0, 0, b.size(x, axis)) for wave in (cos, sin))
    return b.slice(x, axis, 0, length), (cos, sin)


def _transform(b: Builder, x: Tensor, lengths: list[int], bins: int) -> Parts:
    """The DFT along the last one or two axes, as matrix products."""
    x, (cos, sin) = _waves(b, b.cast(x, b.outputs[0].dtype), -1, lengths[-1], bins)
    real, imaginary = b.MatMul(x, cos), b.MatMul(x, sin)
    if len(lengths) == 1:
        return real, imaginary
    imaginary = b.slice(imaginary, -2, 0, lengths[0])
    if lengths[0] == 1:  # how TFLite writes a transform of one axis
        return b.slice(real, -2, 0, 1), imaginary
    real, waves = _waves(b, real, -2, lengths[0], lengths[0])
    cos, sin = (b.Transpose(wave, perm=[1, 0]) for wave in waves)
    return (
        b.MatMul(cos, real) - b.MatMul(sin, imaginary),
        b.MatMul(sin, real) + b.MatMul(cos, imaginary),
    )


def _spectrum(b: Builder, z: Tensor) -> Parts | None:
    """The real and imaginary parts of `z`, if it is the (reshaped) FFT of a real signal."""
    if operands := z.made_by("RFFT", "RFFT2D", "TFL_RFFT2D"):
        require(operands[1].static is not None, _FREE_LENGTH)
        lengths = operands[1].ints("length")
        return _transform(b, operands[0], lengths, lengths[-1] // 2 + 1)
    if (operands := z.made_by("FFT")) and (cast := operands[0].made_by("Cast")):
        if not (length := cast[0].shape[-1]):
            raise Untranslatable(_FREE_LENGTH)
        return _transform(b, cast[0], [length], length) if dtypes.is_float(cast[0].dtype) else None
    operands = z.made_by("Reshape", "TFL_RESHAPE", "Squeeze", "TFL_SQUEEZE")
    if not operands or (parts := _spectrum(b, operands[0])) is None:
        return None
    if len(operands) == 2:
        shape = b.vector(operands[1])
        return b.Reshape(parts[0], shape), b.Reshape(parts[1], shape)
    axes = z.producer.get_attr_value("squeeze_dims")
    return (b.Squeeze(parts[0], axes), b.Squeeze(parts[1], axes)) if axes else None


@translates("ComplexAbs", "Real", "Imag", "TFL_COMPLEX_ABS", "TFL_REAL", "TFL_IMAG")
def part_of_spectrum(b: Builder, z: Tensor) -> Tensor:
    parts = _spectrum(b, z)
    if parts is None:
        raise Untranslatable("Its input comes from a complex operator that irconv cannot split.")
    real, imaginary = parts
    if b.operator.lower().endswith("abs"):
        return b.Sqrt(real * real + imaginary * imaginary)
    return real if b.operator.lower().endswith("real") else imaginary


@translates("IRFFT")
def to_real_signal(b: Builder, z: Tensor, lengths: Tensor) -> Tensor:
    """Every bin but the first and the middle one stands for its mirror image too."""
    (length,), parts = lengths.ints("length"), z.made_by("Complex")
    require(parts, "Its input comes from a complex operator that irconv cannot split.")
    bins = length // 2 + 1
    shares = np.where(2 * np.arange(bins) % length, 2, 1)[:, None] / length
    real, imaginary = (
        b.MatMul(x if x.shape[-1] == bins else b.slice(x, -1, 0, bins), shares * table)
        for x, table in zip(parts, _tables(length, bins, length), strict=True)
    )
    return real + imaginary


@translates("RFFT", "RFFT2D", "FFT")
def transform(b: Builder, x: Tensor, *lengths: Tensor) -> None:
    """tf2onnx would stack the two parts along a new axis, which no other operator expects."""
    require(all(item.static is not None for item in lengths), _FREE_LENGTH)
    raise Untranslatable("Its complex result is an output, or an operator cannot be split.")


@translates("CTCGreedyDecoder")
def decode_greedily(b: Builder, logits: Tensor, lengths: Tensor) -> list[Tensor]:
    """tf2onnx always takes the last class as the blank."""
    blank = b.attribute("blank_index", -1)
    scores = b.Transpose(logits, perm=[1, 0, 2])
    labels = b.ArgMax(scores, axis=2, keepdims=0)
    is_inside = b.arange(b.size(logits, 0)) < b.Unsqueeze(b.cast(lengths, np.int64), [1])
    is_kept = is_inside & ~b.Equal(labels, b.size(logits, 2) + blank if blank < 0 else blank)
    if b.attribute("merge_repeated"):
        is_kept &= ~b.Equal(labels, b.slice(b.Pad(labels, [0, 1, 0, 0], -1), 1, 0, -1))
    counts = b.CumSum(b.cast(is_kept, np.int64), 1)
    places = b.Transpose(b.NonZero(is_kept), perm=[1, 0])
    columns = b.Unsqueeze(b.GatherND(counts, places) - 1, [1])
    indices = b.Concat(b.slice(places, 1, 0, 1), columns, axis=1)
    shape = b.vector(b.size(logits, 1), b.ReduceMax(counts, keepdims=0))
    best = b.Where(is_inside, b.ReduceMax(scores, [2], keepdims=0), 0)
    return [indices, b.GatherND(labels, places), shape, -b.ReduceSum(best, [1])]
