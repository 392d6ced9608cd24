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

from irconv.frontends.pytorch.calls import Call, Tensors
from irconv.frontends.pytorch.failures import refusing

OPSET = 20  # its newest


def to_onnx(module: torch.jit.ScriptModule, call: Call, examples: Tensors) -> ir.Model:
    placed, _ = call.arguments(examples)
    free = {
        name: {
            axis: d or f"{name}_{axis}" for axis, d in enumerate(shape) if not isinstance(d, int)
        }
        for name, shape in call.shapes.items()
    }
    names = [name for name, item in zip(call.signature.parameters, placed, strict=False)]
    with (
        tempfile.TemporaryDirectory(prefix="irconv-") as folder,  # past 2 GB it needs files
        _keeping_dropout(),
        refusing("PyTorch cannot export the TorchScript model to ONNX"),
    ):
        torch.onnx.export(
            module,
            placed,
            path := str(Path(folder, "model.onnx")),
            dynamo=False,
            opset_version=OPSET,
            input_names=names,
            dynamic_axes=free,
            do_constant_folding=False,  # which would fold BatchNorm
            keep_initializers_as_inputs=True,  # or weights of equal value are merged
        )
        return ir.from_proto(onnx.load(path))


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
