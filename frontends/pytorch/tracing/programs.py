"""Turns a `torch.export` program into ONNX."""

from __future__ import annotations

import onnx_ir as ir
from torch.export import ExportedProgram

from irconv.core.provenance import ANY_ORDER_KEY
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten import lowering
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.tracing import joining, paths, upcasts, weight_writes

_FAILURE = "PyTorch cannot export the model to ONNX"


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Return a functional copy in translatable operators. A model with state is refused."""
    with refusing(_FAILURE):
        # Decomposing a `no_grad` region would lose its nodes' modules and annotations.
        upcasts.annotate(program := graphs.editable(program))
        decomposed = lowering.decompose(program)
        if paths.are_in(decomposed):
            if names := weight_writes.written(decomposed).values():
                raise weight_writes.refusal(names, "besides branching on a tensor's values")
            joining.join(decomposed)
        weight_writes.check(decomposed)
        lowering.check_translatable(decomposed)
    return decomposed


def translate(decomposed: ExportedProgram) -> ir.Model:
    """Translate a program that `decompose` returned."""
    with refusing(_FAILURE):
        upcasts.mark_onnx(model := lowering.translate(decomposed))
    for node in graphs.translated_nodes(model):
        if node.op_type == "TopK" and graphs.name(node.meta["node"]) == "topk":
            node.metadata_props[ANY_ORDER_KEY] = "1"
    return model
