"""Fourier transforms as products with tables of cosines and sines, and the mel filter bank."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, is_constant, operand, rank, required, scalar
from irconv.core.ops.support import limit
from irconv.passes.decompose import common, computed_axes
from irconv.passes.decompose.registry import decomposition

LONGEST = 2**14  # points; a table takes their number squared, which is 1 GB of float32 here


def _lacks_parts_axis(node: ir.Node) -> bool:
    """PyTorch exports a real signal without its last axis, and onnxruntime accepts that."""
    return node.op_type == "STFT" and rank(required(node)) == 2


def _parts(node: ir.Node) -> object:
    """1 for a real signal, and 2 for a complex one."""
    return 1 if _lacks_parts_axis(node) else dims(required(node))[-1]


@limit("a signal that is neither real nor complex")
def INVALID_SIGNAL(node: ir.Node) -> bool:
    return _parts(node) not in (1, 2)


@limit(f"a length past the limit of {LONGEST:,} points")
def TOO_LONG(node: ir.Node) -> bool:
    """Only a length that is known at build time can be checked."""
    shape = dims(required(node))
    if node.op_type == "STFT":
        window, length = operand(node, 2), operand(node, 3)
        size = dims(window or required(node))[0 if window else 1]
    else:
        length, axis = operand(node, 1), operand(node, 2)
        size = shape[scalar(axis) if axis else -2] if not axis or is_constant(axis) else 0
    if length is not None:
        size = scalar(length) if is_constant(length) else 0
    return isinstance(size, int) and size > LONGEST


_LIMITS = common.UNRANKED_INPUTS, INVALID_SIGNAL, TOO_LONG


def _transform(
    b: Builder, node: ir.Node, x: ir.Value, length: ir.Value | None, inverse: int, onesided: int
) -> ir.Value:
    """Transform the second to last axis. The last holds the real and the imaginary part."""
    to_real, size = inverse and onesided, b.size(x, -2)
    length = length or (b.Mul(b.Sub(size, 1), 2) if to_real else size)
    half = b.Add(b.Div(length, 2), 1)
    read = b.slice(common.upcast_half(b, x), -2, 0, half if to_real else length)
    sources = b.Unsqueeze(common.arange(b, b.size(read, -2)), [1])
    targets = common.arange(b, half if onesided and not inverse else length)
    phases, period = b.Mod(b.Mul(sources, targets), length), b.cast(length, np.float64)
    turn = b.Div(2 * math.pi if inverse else -2 * math.pi, period)
    angles = b.Mul(b.cast(common.arange(b, length), np.float64), turn)
    cos, sin = (b.Gather(b.cast(wave(angles), read), phases) for wave in (b.Cos, b.Sin))
    if to_real:  # every frequency but the first and the middle one stands for its mirror image too
        alone = b.Equal(b.Mod(b.Mul(sources, 2), length), 0)
        read = b.Mul(read, b.Where(alone, b.constant(1, read), 2))
    first = b.Gather(read, 0, axis=-1)
    real, imaginary = b.MatMul(first, cos), b.MatMul(first, sin)
    if _parts(node) == 2:
        second = b.Gather(read, 1, axis=-1)
        real = b.Sub(real, b.MatMul(second, sin))
        imaginary = b.Add(imaginary, b.MatMul(second, cos))
    y = common.stack(b, [real] if to_real else [real, imaginary], -1)
    return b.cast(b.Div(y, b.cast(length, y)) if inverse else y, x)


@decomposition("DFT", unless=_LIMITS, needs_ranks=False)
def fourier(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    length: ir.Value | None = None,
    axis: ir.Value | None = None,
    *,
    inverse: int,
    onesided: int,
) -> ir.Value:
    length = length and common.as_size(b, length)

    def along(x: ir.Value, axis: int) -> ir.Value:
        y = _transform(b, node, common.move_axis(b, x, axis, -2), length, inverse, onesided)
        return common.move_axis(b, y, -2, axis)

    if axis is None or is_constant(axis):
        return along(x, -2 if axis is None else scalar(axis))
    count = rank(x) - 1
    shape, chosen = common.sizes(b, x, range(count)), common.wrapped(b, axis, rank(x))
    y = along(common.reshape(b, x, computed_axes.around(b, shape, chosen, count), dims(x)[-1]), 1)
    shape = b.Where(b.Equal(common.arange(b, count), chosen), b.size(y, 1), shape)
    return common.reshape(b, y, shape, b.size(y, -1))


@decomposition("STFT", unless=_LIMITS, needs_ranks=False)
def short_time_fourier(
    b: Builder,
    node: ir.Node,
    signal: ir.Value,
    step: ir.Value,
    window: ir.Value | None = None,
    length: ir.Value | None = None,
    *,
    onesided: int,
) -> ir.Value:
    signal = b.Unsqueeze(signal, [2]) if _lacks_parts_axis(node) else signal
    step, total = common.as_size(b, step), b.size(signal, 1)
    length = b.size(window, 0) if window else common.as_size(b, length or total)
    starts = b.Mul(common.arange(b, b.Add(b.Div(b.Sub(total, length), step), 1)), step)
    frames = b.Gather(signal, b.Add(b.Unsqueeze(starts, [1]), common.arange(b, length)), axis=1)
    if window is not None:
        frames = b.Mul(frames, b.Unsqueeze(window, [1]))
    return _transform(b, node, frames, length, 0, onesided)


@decomposition("MelWeightMatrix", unless=[common.UNRANKED_INPUTS], needs_ranks=False)
def mel_filters(b: Builder, node: ir.Node, *inputs: ir.Value, output_datatype: int) -> ir.Value:
    """Triangles between frequency bins that are evenly spaced in log(1 + hertz / 700)."""
    bands, length, rate, low, high = (common.as_scalar(b, b.cast(x, np.float64)) for x in inputs)
    low, high = (b.Log(b.Add(b.Div(hertz, 700), 1)) for hertz in (low, high))

    def count_to(end: ir.Value) -> ir.Value:
        return b.cast(common.arange(b, b.cast(end, np.int64)), np.float64)

    points = b.Add(bands, 2)
    mels = b.Add(b.Mul(count_to(points), b.Div(b.Sub(high, low), points)), low)
    edges = b.Floor(b.Div(b.Mul(b.Mul(b.Sub(b.Exp(mels), 1), 700), b.Add(length, 1)), rate))
    left, peak, right = b.slice(edges, 0, 0, -2), b.slice(edges, 0, 1, -1), b.slice(edges, 0, 2)
    bins = b.Unsqueeze(count_to(b.Add(b.Div(length, 2), 1)), [1])
    widths = b.Max(b.Where(b.Less(bins, peak), b.Sub(peak, left), b.Sub(right, peak)), 1)
    return b.Cast(b.Max(b.Sub(1, b.Div(b.Abs(b.Sub(bins, peak)), widths)), 0), to=output_datatype)
