"""Weight normalisation, `weight = g * v / norm(v)`, in a model that receives weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm


@dataclass(frozen=True)
class Normalised:
    """One weight that a module computes from a length and a direction."""

    key: str  # that the state dict would have for the plain weight
    owner: nn.Module
    length: torch.Tensor
    direction: torch.Tensor
    axis: int  # along which the lengths differ; -1 for one length in all

    def assign(self, weight: torch.Tensor) -> None:
        """Set the length and direction from a weight. A row of zeros keeps its old direction."""
        length = torch.norm_except_dim(weight.float(), 2, self.axis)
        self.direction.copy_(torch.where(length > 0, weight, self.direction))
        self.length.copy_(length)


def find(module: nn.Module) -> Iterator[Normalised]:
    """Yield the normalised weights, both those with a hook and those with a parametrisation."""
    for path, part in module.named_modules():
        start = f"{path}." if path else ""
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                held = getattr(part, f"{hook.name}_g"), getattr(part, f"{hook.name}_v")
                yield Normalised(start + hook.name, part, *held, hook.dim)
        for name, steps in _parametrisations(part).items():
            yield Normalised(start + name, part, steps.original0, steps.original1, steps[0].dim)


def remove(module: nn.Module) -> nn.Module:
    """Replace the normalised weights with plain ones, in place. The module must be a copy."""
    for item in list(find(module)):
        part, name = item.owner, item.key.rpartition(".")[2]
        if hasattr(part, f"{name}_g"):
            nn.utils.remove_weight_norm(part, name)
        elif computed := {key: getattr(part, key).detach() for key in _parametrisations(part)}:
            # `remove_parametrizations` would change the class, which the original shares.
            part.__class__ = parametrize.type_before_parametrizations(part)
            del part.parametrizations
            for key, weight in computed.items():
                setattr(part, key, nn.Parameter(weight))
    return module


def _parametrisations(part: nn.Module) -> dict[str, Any]:
    """The module's parametrisations if all are plain weight normalisation, and otherwise none."""
    found = dict(getattr(part, "parametrizations", {})) if parametrize.is_parametrized(part) else {}
    is_plain = all([type(step) for step in steps] == [_WeightNorm] for steps in found.values())
    return found if is_plain else {}
