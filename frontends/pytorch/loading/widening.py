"""Converts a 16-bit module to float32 before it is traced, for `--precision`.

Unlike a conversion of the graph, this leaves no constant that the code rounded to 16 bits.
"""

from __future__ import annotations

import collections

import torch
from torch import nn

from irconv.core import dtypes


def main_dtype(module: nn.Module | torch.export.ExportedProgram) -> str | None:
    """The name of the dtype that most float parameters have."""
    sizes = collections.Counter[str]()
    for weight in module.parameters():
        if not nn.parameter.is_lazy(weight) and weight.is_floating_point():
            sizes[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    return next((name for name, _ in sizes.most_common(1)), None)


def widen(module: object, asked: str | None) -> None:
    """Make the module's 16-bit floats float32, unless it has the asked dtype.

    A script or a program is left alone, since its code holds dtypes that its weights must match.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        return
    if asked is None or (asked != "float32" and asked == main_dtype(module)):
        return
    for part in module.modules():
        for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
            if dtypes.is_half(tensor.dtype):
                tensor.data = tensor.data.float()
        for name, item in list(vars(part).items()):
            if isinstance(item, torch.dtype) and dtypes.is_half(item):
                vars(part)[name] = torch.float32
            elif torch.is_tensor(item) and dtypes.is_half(item.dtype):
                vars(part)[name] = item.float()
