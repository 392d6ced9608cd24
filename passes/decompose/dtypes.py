"""Computing in a wider dtype where the target has no kernel for a narrow one."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import constant, dtype, is_float, is_used, kind, present, required
from irconv.core.ops import families, limits, schemas
from irconv.core.ops.operators import plain_kind
from irconv.passes.decompose.registry import remedy

# Integer results are exact in the wider dtype and wrap around alike when cast back.
_WIDER = {
    "bool": np.int32,
    "int8": np.int32,
    "uint8": np.int32,
    "int16": np.int32,
    "float16": np.float32,
}


def widen(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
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
    common = np.result_type(*map(dtype, inputs))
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
