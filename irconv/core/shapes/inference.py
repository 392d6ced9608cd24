"""Infers each node's shapes: by irconv's rule, else by onnx-shape-inference, else by onnx."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import onnx
import onnx_ir as ir
import onnx_shape_inference as library

from irconv.core import provenance, weights, work_limits
from irconv.core.graph import (
    Dim,
    attribute,
    is_constant,
    is_tensor,
    kind,
    operand,
    present,
    required,
    static_shape,
    subgraphs,
)
from irconv.core.ops import operators, schemas
from irconv.core.shapes import elements, rules
from irconv.core.shapes.sizes import propagate
from irconv.core.shapes.symbols import ShapeError, Symbols, is_minted, may_be_empty, to_dim

library.registry.collect()
_ONNX_ERRORS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError
_MISJUDGED = {
    *("CausalConvWithState", "GroupQueryAttention", "MelWeightMatrix", "Unique"),
    *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"),
}


class _Context(library.ShapeInferenceContext):
    """Gives the library irconv's symbols and its knowledge of shape tensors."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports, policy="override")
        self._symbols = Symbols.of(model)

    def new_symbolic_dim(self) -> ir.SymbolicDim:
        return self._symbols.unknown()

    def get_symbolic_value(self, value: ir.Value) -> list[Dim] | None:
        return elements.as_dims(value)

    def set_symbolic_value(self, value: ir.Value, data: list[Dim]) -> None:
        pass


def infer_model(model: ir.Model, strict: bool = False) -> None:
    """Infer what changed since the last call. If `strict`, a bad main-graph node raises."""
    _infer_graph(model, model.graph, strict)


def _infer_graph(model: ir.Model, graph: ir.Graph, strict: bool = False) -> None:
    for node in graph:
        try:
            infer_node(model, node)
        except ShapeError as error:
            if strict:
                shapes = ", ".join(str(value.shape) for value in present(node))
                origin = provenance.node_origin(node)
                raise ShapeError(f"{origin}, with inputs {shapes}: {error}") from error


def infer_node(model: ir.Model, node: ir.Node) -> None:
    """Add to what is known of the node's outputs. What was known before still holds."""
    given = [value and _facts(value) for value in node.inputs]
    if node.meta.get("inferred_from") == given and not subgraphs(node):
        return
    work_limits.check_node(node)
    node.meta["inferred_from"] = given
    before = [ir.Value(type=value.type, shape=value.shape) for value in node.outputs]
    for value in node.outputs:
        value.type = value.shape = None
    try:
        _infer_afresh(model, node)
    finally:
        symbols = Symbols.of(model)
        for value, earlier in zip(node.outputs, before, strict=True):
            if value.shape is not None:
                _set_shape(value, value.shape.dims, symbols)
            merge(value, _superseded(earlier, value, node))
    propagate(node, symbols)


def _superseded(earlier: ir.Value, value: ir.Value, node: ir.Node) -> ir.Value:
    """Give up an unknown size that has turned out to be an operand's, so that rules see that."""
    if earlier.shape is None or value.shape is None or len(earlier.shape) != len(value.shape):
        return earlier
    if not any(map(may_be_empty, earlier.shape)) or subgraphs(node):
        return earlier
    known = {dim for x in present(node) for dim in (*(x.shape or ()), *(elements.as_dims(x) or ()))}
    pairs = zip(earlier.shape, value.shape, strict=True)
    earlier.shape = ir.Shape(
        [new if may_be_empty(old) and new in known else old for old, new in pairs]
    )
    return earlier


def disconnect(node: ir.Node) -> None:
    """Release a dead node's inputs, which may be large, without waiting for a collection."""
    node.resize_inputs(0)
    node.meta.pop("inferred_from", None)


def _facts(value: ir.Value) -> tuple:
    shape = None if value.shape is None else value.shape.dims
    return value, value.type, shape, "elements" in value.meta


def merge(value: ir.Value, equal: ir.Value) -> None:
    """Add the type and shape of `equal`, which is the same tensor. Its symbols win a tie."""
    value.type = value.type or equal.type
    if value.shape is None:
        value.shape = equal.shape
    elif equal.shape is not None and len(equal.shape) == len(value.shape):
        pairs = zip(equal.shape, value.shape, strict=True)
        value.shape = ir.Shape([min(pair, key=_vagueness) for pair in pairs])


def _vagueness(dim: Dim) -> tuple[bool, ...]:
    return not isinstance(dim, int), may_be_empty(dim), is_minted(dim)


