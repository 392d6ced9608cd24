"""Makes a float twin of a quantised module, to be traced. The module stays the reference."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError, UsageError
from irconv.frontends.pytorch.quantised import layers, simulation

_PACKAGES = "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized."
_GRID_NAME = re.compile(r"(.*_)?(scale|zero_point)(_\d+)?")
_ADVICE = "Convert the model that this one was quantised from."


def traceable(module: nn.Module, for_training: bool) -> nn.Module:
    """The module's twin, or the module itself if nothing in it is quantised."""
    if not any(map(_is_quantised, module.modules())):
        return module
    if for_training:
        raise UsageError(
            f"--trainable: a quantised model cannot train.\n{_ADVICE}", option="trainable"
        )
    stand_ins = {
        id(part): _stand_in(part) for part in module.modules() if type(part) in layers.STAND_INS
    }
    twin: Any = copy.deepcopy(module, stand_ins)
    for path, part in twin.named_modules():
        _unbuffer_grids(part)
        if _has_packed_weights(part):
            layer = module.get_submodule(path)._get_name()
            raise SourceError(
                f"The quantised layer {path!r} ({layer}) cannot be converted.\n{_ADVICE}"
            )
    if isinstance(twin, torch.fx.GraphModule):  # the exporter would interpret it, not call it
        twin.__class__ = type("Model", (nn.Module,), {"forward": type(twin).forward})
    call = twin._call_impl

    def simulated(*args: Any, **kwargs: Any) -> Any:
        with simulation.Simulation():
            result = call(*args, **kwargs)
        if any(map(simulation.grid_of, pytree.tree_leaves(result))):
            raise SourceError("forward returns a quantised tensor.\nEnd it with a DeQuantStub.")
        return result

    twin._call_impl = simulated
    return twin.eval()


def _stand_in(layer: nn.Module) -> nn.Module:
    """It gets the layer's hooks and plain settings too, since the model may rely on them."""
    made = layers.STAND_INS[type(layer)](layer)
    for name, item in vars(layer).items():
        is_setting = isinstance(item, int | float | str | tuple) and not hasattr(made, name)
        if is_setting or name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            vars(made)[name] = copy.copy(item)
    return made


def _is_quantised(part: nn.Module) -> bool:
    """Float modules of these packages, which prepare a model for quantising, do not count."""
    kind = type(part)
    is_float = ".reference." in kind.__module__ or kind.__name__.endswith("FloatFunctional")
    return kind.__module__.startswith(_PACKAGES) and not is_float


def _has_packed_weights(part: nn.Module) -> bool:
    held = (item for inner in (part, *part.children()) for item in vars(inner).values())
    if not _is_quantised(part):
        return False
    return any(isinstance(x, torch.ScriptObject) or getattr(x, "is_quantized", False) for x in held)


def _unbuffer_grids(part: nn.Module) -> None:
    """Turn scales and zero points into numbers. The tracer would not tell a buffer's value."""
    if _is_quantised(part) or isinstance(part, torch.fx.GraphModule):
        for name, tensor in (*part.named_buffers(recurse=False), *vars(part).items()):
            if _GRID_NAME.fullmatch(name) and torch.is_tensor(tensor) and tensor.numel() == 1:
                delattr(part, name)
                setattr(part, name, tensor.item())
