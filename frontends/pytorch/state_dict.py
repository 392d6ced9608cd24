"""Notes a module's whole state dict, of which its exported graph holds only a part."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from irconv.core import modules
from irconv.frontends.pytorch.loading.modules import Runnable
from irconv.frontends.pytorch.loading.saved_files import array


def record(model: ir.Model, runnable: Runnable) -> None:
    is_program = isinstance(runnable, ExportedProgram)
    state = runnable.state_dict if is_program else runnable.state_dict()
    parameters = {_place(tensor): tensor.requires_grad for tensor in runnable.parameters()}
    read = {name for name, value in model.graph.initializers.items() if value.uses()}
    entries: dict[str, modules.Entry] = {}
    firsts: dict[object, str] = {}
    for key, tensor in state.items():  # type: ignore[union-attr]
        if torch.is_tensor(tensor) and tensor.layout == torch.strided:
            first = firsts.setdefault(_place(tensor), key) if tensor.numel() else key
            is_buffer = _place(tensor) not in parameters
            is_frozen = not parameters.get(_place(tensor), True)
            contents = ir.tensor(array(tensor))
            entries[key] = modules.Entry(contents, first, is_buffer, first in read, is_frozen)
    modules.set_state(model, entries)


def _place(tensor: torch.Tensor) -> object:
    """Equal for tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