def _set_shape(value: ir.Value, shape: Sequence[Dim | None], symbols: Symbols) -> None:
    def named(dim: Dim | None) -> Dim:
        is_unnamed = isinstance(dim, ir.SymbolicDim) and dim.value is None
        if dim is None or is_unnamed or work_limits.is_unwieldy_size(dim):
            return symbols.unknown()
        # A free size stays free, since Keras and TensorFlow would not know its number.
        simpler = symbols.simplified(to_dim(dim))
        return to_dim(dim) if isinstance(simpler, int) else simpler

    value.shape = ir.Shape([named(dim) for dim in shape])


def _infer_afresh(model: ir.Model, node: ir.Node) -> None:
    if kind(node) == "If":
        _infer_if(model, node)
    elif kind(node) == "Loop":
        _infer_loop(model, node)
    elif kind(node) == "Scan":
        _infer_scan(model, node)
    elif kind(node) == "Split" and (parts := operand(node, 1)) and not is_constant(parts):
        _infer_computed_split(node, Symbols.of(model))
    elif kind(node) == "Range" and (size := rules.counted_size(node)) is not None:
        node.outputs[0].type, node.outputs[0].shape = required(node).type, ir.Shape([size])
    elif operators.plain_kind(node) in rules.RULES and not attribute(node, "training_mode"):
        _by_rule(node, Symbols.of(model))
    else:
        _by_libraries(model, node)
        if kind(node) == "com.microsoft.QGemm" and (zero := operand(node, 8)):
            node.outputs[0].type = zero.type  # the library always says float


def _infer_computed_split(node: ir.Node, symbols: Symbols) -> None:
    """The library takes parts whose lengths it cannot read to be equal."""
    x = required(node)
    lengths: Sequence[Dim | None] = elements.as_dims(node.inputs[1]) or ()
    lengths = lengths or [None] * len(node.outputs)
    for value, length in zip(node.outputs, lengths, strict=False):
        value.type = x.type
        if x.shape is not None:
            shape: list[Dim | None] = list(x.shape)
            shape[attribute(node, "axis", 0)] = length
            _set_shape(value, shape, symbols)


def _by_rule(node: ir.Node, symbols: Symbols) -> None:
    shape = rules.shape_of(node, symbols) if all(map(is_tensor, present(node))) else None
    for index, value in enumerate(node.outputs):
        if (element := rules.dtype_of(node, index)) is not None:
            value.type = ir.TensorType(element)
        if shape is not None:
            _set_shape(value, shape, symbols)


def _by_libraries(model: ir.Model, node: ir.Node) -> None:
    version, complaint = model.opset_imports.get(node.domain, 1), None
    if all(static_shape(value) is not None for value in present(node)):
        with contextlib.suppress(*_ONNX_ERRORS):  # on fixed sizes onnx is the authority
            _by_onnx(model, node, version)
        if all(static_shape(value) is not None for value in node.outputs if value.name != ""):
            return
    infer = library.registry.get(node.domain, node.op_type, version=version)
    if infer and not _is_misjudged(node):
        try:
            infer(_Context(model), node)
        except Exception as error:  # its rules raise whatever their arithmetic does
            complaint = getattr(error, "message", None)
    if not all(is_tensor(value) or not value.name for value in node.outputs):
        try:
            _by_onnx(model, node, version)
        except _ONNX_ERRORS as error:
            if complaint:
                raise ShapeError(complaint) from error


def _is_misjudged(node: ir.Node) -> bool:
    """Whether onnx-shape-inference is known to give this node a wrong shape."""
    moves_batch = attribute(node, "transBatchA") or attribute(node, "transBatchB")
    return bool(moves_batch) or node.op_type in _MISJUDGED


def _by_onnx(model: ir.Model, node: ir.Node, version: int) -> None:
    schema = schemas.schema(node.op_type, version, node.domain)
    if schema is None or subgraphs(node) or any(value.type is None for value in present(node)):
        return
    proto = schemas.detached(node)
    inputs = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value}
    types = {name: schemas.type_proto(_any_item(value)) for name, value in inputs.items()}
    data = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in inputs.items()
        if value.const_value is not None and value.const_value.size <= weights.SMALL
    }
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    for name, value in zip(proto.output, node.outputs, strict=True):
        if name in found:
            element = ir.serde.deserialize_type_proto_for_type(found[name])
            shape = ir.serde.deserialize_type_proto_for_shape(found[name])
            merge(value, ir.Value(type=element, shape=shape))


