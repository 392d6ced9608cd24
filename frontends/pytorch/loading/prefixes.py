"""Finds a module's keys in a state dict that a trainer or a wrapper has given prefixes."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from irconv.core.errors import SourceError
from irconv.core.wording import listed
from irconv.frontends.pytorch.loading.checkpoints import are_equal

State = Mapping[str, Any]

# What DataParallel, AveragedModel, torch.compile, FSDP and checkpointing call the module inside.
_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)
_MODEL_NAMES = frozenset({"model", "_model", "net", "network"})
_FOR_TRAINING = re.compile(r"loss|criteri|metric", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """The entries of a state dict under one prefix."""

    prefix: str
    state: State  # by the module's own keys where they match, with the modules' versions
    matched: frozenset[str]  # the module's keys that it has
    fitting: frozenset[str]  # those of them with the right shape
    outside: list[str]  # the file's other keys, without counters


def parts(module: nn.Module, saved: State) -> list[Part]:
    """A part for each prefix under which a key of the module is found, the best first."""
    own, saved_keys = module.state_dict(keep_vars=True), [str(key) for key in saved]
    plain = _unwrapped if len(set(map(_unwrapped, own))) == len(own) else str
    names = {plain(key): key for key in own}
    found = {""} if own.keys() & saved_keys else set()
    for words in (key.split(".") for key in saved_keys):
        for count in range(len(words)):
            is_wrapper = words[count] in _WRAPPERS and plain is _unwrapped
            if not is_wrapper and plain(".".join(words[count:])) in names:
                found.add("".join(f"{word}." for word in words[:count]))
                break
    made = [
        _part(module, own, saved, prefix, plain) for prefix in sorted(found or {""}, key=_order)
    ]
    return sorted(made, key=lambda part: (-len(part.matched), -len(part.fitting)))


def fits(module: nn.Module, saved: State) -> bool:
    """Whether some part has all of the module's parameters, in their shapes."""
    return parts(module, saved)[0].fitting >= dict(module.named_parameters()).keys()


def choose(module: nn.Module, saved: State, path: Path, place: str) -> Part:
    """The module's part. `place` is the Python that reads `saved` from the file."""
    best, *others = parts(module, saved)
    needed = best.fitting & dict(module.named_parameters()).keys() or best.fitting
    copies = [other for other in others if needed and other.fitting >= needed]
    rivals = [
        other.prefix
        for other in copies
        if not all(are_equal(best.state[k], other.state[k]) for k in other.fitting & best.fitting)
    ]
    if rivals:
        raise SourceError(
            f"{path} holds several sets of weights that fit this {type(module).__name__}, under "
            f"the prefixes {listed([best.prefix, *rivals])}.\n"
            f"Save the one that you want in a file of its own: {_extraction(place, rivals[-1])}"
        )
    if copies:  # equal ones, of which the model's own name says most about the other keys
        repeated = tuple(x.prefix for x in (best, *copies) if x.prefix)
        best = next((x for x in copies if _is_model(x.prefix) and x.matched == best.matched), best)
        return replace(best, outside=[x for x in best.outside if not x.startswith(repeated)])
    own = module.state_dict(keep_vars=True)
    is_chance = best.outside and 2 * len(best.matched) <= len(own)
    return _part(module, own, saved, "", str) if is_chance else best


def leftovers(module: nn.Module, best: Part, path: Path, place: str) -> list[str]:
    """A note on the other keys if they are a trainer's. Other parts of a model are refused."""
    if not best.outside:
        return []
    if not _is_model(best.prefix) and not all(map(_FOR_TRAINING.search, best.outside)):
        raise SourceError(
            f"{path} is from a larger model than this {type(module).__name__}. Beside the keys "
            f"under {best.prefix!r} it holds {listed(best.outside)}.\nGive the class of the whole "
            f"model, or save that part in a file of its own: {_extraction(place, best.prefix)}"
        )
    return [
        f"The weights are those with the prefix {best.prefix!r}. The checkpoint also holds "
        f"{listed(best.outside, 20)}, which the class has no place for."
    ]


def _part(
    module: nn.Module, own: State, saved: State, prefix: str, plain: Callable[[str], str]
) -> Part:
    names = {plain(key): key for key in own}
    inside = {str(k).removeprefix(prefix): x for k, x in saved.items() if str(k).startswith(prefix)}
    state: Any = OrderedDict()
    for key, item in inside.items():
        name = key if key in own else names.get(plain(key), key)
        state[key if name in inside or name in state else name] = item
    stored = getattr(saved, "_metadata", None) or {}
    state._metadata = _versions(module, stored, prefix, plain)
    matched = frozenset(own.keys() & state.keys())
    fitting = frozenset(key for key in matched if _has_shape_of(state[key], own[key]))
    outside = [str(k) for k, x in saved.items() if not str(k).startswith(prefix) and _is_weight(x)]
    return Part(prefix, state, matched, fitting, outside)


def _versions(
    module: nn.Module, stored: Mapping[str, Any], prefix: str, plain: Callable[[str], str]
) -> dict[str, Any]:
    """The stored versions by the module's own paths. A wrapped module overrides its wrapper."""
    inside = {
        f"{path}.".removeprefix(prefix).removesuffix("."): facts
        for path, facts in stored.items()
        if f"{path}.".startswith(prefix)
    }
    paths = [path for path, _ in module.named_modules(remove_duplicate=False)]
    if inside.keys() <= set(paths):
        return inside
    known = {plain(path): facts for path, facts in inside.items()}
    return {path: known[plain(path)] for path in paths if plain(path) in known}


def _is_model(prefix: str) -> bool:
    words = set(prefix.split(".")) - _WRAPPERS - {""}
    return bool(words) and words <= _MODEL_NAMES


def _unwrapped(key: str) -> str:
    return ".".join(word for word in key.split(".") if word not in _WRAPPERS)


def _order(prefix: str) -> tuple[int, str]:
    return len(prefix), prefix


def _has_shape_of(stored: Any, own: Any) -> bool:
    if not torch.is_tensor(own) or nn.parameter.is_lazy(own):
        return True
    return torch.is_tensor(stored) and stored.shape == own.shape


def _is_weight(item: Any) -> bool:
    """False for a counter or a flag, such as the `n_averaged` of an AveragedModel."""
    return not torch.is_tensor(item) or item.is_floating_point() or item.numel() > 1


def _extraction(place: str, prefix: str) -> str:
    kept = f"{{k: v for k, v in {place}.items() if k.startswith({prefix!r})}}"
    return f"torch.save({kept}, NEW_FILE)"
