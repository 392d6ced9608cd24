"""Turns a `torch.export` program into ONNX."""

from __future__ import annotations

import onnx_ir as ir
from torch.export import ExportedProgram

from irconv.core.errors import SourceError
from irconv.frontends.pytorch.aten import lowering
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.tracing import upcasts

_FAILURE = "PyTorch cannot export the model to ONNX"


def to_onnx(program: ExportedProgram) -> ir.Model:
    """The program is left as it was, to be the reference."""
    return translate(decompose(program))


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional copy, in operators that have translations."""
    with refusing(_FAILURE):
        upcasts.note(program)
        decomposed = lowering.decompose(program)
    if changed := list(decomposed.graph_signature.buffers_to_mutate.values()):
        raise SourceError(
            f"forward writes to {', '.join(changed[:5])}, and a converted model keeps no "
            "state.\nExport the model in eval mode, and pass any state in and out as tensors."
        )
    return decomposed


def translate(decomposed: ExportedProgram) -> ir.Model:
    with refusing(_FAILURE):
        upcasts.carry_over(model := lowering.translate(decomposed))
        return model
