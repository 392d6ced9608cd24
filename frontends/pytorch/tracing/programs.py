"""Turns a `torch.export` program into ONNX."""

from __future__ import annotations

import onnx_ir as ir
from torch.export import ExportedProgram

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten import lowering
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.tracing import upcasts

_FAILURE = "PyTorch cannot export the model to ONNX"


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Return a functional copy in translatable operators. Writes to buffers are refused."""
    with refusing(_FAILURE):
        # Decomposing a `no_grad` region would lose its nodes' modules and annotations.
        upcasts.annotate(program := graphs.editable(program))
        decomposed = lowering.decompose(program)
    if changed := list(decomposed.graph_signature.buffers_to_mutate.values()):
        raise SourceError(
            f"forward writes to {', '.join(changed[:5])}, and a converted model keeps no "
            "state.\nExport the model in eval mode, and pass any state in and out as tensors."
        )
    return decomposed


def translate(decomposed: ExportedProgram) -> ir.Model:
    """Translate a program that `decompose` returned."""
    with refusing(_FAILURE):
        upcasts.mark_onnx(model := lowering.translate(decomposed))
        return model
