"""Turns TorchScript into ONNX, through the only exporter that reads it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.onnx import symbolic_helper

from irconv.frontends.pytorch import repairs
from irconv.frontends.pytorch.calls import Call, Tensors
from irconv.frontends.pytorch.failures import refusing

OPSET = 20  # its newest


class _TensorsOnly(torch.nn.Module):
    """Tracing this makes constants of the other arguments, and keeps the script's control flow."""

    def __init__(self, script: torch.jit.ScriptModule, call: Call) -> None:
        super().__init__()
        self.script, self._call = script, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        placed, _ = self._call.arguments(dict(zip(self._call.shapes, tensors, strict=True)))
        return self.script(*placed)


def to_onnx(module: torch.jit.ScriptModule, call: Call, examples: Tensors) -> ir.Model:
    tensors = tuple(examples[name] for name in call.shapes)
    free = {
        name: {i: d or f"{name}_{i}" for i, d in enumerate(shape) if not isinstance(d, int)}
        for name, shape in call.shapes.items()
    }
    is_wrapped = len(tensors) < len(call.signature.parameters)
    with (
        tempfile.TemporaryDirectory(prefix="irconv-") as folder,  # past 2 GB it needs files
        _keeping_dropout(),
        refusing("PyTorch cannot export the TorchScript model to ONNX"),
    ):
        if is_wrapped:
            module = torch.jit.trace(_TensorsOnly(module, call).eval(), tensors, check_trace=False)
        torch.onnx.export(
            module,
            tensors,
            path := str(Path(folder, "model.onnx")),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(call.shapes),
            dynamic_axes=free,
            do_constant_folding=False,  # which would fold BatchNorm
            keep_initializers_as_inputs=True,  # or weights of equal value are merged
        )
        model = ir.from_proto(onnx.load(path))
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
        if is_wrapped:
            value.name = str(value.name).removeprefix("script.")
    repairs.simplify(model)
    return model


@contextlib.contextmanager
def _keeping_dropout() -> Iterator[None]:
    @symbolic_helper.parse_args("v", "f", "b")
    def dropout(g: Any, x: Any, rate: float, train: bool) -> Any:
        if not train and not 0 < rate < 1:
            return x
        settings = [g.op("Constant", value_t=torch.tensor(item)) for item in (rate, train)]
        return g.op("Dropout", x, *settings[: 1 + train], outputs=2)[0]

    torch.onnx.register_custom_op_symbolic("aten::dropout", dropout, OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::dropout", OPSET)
