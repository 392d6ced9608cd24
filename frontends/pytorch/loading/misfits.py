"""Says why the keys of a state dict are not those of a module."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from irconv.frontends.pytorch.loading import shards

State = Mapping[str, Any]

# What leaves such keys in a state dict, and how to save the model without it.
_TECHNIQUES = (
    (r"lora_[AB]|\.base_layer\.", "a LoRA adapter", "merge it, as with merge_and_unload()"),
    (r"weight_u$|\._u$", "spectral normalisation", "remove it"),
    (r"_(orig|mask)$", "pruning", "call torch.nn.utils.prune.remove"),
    (r"weight_[gv]$|parametrizations\.", "weight normalisation or a parametrisation", "remove it"),
    (r"_packed_params|zero_point$|activation_post_process", "quantisation", "keep it in floats"),
)
_SETTINGS = "If the class takes settings, give them with --argument NAME=VALUE."


def explain(own: State, state: State, path: Path) -> str:
    """The likely cause, and the next step."""
    missing = [k for k in own if k not in state and not k.endswith("num_batches_tracked")]
    extra = [k for k in state if k not in own and not k.endswith("num_batches_tracked")]
    if missing and shards.is_shard(path):
        return "The file is one of several shards. Give their folder or their index."
    for pattern, technique, remedy in _TECHNIQUES:
        in_file, in_class = (any(re.search(pattern, k) for k in keys) for keys in (extra, missing))
        if in_file and not in_class:
            return (
                f"The file was saved with {technique}, which the class lacks. Apply that in a "
                f"factory, or {remedy} before saving."
            )
        if in_class and not in_file:
            return f"The class has {technique}, and the file was saved without it."
    if not missing and not extra:
        return f"The class has other sizes than the model that was saved. {_SETTINGS}"
    if (part := _part_of_class(own, extra)) is not None:
        return (
            f"The file holds only the submodule {part!r}. Give that submodule's class, or a "
            "factory that loads the file into it."
        )
    if missing and _shapes(own, missing) == _shapes(state, extra):
        return (
            f"The shapes agree, but the names do not: {extra[0]!r} in the file, and "
            f"{missing[0]!r} in the class. Rename the keys, or give the class that saved them."
        )
    if own.keys().isdisjoint(state):
        return "No key is the same, so the file is from another model."
    if missing and extra:
        return f"The class has other layers than the model that was saved. {_SETTINGS}"
    return f"The class has {'more' if missing else 'fewer'} weights than the file. {_SETTINGS}"


def _part_of_class(own: State, extra: list[str]) -> str | None:
    ending = f".{extra[0]}" if extra else None
    for name in (key.removesuffix(ending) for key in own if ending and key.endswith(ending)):
        if all(f"{name}.{key}" in own for key in extra):
            return name
    return None


def _shapes(state: State, keys: list[str]) -> list[str]:
    """In no order, as safetensors sorts its keys."""
    return sorted(str(_shape(state[key])) for key in keys)


def _shape(item: Any) -> tuple[int, ...] | None:
    try:
        return tuple(item.shape)
    except (AttributeError, RuntimeError):  # extra state, or a lazy parameter
        return None
