"""Finds the sets of weights in a checkpoint, and chooses the one that is the model's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from irconv.core.errors import SourceError
from irconv.core.wording import listed

Keys = tuple[Any, ...]  # the path to an item of a nested checkpoint

_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "module")
_DEEPEST = 8  # a pickle can hold itself


def weight_sets(saved: Any, keys: Keys = ()) -> dict[Keys, Any]:
    """Every module, state dict and group of tensors, except an optimiser's own state."""
    if isinstance(saved, nn.Module) or is_state(saved):
        return {keys: saved}
    if not isinstance(saved, Mapping | list | tuple) or len(keys) >= _DEEPEST:
        return {}
    items = dict(saved) if isinstance(saved, Mapping) else dict(enumerate(saved))
    if "param_groups" in items:
        items.pop("state", None)
    found: dict[Keys, Any] = {}
    if loose := {key: item for key, item in items.items() if torch.is_tensor(item)}:
        found[keys] = loose
    for key, item in items.items():
        found |= weight_sets(item, (*keys, key))
    return found


def is_state(item: Any) -> bool:
    """Whether it is a state dict. Those made by PyTorch may hold more than tensors."""
    if not isinstance(item, Mapping) or not item:
        return False
    if hasattr(item, "_metadata") and not any(key in item for key in _MODEL_KEYS):
        return True
    return all(
        isinstance(key, str)
        and (torch.is_tensor(value) or key.endswith("_extra_state") or "_packed_params" in key)
        for key, value in item.items()
    )


def candidates(sets: Mapping[Keys, Any]) -> list[Keys]:
    """The sets that may be the model's. If the choice is clear, there is only one."""
    named = [keys for keys in sets if keys and all(key in _MODEL_KEYS for key in keys)]
    named = [keys for keys in named if _has_weights(sets[keys])] or named
    found = named or [keys for keys in sets if _has_weights(sets[keys])] or list(sets)
    if not named and () in found and len(found) > 1:
        # Loose tensors beside a state dict are a candidate only if they share some of its keys.
        inner = [keys for keys in found if keys]
        if not any(state_of(sets[()]).keys() & state_of(sets[keys]).keys() for keys in inner):
            found = inner
    return list(_distinct(sets, found))


def choose(
    sets: Mapping[Keys, Any], path: Path | str, fits: Callable[[Any], bool] = lambda state: True
) -> Keys:
    """The model's set of weights, or a refusal if there are several that it could be."""
    found = candidates(sets)
    if len(found) > 1:
        found = [keys for keys in found if fits(state_of(sets[keys]))] or found
    if len(found) > 1:
        raise SourceError(
            f"{path} holds several state dicts: {', '.join(map(_label, found))}.\n"
            f"Save the one that you want in a file of its own: {_extraction(found[-1])}"
        )
    return found[0]


def others(sets: Mapping[Keys, Any], chosen: Keys) -> list[Keys]:
    """The sets that hold other weights than the chosen one."""
    rest = [keys for keys in sets if keys != chosen and _has_weights(sets[keys])]
    return list(_distinct(sets, [chosen, *rest]))[1:]


def notes(sets: Mapping[Keys, Any], chosen: Keys) -> list[str]:
    """A note for the report that names the unused sets, and says how to use one of them."""
    if not (rest := others(sets, chosen)):
        return []
    labels = [_label(keys) if keys else listed(list(sets[keys])) for keys in rest[:20]]
    return [
        f"The weights are those under {_label(chosen)}. The checkpoint also holds "
        f"{', '.join(labels)}. To use another set, save it in a file of its own: "
        f"{_extraction(rest[-1])}"
    ]


def state_of(weights: Any) -> Mapping[Any, Any]:
    """The state dict of a set of weights."""
    return weights.state_dict() if isinstance(weights, nn.Module) else weights


def are_equal(first: Any, second: Any) -> bool:
    """Whether two entries of state dicts are dense tensors with the same values."""
    if first is second:
        return True
    if not all(torch.is_tensor(item) and item.layout == torch.strided for item in (first, second)):
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.is_quantized:
        return torch.equal(first, second)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _has_weights(weights: Any) -> bool:
    """False for a trainer's bookkeeping, such as a loss, a step count or a random state."""
    return isinstance(weights, nn.Module) or any(
        torch.is_tensor(item) and item.ndim > 0 and item.dtype != torch.uint8
        for item in weights.values()
    )


def _distinct(sets: Mapping[Keys, Any], among: Sequence[Keys]) -> Iterator[Keys]:
    seen: list[Mapping[Any, Any]] = []
    for keys in among:
        state = state_of(sets[keys])
        if not any(
            state.keys() == other.keys() and all(are_equal(state[k], other[k]) for k in state)
            for other in seen
        ):
            seen.append(state)
            yield keys


def _label(keys: Keys) -> str:
    return repr(".".join(map(str, keys))) if keys else "the top level"


def place(keys: Keys) -> str:
    """The Python that reads this set from its file."""
    return f"torch.load(FILE){''.join(f'[{key!r}]' for key in keys)}"


def _extraction(keys: Keys) -> str:
    return f"torch.save({place(keys)}, NEW_FILE)"
