"""The quantised operators that onnxruntime's quantiser and optimiser write."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import weights
from irconv.core.builder import Builder
from irconv.core.graph import array, attributes, dtype, operand, required
from irconv.core.ops import limits, operators, windows
from irconv.core.ops.support import limit
from irconv.passes.decompose import common, quantisation
from irconv.passes.decompose.onnxruntime_fused import biased
from irconv.passes.decompose.registry import contrib_op


@contrib_op("QuantizeLinear", "DequantizeLinear")
def standard_operator(
    b: Builder, node: ir.Node, *inputs: ir.Value | None, axis: int = 1
) -> ir.Value:
    return b.op(node.op_type, *inputs, axis=axis)


def _quantize(
    b: Builder, y: ir.Value, scale: ir.Value, zero: ir.Value | None, like: ir.Value
) -> ir.Value:
    return b.QuantizeLinear(y, scale, zero or b.constant(0, like))


@contrib_op("QLinearAdd", "QLinearMul")
def binary(b: Builder, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
    operands = b.DequantizeLinear(*inputs[:3]), b.DequantizeLinear(*inputs[3:6])
    y = b.op(node.op_type.removeprefix("QLinear"), *operands)
    return _quantize(b, y, required(node, 6), operand(node, 7), required(node))


@contrib_op("QLinearSigmoid")
@contrib_op("QLinearLeakyRelu", reads=["alpha"])
@contrib_op("QLinearGlobalAveragePool")
@contrib_op("QLinearAveragePool", reads=[*windows.ATTRIBUTES, "count_include_pad"])
def unary(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
    *,
    channels_last: int = 0,
) -> ir.Value:
    real = b.DequantizeLinear(x, x_scale, x_zero)
    real = common.move_axis(b, real, -1, 1) if channels_last else real
    settings = attributes(node) | {"channels_last": None}
    y = b.op(node.op_type.removeprefix("QLinear"), real, **settings)
    return _quantize(b, common.move_axis(b, y, 1, -1) if channels_last else y, y_scale, y_zero, x)


@contrib_op("QLinearConcat")
def concat(
    b: Builder, node: ir.Node, scale: ir.Value, zero: ir.Value, *triples: ir.Value, axis: int
) -> ir.Value:
    parts = (b.DequantizeLinear(*triples[i : i + 3]) for i in range(0, len(triples), 3))
    return b.QuantizeLinear(b.Concat(*parts, axis=axis), scale, zero)


@contrib_op("QLinearSoftmax")
def softmax(
    b: Builder, node: ir.Node, *inputs: ir.Value | None, opset: int, axis: int = -1
) -> ir.Value:
    x = b.DequantizeLinear(*inputs[:3])
    if opset >= 13:
        y = b.Softmax(x, axis=axis)
    else:  # over all axes from that one on
        y = common.reshape(b, b.Softmax(b.Flatten(x, axis=axis), axis=1), b.Shape(x))
    return _quantize(b, y, required(node, 3), operand(node, 4), required(node))


@contrib_op("MatMulIntegerToFloat")
def integer_matmul_to_float(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    x_scale: ir.Value,
    w_scale: ir.Value,
    x_zero: ir.Value | None = None,
    w_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    sums = b.cast(quantisation.integer_matmul(b, node, x, w, x_zero, w_zero), np.float32)
    scale = b.Mul(b.cast(x_scale, sums), b.cast(w_scale, sums))
    return biased(b, b.cast(b.Mul(sums, scale), x_scale), bias)


@contrib_op("DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    w: ir.Value,
    w_scale: ir.Value,
    w_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    x, x_scale, x_zero = quantisation.dynamic_quantize(b, node, x)
    return integer_matmul_to_float(b, node, x, w, x_scale, w_scale, x_zero, w_zero, bias)


@contrib_op("QGemm")
def gemm(
    b: Builder,
    node: ir.Node,
    *inputs: ir.Value,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> ir.Value:
    x, x_scale, x_zero, w, w_scale, w_zero = inputs[:6]
    x, w = (b.transpose(m, (1, 0)) if flag else m for m, flag in ((x, transA), (w, transB)))
    sums = biased(b, quantisation.integer_matmul(b, node, x, w, x_zero, w_zero), operand(node, 6))
    x_scale = b.Mul(x_scale, alpha)
    if (y_scale := operand(node, 7)) is None:
        return b.Mul(b.cast(sums, np.float32), b.Mul(x_scale, w_scale))
    return quantisation.requantize(b, sums, (x_scale, w_scale), y_scale, inputs[8])


def _unpacked(octets: np.ndarray, bits: int) -> np.ndarray:
    """The numbers in the bytes of the last axis, with each byte's low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    levels = (octets[..., None] >> shifts) & (2**bits - 1)
    return levels.reshape(*octets.shape[:-1], -1).astype(np.float32)


@limit("group indices")
def GROUP_INDICES(node: ir.Node) -> bool:
    return operand(node, 4) is not None


@contrib_op(
    "MatMulNBits",
    unless=[
        limits.computed("weights", 1, 2, 3),
        limits.attribute_outside("bits", 4, 2, 8),
        limits.attribute_outside("weight_prepacked", 0),
        GROUP_INDICES,
    ],
    reads=["accuracy_level", "weight_prepacked"],  # a level only permits less precision
)
def packed_matmul(
    b: Builder,
    node: ir.Node,
    x: ir.Value,
    packed: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    groups: None = None,
    bias: ir.Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> ir.Value:
    blocks = -(-K // block_size)

    def unpack(octets: np.ndarray) -> np.ndarray:
        return _unpacked(octets, bits).reshape(N, -1)

    def real(octets: np.ndarray) -> np.ndarray:
        zero = np.full((N, blocks), 2 ** (bits - 1), np.float32) if zeros is None else array(zeros)
        zero = unpack(zero)[:, :blocks] if zero.dtype == np.uint8 else zero
        levels = unpack(octets).reshape(N, blocks, -1) - zero.reshape(N, blocks, 1)
        return (levels * array(scales).reshape(N, blocks, 1)).reshape(N, -1)[:, :K]

    weight = weights.derive(packed, ("compute", ("MatMulNBits",)), (N, K), real, dtype(x))
    return b.op(operators.LINEAR, x, weight, bias)


@contrib_op(
    "GatherBlockQuantized",
    unless=[limits.computed("weights", 0, 2, 3), limits.attribute_outside("bits", 4, 2, 8)],
)
def packed_gather(
    b: Builder,
    node: ir.Node,
    table: ir.Value,
    indices: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> ir.Value:
    is_packed, shape = dtype(table) == np.uint8, list(weights.shape_of(table))
    if is_packed:
        shape[-1] *= 8 // bits
    blocks = np.arange(shape[quantize_axis]) // (block_size or shape[quantize_axis])

    def levels(stored: np.ndarray) -> np.ndarray:
        return _unpacked(stored, bits) if is_packed else stored.astype(np.float32)

    def real(stored: np.ndarray) -> np.ndarray:
        zero: np.ndarray | int = 2 ** (bits - 1) if is_packed else 0
        if zeros is not None:
            zero = levels(array(zeros)).take(blocks, quantize_axis)
        return (levels(stored) - zero) * array(scales).take(blocks, quantize_axis)

    step = "compute", ("GatherBlockQuantized",)
    rows = weights.derive(table, step, shape, real, dtype(scales))
    return b.Gather(rows, indices, axis=gather_axis)