def _any_item(value: ir.Value) -> ir.Value:
    """A sequence has the shape of its items, in which a minted size may differ between them."""
    if not isinstance(value.type, ir.SequenceType) or value.shape is None:
        return value
    return ir.Value(type=value.type, shape=ir.Shape(_lasting(value.shape)))


def _lasting(shape: ir.Shape) -> list[Dim | None]:
    """The shape without its minted symbols, which hold for one iteration or item only."""
    return [None if is_minted(dim) else dim for dim in shape]


def _common_shape(a: ir.Value, b: ir.Value) -> list[Dim | None] | None:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return None
    return [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]


def _infer_if(model: ir.Model, node: ir.Node) -> None:
    first, second = subgraphs(node)
    for branch in (first, second):
        _infer_graph(model, branch)
    for value, a, b in zip(node.outputs, first.outputs, second.outputs, strict=True):
        value.type = a.type or b.type
        if (shape := _common_shape(a, b)) is not None:
            _set_shape(value, shape, Symbols.of(model))


def _infer_loop(model: ir.Model, node: ir.Node) -> None:
    """Assume that carried values keep their shapes, and give up each size that the body changes."""
    body, symbols = attribute(node, "body"), Symbols.of(model)
    for value, element in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        value.type = ir.TensorType(element)
        value.shape = ir.Shape([]) if value.shape is None else value.shape
    initial, carried = [value for value in node.inputs[2:] if value], body.inputs[2:]
    outside = [_facts(value)[1:] for value in initial]
    settled = node.meta.get("entered_with") == outside
    node.meta["entered_with"] = outside
    if not settled:
        for inner, outer in zip(carried, initial, strict=True):
            inner.type, inner.shape = outer.type or inner.type, outer.shape
        forget(body)
    _infer_graph(model, body)
    while not settled and _relax(carried, body.outputs[1:], symbols):
        forget(body)
        _infer_graph(model, body)

    for value, inner, outer in zip(node.outputs, carried, initial, strict=False):
        value.type = inner.type
        if (shape := _common_shape(inner, outer)) is not None:
            _set_shape(value, shape, symbols)
    stacked = zip(node.outputs[len(carried) :], body.outputs[1 + len(carried) :], strict=True)
    trips = symbols.unknown()
    for value, step in stacked:
        value.type = step.type
        if step.shape is not None:
            _set_shape(value, [trips, *_lasting(step.shape)], symbols)


def _relax(carried: Sequence[ir.Value], results: Sequence[ir.Value], symbols: Symbols) -> bool:
    """Free each loop-carried size that the body changes, and return whether there was one."""
    changed = False
    for inner, result in zip(carried, results, strict=False):
        if inner.shape is None:
            continue
        common, free = _common_shape(inner, result), inner.meta.setdefault("free_sizes", set())
        if common is None:
            inner.shape, changed = None, True
            continue
        shape = list(inner.shape)
        for axis, dim in enumerate(common):
            if dim is None and shape[axis] not in free:
                shape[axis], changed = symbols.unknown(), True
                free.add(shape[axis])
        inner.shape = ir.Shape(shape)
    return changed


def forget(body: ir.Graph) -> None:
    """Drop what was inferred of the sizes in a graph, as those of its inputs have changed."""
    for node in body.all_nodes():
        for key in ("inferred_from", "entered_with"):
            node.meta.pop(key, None)
        for value in node.outputs:
            value.shape = None
            elements.forget(value)


def _infer_scan(model: ir.Model, node: ir.Node) -> None:
    """A Scan's states keep their shapes, by its definition."""
    body, scanned = attribute(node, "body"), attribute(node, "num_scan_inputs")
    states, inputs = len(node.inputs) - scanned, present(node)
    in_axes = [None] * states + (attribute(node, "scan_input_axes") or [0] * scanned)
    length: Dim | None = None
    for inner, outer, axis in zip(body.inputs, inputs, in_axes, strict=True):
        inner.type, inner.shape = outer.type, outer.shape
        if axis is not None and outer.shape is not None:
            shape = list(outer.shape)
            length = shape.pop(axis)
            inner.shape = ir.Shape(shape)
    _infer_graph(model, body)
    for value, outer in zip(node.outputs, inputs[:states], strict=False):
        value.type, value.shape = outer.type, outer.shape
    out_axes = attribute(node, "scan_output_axes") or [0] * (len(node.outputs) - states)
    for value, step, axis in zip(
        node.outputs[states:], body.outputs[states:], out_axes, strict=True
    ):
        value.type = step.type
        if step.shape is not None:
            sizes = _lasting(step.shape)
            sizes.insert(axis % (len(sizes) + 1), length)
            _set_shape(value, sizes, Symbols.of(model))
