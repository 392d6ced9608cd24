"""Makes a private module that irconv may change: from a class, or as a copy of a live one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from irconv.core.errors import UsageError
from irconv.core.host import user_code
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.loading import own_weights, saved_files
from irconv.frontends.pytorch.loading.saved_files import unwrapped

Runnable = nn.Module | torch.export.ExportedProgram


def construct(import_code: Callable[[], ModuleType], name: str, reading: Reading) -> nn.Module:
    """Call the class or factory `name`. It gets `--weights`, or must have loaded its own."""
    if reading.weights is not None:
        module = _make(import_code(), name, reading)
        saved_files.fill(module, reading.weights, reading.trust)
        return module
    origins = own_weights.Origins()
    with origins.watching():  # the file may make the model as it is imported
        module = _make(import_code(), name, reading)
    own_weights.check(module, name, origins, lambda: _make(import_code(), name, reading))
    return module


def _make(code: ModuleType, name: str, reading: Reading) -> nn.Module:
    made = user_code.find(code, name)
    if not isinstance(made, nn.Module):
        user_code.check_arguments(made, name, reading.arguments, "--argument")
        folder = Path(code.__file__ or ".").parent
        with refusing(f"Calling {name} failed"), user_code.searching(folder):
            made = made(**reading.arguments)
    elif reading.arguments:
        raise UsageError(f"--argument: {name} is a module that is already made.")
    else:
        made = private_copy(made, reading.training)
    if not isinstance(made, nn.Module):
        raise UsageError(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    with refusing(f"The module that {name} gives cannot be moved to the CPU"):
        return unwrapped(made).cpu()


def private_copy(module: nn.Module, for_training: bool = False) -> nn.Module:
    """Deep-copy the module to the CPU. Nothing is shared, as `eval` and `forward` may write to it.

    With `for_training`, the copied weights keep their hooks and overlap in memory as before.
    """
    module = unwrapped(module)
    copies: dict[int, Any] = {}
    memories: dict[object, torch.UntypedStorage] = {}
    for part in module.modules():
        held = (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values())
        for item in held:
            # Copied here, they take no room on a GPU, and may be results of a computation.
            if torch.is_tensor(item) and not nn.parameter.is_lazy(item) and id(item) not in copies:
                is_plain = type(item) in (torch.Tensor, nn.Parameter) and not item.is_quantized
                if for_training and is_plain and item.layout == torch.strided and not item.is_meta:
                    clone = _in_copied_memory(item, memories)
                else:
                    clone = item.detach().to("cpu", copy=True)
                is_parameter = isinstance(item, nn.Parameter)
                copies[id(item)] = (
                    nn.Parameter(clone, item.requires_grad) if is_parameter else clone
                )
                if for_training and is_parameter and item.requires_grad:
                    _copy_hooks(item, copies[id(item)])
    advice = "Save its state dict, and give its class as net.py:Net with --weights."
    with refusing(f"{type(module).__name__} cannot be copied", advice):
        return copy.deepcopy(module, copies).cpu()


def _in_copied_memory(x: torch.Tensor, memories: dict[object, Any]) -> torch.Tensor:
    memory = x.untyped_storage()
    if (key := (x.device, memory.data_ptr())) not in memories:
        memories[key] = torch.UntypedStorage(memory.nbytes()).copy_(memory)
    view = torch.empty(0, dtype=x.dtype)
    return view.set_(memories[key], x.storage_offset(), x.shape, x.stride())


def _copy_hooks(weight: torch.Tensor, copied: torch.Tensor) -> None:
    for hook in (weight._backward_hooks or {}).values():
        copied.register_hook(hook)
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        copied.register_post_accumulate_grad_hook(hook)
