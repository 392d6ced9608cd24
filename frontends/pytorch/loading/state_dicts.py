"""Loads a state dict into a module, and refuses one that would be changed by loading."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from irconv.core.errors import SourceError
from irconv.core.wording import listed
from irconv.frontends.pytorch.failures import cause
from irconv.frontends.pytorch.loading import misfits
from irconv.frontends.pytorch.loading.checkpoints import are_equal

State = Mapping[str, Any]
Versions = Mapping[str, Mapping[str, Any]]  # a state dict's `_metadata`, by the module's path


def fill(module: nn.Module, saved: State, path: Path) -> list[str]:
    """Load the state dict, whose keys must match exactly. Returns notes for the report."""
    own, state = module.state_dict(keep_vars=True), dict(saved)
    state |= _tied(own, state, path)
    notes = _check_dtypes(own, state, path)

    versions = getattr(saved, "_metadata", None) or {}
    if unknown := {name: part for name, part in _versioned(module).items() if name not in versions}:
        problems = _load_without_versions(module, state, versions, unknown, path)
    else:
        problems = _load(module, state, versions)
    if problems:
        heading = f"The weights in {path} do not fit this {type(module).__name__}."
        raise SourceError("\n".join([heading, *problems, misfits.explain(own, state, path)]))
    return notes


def _load(module: nn.Module, state: State, versions: Versions) -> list[str]:
    """Load the state dict, and return a line for each mismatch."""
    given = OrderedDict(state)
    given._metadata = versions  # type: ignore[attr-defined]
    try:
        result = module.load_state_dict(given, strict=False)  # its hooks translate older keys
    except RuntimeError as error:
        return [line.strip() for line in str(error).splitlines()[1:6]] or [str(error)]
    except MemoryError:
        raise
    except Exception as error:  # from a hook of the model's own
        return [cause(error)]
    missing = [key for key in result.missing_keys if not key.endswith("num_batches_tracked")]
    sides = (("Missing from the file", missing), ("Unexpected", result.unexpected_keys))
    return [f"{side}: {listed(keys, 20)}." for side, keys in sides if keys]


def _versioned(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that define their own `_version`. PyTorch's layers load without one."""

    def has_version(part: nn.Module) -> bool:
        owner = next(kind for kind in type(part).__mro__ if "_version" in vars(kind))
        is_stock = "_version" not in vars(part) and owner.__module__.startswith("torch.")
        return not is_stock and part._version != 1

    return {name: part for name, part in module.named_modules() if has_version(part)}


def _load_without_versions(
    module: nn.Module, state: State, known: Versions, unknown: Mapping[str, nn.Module], path: Path
) -> list[str]:
    """Load as both the old and the current version, and refuse if the results differ.

    Safetensors and `dict(...)` drop the versions, so the file does not say which applies.
    """

    def copied(items: State) -> State:  # hooks may write to the tensors
        return {key: x.clone() if torch.is_tensor(x) else x for key, x in items.items()}

    current = {name: {"version": part._version} for name, part in unknown.items()}
    if _load(module, copied(state), {**known, **current}):
        return _load(module, state, known)
    as_current = copied(module.state_dict())
    if _load(module, copied(state), known):
        return _load(module, state, {**known, **current})
    as_old = module.state_dict()
    if changed := [
        key for key, x in as_current.items() if torch.is_tensor(x) and not are_equal(x, as_old[key])
    ]:
        raise SourceError(
            f"{path} does not say which version of the class saved it, and the class reads "
            f"{listed(changed, 20)} differently in each.\n"
            "Save the model again with torch.save(model.state_dict(), FILE), which records that."
        )
    return []


def _tied(own: State, state: State, path: Path) -> State:
    """The tied weights that the file omits, as safetensors stores a shared tensor only once."""
    given: dict[int, str] = {}
    for key in state:
        if key in own and torch.is_tensor(own[key]):
            first = given.setdefault(id(own[key]), key)
            if not are_equal(state[first], state[key]):
                raise SourceError(
                    f"{first!r} and {key!r} are one tensor in the model, but differ in {path}.\n"
                    "The file is from a model that does not tie them. Untie them in the class."
                )
    absent = {key: id(item) for key, item in own.items() if key not in state}
    return {key: state[given[place]] for key, place in absent.items() if place in given}


def _check_dtypes(own: State, state: State, path: Path) -> list[str]:
    """PyTorch casts each weight to the module's dtype. Note rounding, and refuse a larger loss."""
    rounded = []
    for key, stored in state.items():
        pair = own.get(key), stored
        if not all(torch.is_tensor(x) and x.layout == torch.strided for x in pair):
            continue
        dtype = own[key].dtype
        if dtype == stored.dtype or stored.is_quantized or own[key].is_quantized:
            continue
        cast = stored.detach().to(dtype)
        if are_equal(cast.to(stored.dtype), stored.detach()):
            continue
        is_float = dtype.is_floating_point and stored.is_floating_point()
        is_complex = dtype.is_complex and stored.is_complex()
        if not (is_float or is_complex) or _finite_count(cast) != _finite_count(stored):
            raise SourceError(
                f"{key!r} is {stored.dtype} in {path}, and its values do not fit the model's "
                f"{dtype}.\nLet the class or a factory make the model in the file's dtype."
            )
        rounded.append(key)
    if not rounded:
        return []
    return [f"The class has narrower dtypes than the file, so {listed(rounded, 20)} were rounded."]


def _finite_count(tensor: torch.Tensor) -> int:
    return int((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().sum())
