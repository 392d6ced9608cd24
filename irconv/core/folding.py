"""Computing a node whose inputs are all constant."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.core import families, provenance, schemas, weights
from irconv.core.graph import (
    array,
    dtype,
    is_constant,
    kind,
    present,
    required,
    static_shape,
    transpose_perm,
)

MOST_ELEMENTS = 2**22  # of a folded constant, unless its inputs hold as many

# What onnx's reference implementation is trusted with. Anything else is left to the target.
_FOLDABLE = (
    (families.ELEMENTWISE - {"irconv.Silu"})
    | families.REDUCTIONS
    | {"ArgMax", "ArgMin", "CastLike", "Compress", "Concat", "ConstantOfShape", "CumSum", "Expand"}
    | {"EyeLike", "Gather", "GatherND", "MatMul", "NonZero", "OneHot", "Range", "ScatterND"}
    | {"Shape", "Size", "Slice", "Split", "Tile", "Trilu"}
)
_ONLY_MOVING = {"Cast", "Concat", "Gather", "Shape", "Size", "Slice", "Split"}
_HELD_BY_FLOAT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT)
_SIZED_BY_DATA = {"Compress", "NonZero"}  # their results are never much larger than their inputs


def fold(node: ir.Node, opset: int) -> list[ir.Value] | None:
    """The node's results as constants, or None. The node's shapes must be inferred."""
    inputs = present(node)
    if kind(node) == "Constant":
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        return None if tensor is None else [weights.from_tensor(tensor)]
    if not inputs or not all(map(is_constant, inputs)):
        return None
    operator, shapes = kind(node), [static_shape(value) for value in node.outputs]
    if operator == "Transpose":
        return [weights.transpose(inputs[0], transpose_perm(node))]
    if operator in families.RESHAPES and shapes[0] is not None:
        return [weights.reshape(inputs[0], shapes[0])]
    if operator == "Identity":
        return inputs
    origins = filter(None, map(provenance.weight_origin, inputs))
    if operator not in ("Shape", "Size") and any(origin.is_whole for origin in origins):
        return None
    if operator == "Cast" and _is_exact(node):
        return [_cast(inputs[0], node.outputs[0])]
    if operator not in _ONLY_MOVING and any(map(provenance.is_trained, inputs)):
        return None
    if operator not in _FOLDABLE or any(value.dtype is None for value in node.outputs):
        return None
    if operator not in _SIZED_BY_DATA:
        most = max(MOST_ELEMENTS, sum(math.prod(weights.shape_of(value)) for value in inputs))
        if any(shape is None or math.prod(shape) > most for shape in shapes):
            return None
    return _evaluate(node, opset)


def _is_exact(cast: ir.Node) -> bool:
    return required(cast).dtype in _HELD_BY_FLOAT and cast.outputs[0].dtype == ir.DataType.FLOAT


def _cast(weight: ir.Value, result: ir.Value) -> ir.Value:
    """Lazily, since a model may store all of its weights in half precision."""
    step, shape = ("compute", ("Cast",)), weights.shape_of(weight)
    value = weights.derive(weight, step, shape, lambda own: own, dtype(result))
    value.name = result.name
    return value


def _evaluate(node: ir.Node, opset: int) -> list[ir.Value] | None:
    from onnx.reference import ReferenceEvaluator

    proto = schemas.detached(node)
    feed = {name: array(required(node, i)) for i, name in enumerate(proto.input) if name}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feed)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # it may stand in a branch that never runs

    largest = max(present(node), key=lambda value: math.prod(weights.shape_of(value)))
    origin = provenance.weight_origin(largest)
    values = []
    for output, result in zip(node.outputs, results, strict=True):
        if static_shape(output) not in (None, np.shape(result)):
            return None
        value = weights.from_array(np.asarray(result, dtype(output)), output.name)
        provenance.set_weight_origin(value, origin and origin.then("compute", (kind(node),)))
        values.append(value)
    return values
