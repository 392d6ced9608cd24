"""Converts a 16-bit module to float32 before it is traced, for `--precision`.

Unlike a conversion of the graph, this leaves no constant that the code rounded to 16 bits.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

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
    if dtypes.is_half(main_dtype(module)):
        mode = _WithoutHalves()
        module.register_forward_pre_hook(mode.start, prepend=True, with_kwargs=True)
        module.register_forward_hook(mode.stop, always_call=True)
    for part in module.modules():
        for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
            if dtypes.is_half(tensor.dtype):
                tensor.data = tensor.data.float()
        for name, item in list(vars(part).items()):
            vars(part)[name] = _widened(item)


def _widened(item: Any) -> Any:
    if isinstance(item, torch.dtype) and dtypes.is_half(item):
        return torch.float32
    return item.float() if torch.is_tensor(item) and dtypes.is_half(item.dtype) else item


class _WithoutHalves(TorchFunctionMode):
    """While `forward` runs, a cast to 16 bits that its code spells out gives float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].to(torch.float32)
        if func is torch.Tensor.view:  # with a dtype, it reads the bits as they are
            return _widened(func(*args, **(kwargs or {})))
        placed = (_widened(x) if isinstance(x, torch.dtype) else x for x in args)
        named = {key: _widened(x) if key == "dtype" else x for key, x in (kwargs or {}).items()}
        return func(*placed, **named)

    def start(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.__enter__()
        return tuple(map(_widened, args)), {key: _widened(x) for key, x in kwargs.items()}

    def stop(self, module: nn.Module, args: Any, result: Any) -> None:
        self.__exit__(None, None, None)
