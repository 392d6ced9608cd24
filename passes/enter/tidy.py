"""Puts a model in order within its own opset. The result is what builds are checked against."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from irconv.core.names import Namespace, identifier
from irconv.passes.enter.declared import DeclaredOutputs, size_name


def tidy(model: ir.Model) -> None:
    """Inline functions, sort, make every constant an initializer and forget declared shapes."""
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer was an input
    DeclaredOutputs.of(model)
    common.InlinePass()(model)
    model.graph.sort()
    common.RemoveInitializersFromInputsPass()(model)
    common.NameFixPass()(model)
    gather_constants(model)
    _name_free_sizes(model.graph)
    forget_shapes(model)


def gather_constants(model: ir.Model) -> None:
    """Make every constant an initializer of the main graph."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        value.type = ir.TensorType(value.const_value.dtype)
        value.shape = ir.Shape(value.const_value.shape.dims)


def forget_shapes(model: ir.Model) -> None:
    """Declared shapes go stale when a file is edited. Only unknown operators keep theirs."""
    for node in model.graph.all_nodes():
        if node.domain in ("", "com.microsoft"):
            for value in node.outputs:
                value.shape = None


def _name_free_sizes(graph: ir.Graph) -> None:
    """Give every free size of the inputs an identifier, the same one only where the source does."""
    names = Namespace()
    known: dict[str, str] = {}
    for value in graph.inputs:
        shape = list(value.shape or ())
        for axis, dim in enumerate(shape):
            if isinstance(dim, int) and dim >= 0:
                continue
            if (text := size_name(dim)) is None:
                shape[axis] = ir.SymbolicDim(names.claim("N" if axis == 0 else f"d{axis}"))
            else:
                if text not in known:
                    known[text] = names.claim(identifier(text, "d"))
                shape[axis] = ir.SymbolicDim(known[text])
        if value.shape is not None:
            value.shape = ir.Shape(shape)
