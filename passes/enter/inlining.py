"""Replaces each call of a local function by the function's body."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from irconv.core.errors import SourceError
from irconv.core.ops import schemas


def inline_functions(model: ir.Model) -> None:
    """Inline in place. Raises a `SourceError` for a function that does not fit its model."""
    if not model.functions:
        return
    for function in model.functions.values():
        function.sort()
        _adopt_opsets(function, model)
        for index, value in enumerate(function.outputs):
            # The inliner gives a result the caller's name, so each must be a value of its own.
            if value.producer() is None or value in function.outputs[:index]:
                alias = ir.node("Identity", [value])
                function.append(alias)
                function.outputs[index] = alias.outputs[0]
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            if (callee := model.functions.get(node.op_identifier())) is not None:
                _fit_call(node, callee)
    try:
        common.InlinePass()(model)
    except ValueError as error:
        raise SourceError(f"A local function cannot be inlined. {error}") from error
    model.functions.clear()


def _adopt_opsets(function: ir.Function, model: ir.Model) -> None:
    """A function may state another opset than its model, if its operators are the same in both."""
    for node in function.all_nodes():
        if (own := function.opset_imports.get(node.domain)) is None:
            continue
        common_opset = model.opset_imports.setdefault(node.domain, own)
        found = (schemas.schema(node.op_type, opset, node.domain) for opset in (own, common_opset))
        if len({schema and schema.since_version for schema in found}) > 1:
            raise SourceError(
                f"The function {function.name!r} has opset {own} and its model {common_opset}, "
                f"and {node.op_type} differs between the two. Export the model again."
            )
    function.opset_imports.clear()


def _fit_call(node: ir.Node, callee: ir.Function) -> None:
    """Name every result of a call. ONNX lets a call omit some, but the inliner does not."""
    if len(node.outputs) > len(callee.outputs):
        raise SourceError(f"The function {callee.name!r} has fewer outputs than a call asks for.")
    node.resize_outputs(len(callee.outputs))
    for value in node.outputs:
        value.name = value.name or f"{callee.name}/unused"
