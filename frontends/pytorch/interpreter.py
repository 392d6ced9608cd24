"""Runs a program's graph at any size, without PyTorch's checks of its guards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

aten = torch.ops.aten
_CHECKS = {aten._assert_scalar.default, aten._assert_tensor_metadata.default}


class _Lenient(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in _CHECKS:
            return None
        # Whether a view is possible depends on strides, which mean nothing in ONNX.
        return (aten.reshape.default if target is aten.view.default else target)(*args, **kwargs)


def run(program: ExportedProgram, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The program's outputs for these tensor inputs."""
    held, given = {**program.state_dict, **program.constants}, iter(tensors)
    inputs = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            is_tensor = isinstance(spec.arg, TensorArgument)
            inputs.append(next(given).clone() if is_tensor else getattr(spec.arg, "value", None))
        else:
            item = held.get(str(spec.target))
            may_be_written = spec.kind is not InputKind.PARAMETER and torch.is_tensor(item)
            inputs.append(item.clone() if may_be_written else item)  # type: ignore[union-attr]
    with torch.no_grad():
        results = _Lenient(program.graph_module).run(*inputs, enable_io_processing=False)
    pairs = zip(program.graph_signature.output_specs, results, strict=True)
    return [result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT]
