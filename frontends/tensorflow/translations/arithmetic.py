"""Arithmetic, comparisons and choices. No integer goes through a float."""

from __future__ import annotations

import functools
import operator
import string

import numpy as np

from irconv.core import dtypes
from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates

_MOVING = ("Cast", "StridedSlice", "Slice", "GatherV2", "Unpack", "Reshape", "Squeeze", "Prod")
_GROWING = ("Add", "AddV2", "Mul", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Pack", "ConcatV2")
_DEEPEST = 12


def _from_sizes(x: Tensor, signed: bool, depth: int = _DEEPEST) -> bool:
    """Whether integers are computed from sizes alone and, unless `signed`, never negative."""
    if not x.is_integer or not depth:
        return False
    if (contents := x.static) is not None:
        return signed or bool(np.all(contents >= 0))
    parts = x.made_by(*_MOVING)[:1] or x.made_by(*_GROWING)
    if signed:
        parts = parts or x.made_by("Sub", "Neg")
    if parts:
        return all(_from_sizes(part, signed, depth - 1) for part in parts)
    return x.producer.type in ("Shape", "Size")


@translates("FloorDiv")
def floor_divide(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if not x.is_integer:
        return b.Floor(x / y)
    if dtypes.is_unsigned(x.dtype) or (
        _from_sizes(x, signed=False) and _from_sizes(y, signed=False)
    ):
        return x / y
    if _from_sizes(x, signed=True):  # too small to overflow, and shape inference can follow this
        return (x - b.Mod(x, y)) / y
    truncated = x / y
    return truncated - b.cast(~b.Equal(x - truncated * y, b.Mod(x, y)), x.dtype)


@translates("FloorMod")
def floor_modulo(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.is_integer:
        return b.Mod(x, y)
    rest = b.Mod(x, y, fmod=1)
    return b.Where(rest * b.Sign(y) < 0, rest + y, rest)


@translates("TruncateDiv")
def truncate_divide(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    ratio = x / y
    return ratio if x.is_integer else b.Where(ratio < 0, b.Ceil(ratio), b.Floor(ratio))


@translates("TruncateMod", "Mod")
def truncate_modulo(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x - x / y * y if x.is_integer else b.Mod(x, y, fmod=1)


@translates("Round")
def round_to_even(b: Builder, x: Tensor) -> Tensor:
    return x if x.is_integer else b.Round(x)


@translates("AddN")
def add_all(b: Builder, *terms: Tensor) -> Tensor | None:
    return functools.reduce(operator.add, terms) if terms[0].is_integer else None


@translates("Pow")
def power(b: Builder, x: Tensor, y: Tensor) -> Tensor | None:
    """By repeated squaring for integers, since onnxruntime computes their powers in float64."""
    if not x.is_integer:
        return None
    known = y.static
    if known is not None and not known.ndim and known > 0:
        result = x
        for bit in f"{int(known):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
        return result
    # Only the powers of -1, 0 and 1 fit past 63, and they depend on the parity alone.
    exponent = b.Min(b.cast(y, np.int64), 62 + b.Mod(b.cast(y, np.int64), 2))
    result = b.tensor(1, x.dtype)
    for place in reversed(range(6)):
        result = result * result * b.where(b.Equal(b.Mod(exponent / 2**place, 2), 1), x, 1)
    return result


@translates("LeftShift", "RightShift")
def shift(b: Builder, x: Tensor, count: Tensor) -> Tensor:
    """ONNX shifts unsigned integers only. TensorFlow clamps the count to the width."""
    most = 8 * x.dtype.itemsize - 1
    if dtypes.is_unsigned(x.dtype):
        direction = b.operator.removesuffix("Shift").upper()
        return b.BitShift(x, b.Min(count, most), direction=direction)
    places = b.Clip(b.cast(count, np.int64), 0, most)
    powers = np.array([2**place for place in range(most)], x.dtype)
    for part in (places / 2, places - places / 2):  # 2**most itself does not fit
        factor = b.Gather(powers, part)
        x = x * factor if b.operator == "LeftShift" else (x - b.Mod(x, factor)) / factor
    return x


@translates("Greater", "Less")
def compare(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.op(b.operator, x, y)


@translates("Equal", "NotEqual")
def equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(x.dtype != object, "It compares strings.")
    return b.Equal(x, y) if b.operator == "Equal" else ~b.Equal(x, y)


@translates("Maximum")
def maximum(b: Builder, x: Tensor, y: Tensor) -> Tensor | None:
    """`max(x, slope * x)` is how TensorFlow 1 wrote a leaky ReLU."""
    for plain, scaled in ((x, y), (y, x)):
        factors = scaled.made_by("Mul")
        for slope, other in (factors, factors[::-1]) if factors else ():
            known = slope.static
            is_slope = known is not None and not known.ndim and 0 < known < 1
            if is_slope and other.name == plain.name and x.dtype == np.float32:
                return b.LeakyRelu(plain, alpha=slope.constant("slope"))
    return None


@translates("ClipByValue")
def clip(b: Builder, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Where the bounds cross, TensorFlow takes the lower one and ONNX's Clip the upper."""
    bottom, top = low.static, high.static
    if bottom is None or top is None or bottom.ndim or top.ndim or bottom > top:
        return b.Max(b.Min(x, high), low)
    return b.Clip(x, low, high)


@translates("Select", "SelectV2")
def select(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """tf2onnx multiplies by the condition, so a NaN on the side not chosen comes through."""
    if b.operator == "Select" and condition.rank == 1:
        rank = next((side for side in (x, y) if side.has_rank), b.outputs[0]).rank
        if rank > 1:  # it then chooses rows
            condition = b.Unsqueeze(condition, range(1, rank))
    return b.where(condition, x, y)


@translates("EnsureShape", "Snapshot", "PreventGradient", "CheckNumericsV2")
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@translates("BiasAdd", "BiasAddV1")
def add_bias(b: Builder, x: Tensor, bias: Tensor) -> Tensor:
    if b.attribute("data_format", "NHWC").startswith("NC"):
        bias = b.Reshape(bias, [-1] + [1] * (x.rank - 2))
    return x + bias


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def multiply_matrices(b: Builder, x: Tensor, y: Tensor) -> Tensor | None:
    """tf2onnx leaves out the transposition of an operand whose rank it does not know."""
    if x.dtype != b.outputs[0].dtype:
        require(x.has_rank and y.has_rank, "The rank of an input is unknown.")
        return None
    operands = []
    for side, names in ((x, ("transpose_a", "adj_x")), (y, ("transpose_b", "adj_y"))):
        if any(map(b.attribute, names)):
            require(not dtypes.is_complex(side.dtype), "It conjugates complex numbers.")
            rank = 2 if b.operator == "MatMul" and not side.has_rank else side.rank
            side = b.Transpose(side, perm=[*range(rank - 2), rank - 1, rank - 2])
        operands.append(side)
    return b.MatMul(*operands)


@translates("Einsum")
def einsum(b: Builder, *operands: Tensor) -> None:
    """tf2onnx lowers the case of the letters, which would make `a` and `A` one axis."""
    equation = b.attribute("equation")
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    require(len(capitals) <= len(free), "It has more than 26 axes.")
    letters = dict(zip(capitals, free, strict=False))
    b.node.set_attr("equation", "".join(letters.get(letter, letter) for letter in equation))


@translates("Mean")
def mean(b: Builder, x: Tensor, axes: Tensor) -> Tensor | None:
    """The mean of integers is their sum, divided and rounded towards zero."""
    if not x.is_integer:
        return None
    settings = {"keepdims": int(b.attribute("keep_dims", 0)), "noop_with_empty_axes": 1}
    total = b.ReduceSum(b.cast(x, np.int64), b.vector(axes), **settings)
    count = b.ReduceProd(b.Gather(b.Shape(x), b.vector(axes)), keepdims=0)
    return b.cast(total / b.Max(count, 1), x.dtype)


@translates("ArgMax", "ArgMin")
def find_extreme(b: Builder, x: Tensor, axis: Tensor) -> Tensor:
    if x.dtype in (np.bool_, np.int16, np.uint16):
        x = b.cast(x, np.int32)
    return b.cast(b.op(b.operator, x, axis=axis.ints("axis")[0], keepdims=0), b.outputs[0].dtype)


@translates("LogicalAnd")
def is_negative_zero(b: Builder, is_zero: Tensor, is_signed: Tensor) -> Tensor | None:
    """Keras's argmax and argmin read a zero's sign from its bits. Its reciprocal shows it too."""
    equal, less = is_zero.made_by("Equal"), is_signed.made_by("Less")
    masked = less[0].made_by("BitwiseAnd") if less else []
    if not (equal and masked and (read := masked[0].made_by("Bitcast"))):
        return None
    x, numbers = equal[0], (equal[1].static, less[1].static, masked[1].static)
    if read[0].origin.name != x.origin.name or (x.dtype, masked[0].dtype) != (np.float32, np.int32):
        return None
    if [None if item is None else item.tolist() for item in numbers] != [0, 0, -(2**31)]:
        return None
    return is_zero & (1 / x < 0)


@translates("Cumprod")
def cumulative_product(b: Builder, x: Tensor, axis: Tensor) -> Tensor | None:
    """A parallel scan: each round doubles the number of factors in each element."""
    index = axis.ints("axis")[0] % x.rank
    if (length := x.shape[index]) is None:
        b.graph.replace_input(b.node, axis.name, b.tensor(index).name, 1)
        return None

    def shifted(y: Tensor, by: int) -> Tensor:
        pads = np.zeros(2 * x.rank, np.int64)
        pads[index] = by
        return b.slice(b.Pad(y, pads, 1), index, 0, length)

    flipped = [index] if b.attribute("reverse") else []
    y = b.flip(x, flipped)
    if b.attribute("exclusive"):
        y = shifted(y, 1)
    for place in range(max(length - 1, 0).bit_length()):
        y = y * shifted(y, 2**place)
    return b.flip(y, flipped)


@translates("Range")
def count_up(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    """onnxruntime finds the length in float64, and its rounding errors add up along the result."""
    if start.is_integer:
        return None
    return start + b.cast(b.arange(b.Ceil((limit - start) / delta)), start.dtype) * delta
