"""Switches off what a module does in training and a build does not."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from irconv.core.training import Dropped, Kind


def apply(module: nn.Module, dropped: Sequence[Dropped]) -> list[str]:
    """After `train`. Gives the owners that may still do what was dropped."""
    parts = dict(module.named_modules(remove_duplicate=False)) | {type(module).__name__: module}
    doubtful = []
    for item in dropped:
        if (part := parts.get(item.owner)) is not None:
            part.training = False
        if part is None or item.kind != Kind.MODE:
            doubtful.append(item.owner)
    return doubtful
