"""Packs and unpacks low-bit numbers by arithmetic: Pack, and GGUF's blocks of 32."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import rank
from irconv.core.ops import limits
from irconv.passes.decompose import common
from irconv.passes.decompose.dtypes import float_of_bits
from irconv.passes.decompose.registry import decomposition

# What the 16 codes stand for in the formats that do not space them evenly.
_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


class _Blocks:
    """Reads the fields of all blocks at once, by their offsets in a block."""

    def __init__(self, b: Builder, octets: ir.Value) -> None:
        self.b, self.octets = b, octets

    def signed(self, start: int, end: int) -> ir.Value:
        field = self.b.slice(self.octets, 1, start, end)
        return self.b.Sub(field, self.b.Mul(self.b.Div(field, 128), 256))

    def half(self, start: int) -> ir.Value:
        b, low = self.b, self.b.slice(self.octets, 1, start, start + 1)
        bits = b.Add(b.Mul(self.signed(start + 1, start + 2), 256), low)
        return b.cast(float_of_bits(b, bits, np.dtype(np.float16)), np.float32)

    def four_bits(self, start: int) -> ir.Value:
        """The low halves of 16 bytes, then the high halves."""
        b, field = self.b, self.b.slice(self.octets, 1, start, start + 16)
        return b.Concat(b.Mod(field, 16), b.Div(field, 16), axis=1)

    def five_bits(self, start: int) -> ir.Value:
        """Four bytes hold the top bit of each number. The low four bits follow them."""
        b, places = self.b, np.arange(32)
        tops = b.Div(b.Gather(self.octets, start + places // 8, axis=1), 2 ** (places % 8))
        return b.Add(b.Mul(b.Mod(tops, 2), 16), self.four_bits(start + 4))

    def scaled(self, levels: ir.Value, zero: int = 0) -> ir.Value:
        return self.b.Mul(self.b.cast(self.b.Sub(levels, zero), np.float32), self.half(0))

    def shifted(self, levels: ir.Value) -> ir.Value:
        return self.b.Add(self.scaled(levels), self.half(2))

    def microscaled(self) -> ir.Value:
        b = self.b
        scales = b.Gather(b.constant(2.0 ** np.arange(-128, 128), np.float32), self.octets)
        doubled = b.Gather(b.constant(np.multiply(_E2M1, 2), np.float32), self.four_bits(1))
        return b.Mul(doubled, b.slice(scales, 1, 0, 1))


# By format: the bytes in a block, and its numbers.
_FORMATS: dict[str, tuple[int, Callable[[_Blocks], ir.Value]]] = {
    "gguf:q4_0": (18, lambda x: x.scaled(x.four_bits(2), 8)),
    "gguf:q4_1": (20, lambda x: x.shifted(x.four_bits(4))),
    "gguf:q5_0": (22, lambda x: x.scaled(x.five_bits(2), 16)),
    "gguf:q5_1": (24, lambda x: x.shifted(x.five_bits(4))),
    "gguf:q8_0": (34, lambda x: x.scaled(x.signed(2, 34))),
    "gguf:q8_1": (36, lambda x: x.scaled(x.signed(4, 36))),
    "gguf:iq4_nl": (18, lambda x: x.scaled(x.b.Gather(_NONLINEAR, x.four_bits(2)))),
    "gguf:mxfp4": (17, _Blocks.microscaled),
}


@decomposition(
    "DequantizePacked",
    unless=[common.UNRANKED_INPUTS, limits.attribute_outside("format", *_FORMATS)],
    needs_ranks=False,
)
def dequantize_packed(
    b: Builder, node: ir.Node, x: ir.Value, *, format: str, output_dtype: int, shape: list[int]
) -> ir.Value:
    length, decode = _FORMATS[format]
    octets = common.reshape(b, b.cast(x, np.int64), math.prod(shape) // 32, length)
    return b.Cast(common.reshape(b, decode(_Blocks(b, octets)), shape), to=output_dtype)


@decomposition(
    "Pack",
    unless=[common.UNRANKED_INPUTS, limits.attribute_outside("output_type", ir.DataType.UINT8)],
    reads=["output_type"],
    needs_ranks=False,
)
def pack(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    *,
    axis: int,
    bits: int = 0,
    group_size: int = 1,
    radix: int = 0,
) -> ir.Value:
    """ONNX's own body computes in uint32, which targets lack."""
    radix, codes = radix or 2**bits, common.move_axis(b, b.cast(x, np.int64), axis, -1)
    rows, width = common.sizes(b, codes, range(rank(x) - 1)), (radix**group_size - 1).bit_length()

    def numbers(digits: ir.Value, base: int, count: int) -> ir.Value:
        groups = b.Div(b.Add(b.size(digits, -1), count - 1), count)
        digits = b.pad(digits, [(0, b.Sub(b.Mul(groups, count), b.size(digits, -1)))])
        terms = b.Mul(common.reshape(b, digits, rows, groups, count), base ** np.arange(count))
        return b.ReduceSum(terms, [-1], keepdims=0)

    indices = b.Unsqueeze(numbers(codes, radix, group_size), [-1])
    stream = b.Mod(b.Div(indices, 2 ** np.arange(width)), 2)
    stream = common.reshape(b, stream, rows, common.volume(b, stream, (-2, -1)))
    return b.cast(common.move_axis(b, numbers(stream, 2, 8), -1, axis), np.uint8)
