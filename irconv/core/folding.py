"""Constant folding: computes a node whose inputs are all constant, within a budget."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, provenance, regrouping, weights
from irconv.core.graph import (
    array,
    attribute,
    dtype,
    element_count,
    ints,
    is_constant,
    is_float,
    kind,
    present,
    required,
    slice_axes,
    slice_steps,
    static_shape,
    transpose_perm,
)
from irconv.core.ops import families, operators, schemas

MOST_ELEMENTS = 2**22  # of a folded constant, unless its inputs hold as many
SPARE_BYTES = 2**27  # that all folded constants may take, beyond four times the model's own
SPARE_WORK = 2**29  # elements that folding may read and write, beyond 64 times the model's own

# The operators that onnx's reference implementation computes reliably.
_FOLDABLE = (
    families.ELEMENTWISE.difference(operators.DEFINITIONS)
    | families.REDUCTIONS
    | {"ArgMax", "ArgMin", "CastLike", "Compress", "Concat", "ConstantOfShape", "CumSum", "Expand"}
    | {"EyeLike", "Gather", "GatherND", "MatMul", "NonZero", "OneHot", "Range", "ScatterND"}
    | {"Shape", "Size", "Slice", "Split", "Tile", "Trilu"}
)
_ONLY_MOVING = {"Cast", "Concat", "Gather", "Shape", "Size", "Slice", "Split"}
_LOOPING_IN_PYTHON = {"Erf", "GatherND", "Gelu", "ScatterND"}
_HELD_BY_FLOAT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT)
_SIZED_BY_DATA = {"Compress", "NonZero"}  # their results are never much larger than their inputs


class Budget:
    """The memory and work that folding may still use. Costlier nodes are left to run time."""

    def __init__(self, graph: ir.Graph) -> None:
        stored = list(graph.initializers.tensors())
        self._bytes = SPARE_BYTES + 4 * sum(_bytes_of(x.dtype, x.size) for x in stored)
        self._work = SPARE_WORK + 64 * sum(x.size for x in stored)
        self._graph = graph
        self._views: set[object] = set()

    @staticmethod
    def of(graph: ir.Graph, spender: str = "pass") -> Budget:
        """The budget of a main graph, which holds all constants. A clone gets its own."""
        key = f"folding_by_{spender}"
        if key not in graph.meta or graph.meta[key]._graph is not graph:
            graph.meta[key] = Budget(graph)
        return graph.meta[key]

    def fold(self, node: ir.Node, opset: int) -> list[ir.Value] | None:
        """Fold the node if it is within the budget, and charge for it."""
        inputs = list(dict.fromkeys(present(node)))
        is_free = kind(node) in ("Identity", "Shape", "Size")
        if is_free or not inputs or not all(map(is_constant, inputs)):
            return fold(node, opset)
        view, work = None, _work_of(node)
        if kind(node) == "Transpose" or kind(node) in families.RESHAPES:
            # These are lazy, and equal ones are stored once, as for the steps of an unrolled loop.
            perm = tuple(attribute(node, "perm") or ())
            view, work = (inputs[0].name, static_shape(node.outputs[0]), perm), 0
        freed = sum(_bytes(x) for x in inputs if set(x.consumers()) == {node})
        made = 0 if view in self._views else sum(map(_bytes, node.outputs))
        is_small = max(map(element_count, (*inputs, *node.outputs))) <= weights.SMALL
        if not is_small and (made - freed > max(self._bytes, 0) or work > self._work):
            return None
        if (results := fold(node, opset)) is not None and not is_small:
            self._bytes -= (0 if view in self._views else sum(map(_bytes, results))) - freed
            self._work -= work
            self._views |= {view} - {None}
        return results

    def fold_made(self, node: ir.Node, opset: int) -> list[ir.Value] | None:
        """Fold a node that a rewrite builds. Only results larger than the inputs are charged.

        Smaller results replace their inputs, and a rewrite may rely on their being folded.
        """
        inputs = present(node)
        if not all(map(is_constant, inputs)):
            return fold(node, opset)
        made = sum(map(element_count, node.outputs))
        grows = made > max(weights.SMALL, sum(map(element_count, inputs)))
        if grows and sum(map(_bytes, node.outputs)) > self._bytes:
            return None
        if (results := fold(node, opset)) is not None and grows:
            self._bytes -= sum(map(_bytes, results))
        return results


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
    if any(map(provenance.is_trained, inputs)):
        if operator not in _ONLY_MOVING:
            return None
        if (results := _regrouped(node)) is not None:
            return results
    if operator not in _FOLDABLE or any(value.dtype is None for value in node.outputs):
        return None
    return _evaluate(node, opset) if _is_of_foldable_size(node) else None


def _regrouped(node: ir.Node) -> list[ir.Value] | None:
    """Split or join trained weights so that each element keeps its provenance."""
    weight, shapes = required(node), [static_shape(value) for value in node.outputs]
    if any(shape is None or 0 in shape for shape in shapes):
        return None
    sizes = weights.shape_of(weight)
    axis = attribute(node, "axis", 0) % max(len(sizes), 1)
    if kind(node) == "Concat":
        is_plain = all(provenance.is_trained(x) or not array(x).any() for x in present(node))
        return [weights.join(present(node), axis)] if is_plain else None
    if kind(node) == "Split":
        ends = np.cumsum([0, *(shape[axis] for shape in shapes if shape)]).tolist()
        return [weights.take(weight, axis, [bounds]) for bounds in itertools.pairwise(ends)]
    if kind(node) == "Gather":
        picks = {axis: array(required(node, 1)).ravel() % sizes[axis]}
    elif kind(node) == "Slice":
        bounds = ints(node.inputs[1]), ints(node.inputs[2]), slice_steps(node)
        cuts = zip(slice_axes(node) or (), *(items or () for items in bounds), strict=True)
        picks = {own: np.arange(sizes[own])[start:end:step] for own, start, end, step in cuts}
    else:
        return None
    for own, indices in picks.items():
        if len(set(indices.tolist())) < len(indices):  # copies would diverge in training
            return None
        weight = weights.take(weight, own, regrouping.runs(indices.tolist()))
    return [weights.reshape(weight, shapes[0] or ())]


def _is_of_foldable_size(node: ir.Node) -> bool:
    if kind(node) in _SIZED_BY_DATA:
        return True
    inputs = present(node)
    most = max(MOST_ELEMENTS, sum(map(element_count, inputs)))
    shapes = map(static_shape, node.outputs)
    if any(shape is None or math.prod(shape) > most for shape in shapes):
        return False
    return _work_of(node) <= SPARE_WORK + 64 * sum(map(element_count, inputs))


def _bytes(value: ir.Value) -> int:
    return _bytes_of(value.dtype, element_count(value))


def _bytes_of(element: ir.DataType | None, count: int) -> int:
    is_sized = element not in (None, ir.DataType.UNDEFINED, ir.DataType.STRING)
    return count * (element.numpy().itemsize if element and is_sized else 8)


def _work_of(node: ir.Node) -> int:
    """Estimate the cost of folding, in units of NumPy's time for one element."""
    made = sum(map(element_count, node.outputs))
    if kind(node) == "MatMul":
        left = required(node)
        has_blas = left.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        made = made * math.prod(weights.shape_of(left)[-1:]) // (64 if has_blas else 1)
    is_partial = kind(node) in ("Gather", "GatherND", "Slice")  # they read only what they give
    work = made + (0 if is_partial else sum(map(element_count, present(node))))
    return work * 32 if kind(node) in _LOOPING_IN_PYTHON else work


