"""Casts, and operators in a dtype for which the target has no kernel."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import (
    attributes,
    constant,
    dtype,
    is_float,
    is_used,
    kind,
    present,
    required,
)
from irconv.core.ops import families, limits, schemas
from irconv.core.ops.operators import plain_kind
from irconv.core.ops.support import limit
from irconv.passes.decompose.registry import decomposition, remedy

# Integer results are exact in the wider dtype and wrap around alike when cast back.
_WIDER = {
    "bool": np.int32,
    "int8": np.int32,
    "uint8": np.int32,
    "int16": np.int32,
    "float16": np.float32,
    "bfloat16": np.float32,
}


def widen(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    """Compute the node in a wider dtype and cast back. Returns None if there is no wider one."""
    data = 1 if kind(node) == "Where" else 0
    narrow = dtype(required(node, data))
    wide = _WIDER.get(narrow.name)
    if wide is None:
        return None
    if kind(node) == "MaxPool":
        wide = np.float32  # ONNX has no wider integer pool, and float32 holds 16 bits exactly
    formal = schemas.input_types(plain_kind(node), b.opset)
    inputs = [
        b.cast(x, wide)
        if x and formal[min(i, len(formal) - 1)] == formal[min(data, len(formal) - 1)]
        else x
        for i, x in enumerate(node.inputs)
    ]
    results = b.multi_like(node, len(node.outputs), *inputs)
    return [
        b.cast(new, old) if is_used(old) else None
        for new, old in zip(results, node.outputs, strict=True)
    ]


@remedy(limits.MIXED_DTYPES)
def one_dtype(b: Builder, node: ir.Node) -> ir.Value | None:
    """Pow's exponent and a normalisation's parameters may differ in dtype from the data."""
    if any(map(is_used, node.outputs[1:])):
        return None
    x, inputs = required(node), present(node)
    # NumPy cannot promote bfloat16.
    common = np.result_type(
        *("float32" if dtype(v).name == "bfloat16" else dtype(v) for v in inputs)
    )
    if (
        kind(node) in families.BROADCASTING
        and dtypes.is_float(dtype(x))
        and not dtypes.is_float(dtype(inputs[1]))
    ):
        common = dtype(x)
    if kind(node) == "Pow" and not dtypes.is_float(dtype(x)) and _is_whole(inputs[1]):
        common = np.promote_types(dtype(x), np.int32)
    return b.cast(b.like(node, *(b.cast(value, common) for value in inputs)), x)


def _is_whole(value: ir.Value) -> bool:
    """Whether the value is a float constant that holds only integers."""
    known = constant(value) if is_float(value) else None
    return known is not None and bool(((abs(known) < 2**31) & (known == known.round())).all())


@decomposition("CastLike", reads=["round_mode", "saturate"], needs_ranks=False)
def cast_like(b: Builder, node: ir.Node, x: ir.Value, like: ir.Value) -> ir.Value | None:
    return None if like.dtype is None else b.Cast(x, to=like.dtype, **attributes(node))


@limit("floats as its input, since no arithmetic can read the bits of a NaN")
def BITS_OF_FLOATS(node: ir.Node) -> bool:
    return is_float(required(node)) and required(node).dtype != node.outputs[0].dtype


@limit("a dtype that targets lack")
def RARE_DTYPES(node: ir.Node) -> bool:
    ends = required(node), node.outputs[0]
    return any(dtype(value).name not in limits.PRIMITIVE_DTYPES for value in ends)


@decomposition("BitCast", unless=[BITS_OF_FLOATS, RARE_DTYPES], reads=["to"])
def bit_cast(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    target = dtype(node.outputs[0])
    if not dtypes.is_float(target) or is_float(x):
        return b.cast(x, target)  # integers wrap around
    return b.cast(float_of_bits(b, b.cast(x, np.int64), target), target)


def float_of_bits(b: Builder, bits: ir.Value, element: np.dtype) -> ir.Value:
    """Decode IEEE numbers of dtype `element`, given as signed int64 bits, to float64."""
    layout = dtypes.finfo(element)
    unit, top = 2**layout.nmant, 2**layout.nexp - 1
    fraction = b.BitwiseAnd(bits, unit - 1)
    exponent = b.Div(b.BitwiseAnd(bits, top * unit), unit)
    digits = b.cast(b.Where(b.Equal(exponent, 0), fraction, b.Add(fraction, unit)), np.float64)
    power = b.cast(b.Sub(b.Max(exponent, 1), top // 2), np.float64)
    finite = b.Mul(b.Div(digits, unit), b.Pow(b.constant(2, power), power))
    special = b.Where(b.Equal(fraction, 0), b.constant(np.inf, power), np.nan)
    magnitude = b.Where(b.Equal(exponent, top), special, finite)
    return b.Where(b.Less(bits, 0), b.Neg(magnitude), magnitude)
