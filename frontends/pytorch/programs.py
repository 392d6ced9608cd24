"""Turns a `torch.export` program into ONNX."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from torch import nn
from torch.export import ExportedProgram

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import kinks, upcasts
from irconv.frontends.pytorch.aten import lowering
from irconv.frontends.pytorch.failures import refusing


def to_onnx(program: ExportedProgram) -> ir.Model:
    """The program is left as it was, to be the reference."""
    with refusing("PyTorch cannot export the model to ONNX"):
        upcasts.note(program)
        kinks.note(program)
        decomposed = lowering.decompose(program)
        if changed := list(decomposed.graph_signature.buffers_to_mutate.values()):
            raise SourceError(
                f"forward writes to {', '.join(changed[:5])}, and a converted model keeps no "
                "state.\nExport the model in eval mode, and pass any state in and out as tensors."
            )
        upcasts.carry_over(model := lowering.translate(decomposed))
        kinks.carry_over(model)
        return model


def untrained_dropouts(module: nn.Module) -> Iterator[str]:
    """The modules whose dropout ONNX's operator cannot hold."""
    others = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
    for name, part in module.named_modules():
        is_inside = isinstance(part, nn.RNNBase | nn.MultiheadAttention) and part.dropout
        if is_inside or (isinstance(part, others) and part.p):
            yield f"{name} ({type(part).__name__})".strip()