def _is_exact(cast: ir.Node) -> bool:
    return required(cast).dtype in _HELD_BY_FLOAT and cast.outputs[0].dtype == ir.DataType.FLOAT


def _cast(weight: ir.Value, result: ir.Value) -> ir.Value:
    """Cast lazily, since a model may store all of its weights in half precision."""
    step, shape = ("compute", ("Cast",)), weights.shape_of(weight)
    value = weights.derive(weight, step, shape, lambda own: own, dtype(result))
    value.name = result.name
    return value


def _evaluate(node: ir.Node, opset: int) -> list[ir.Value] | None:
    from onnx.reference import ReferenceEvaluator

    proto = schemas.detached(node)
    feed = {name: array(required(node, i)) for i, name in enumerate(proto.input) if name}
    if kind(node) != "CastLike":  # NumPy would round each partial sum to 16 bits
        feed |= {name: x.astype(np.float32) for name, x in feed.items() if dtypes.is_half(x.dtype)}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feed)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # it may stand in a branch that never runs

    origin = _main_origin(node)
    values = []
    for output, result in zip(node.outputs, results, strict=True):
        if static_shape(output) not in (None, np.shape(result)):
            return None
        with np.errstate(over="ignore"):
            value = weights.from_array(np.asarray(result, dtype(output)), output.name)
        provenance.set_weight_origin(value, origin and origin.then("compute", (kind(node),)))
        values.append(value)
    return values


def _main_origin(node: ir.Node) -> provenance.WeightOrigin | None:
    """The origin of the largest operand, but not of indices or a mask that pick from a weight."""
    operands = present(node)
    if kind(node) in ("Gather", "Where"):
        tables = [x for x in operands if is_float(x) and element_count(x) > 1]
        named = [x for x in tables if provenance.weight_origin(x) and not provenance.is_trained(x)]
        operands = named or operands
    return provenance.weight_origin(max(operands, key=element_count))
