"""Loads saved models and state dicts. Without trust, nothing that a file carries is run."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.torch
import torch

from irconv.core import user_code
from irconv.core.errors import SourceError
from irconv.frontends.pytorch.failures import cause, refusing
from irconv.frontends.pytorch.files import Form, form_of, with_legal_names

State = dict[str, Any]

_HOLDERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "module")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_TRUST = "If you trust the file, add --trust."


def load(path: Path, form: Form, trust: bool) -> Any:
    """Whatever the file holds, on the CPU."""
    if form in (Form.SCRIPT, Form.PROGRAM) and not trust:
        raise SourceError(f"{path} is {form.value}, and loading one can run code.\n{_TRUST}")
    with refusing(f"{path} is {form.value} that cannot be loaded"):
        if form is Form.SAFETENSORS:
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:  # given a name, PyTorch would go by its suffix
            if form is Form.SCRIPT:
                return torch.jit.load(with_legal_names(file), map_location="cpu")
            if form is Form.PROGRAM:
                return torch.export.load(file)
            if trust:
                return _unpickle(file, path)
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                named = re.search(r"GLOBAL (\S+)", str(error))
                what = f"names {named[1]}" if named else "holds more than plain tensors"
                raise SourceError(
                    f"{path} is a pickle that {what}, so loading it can run code.\n{_TRUST}"
                ) from error


def _unpickle(file: Any, path: Path) -> Any:
    try:
        with user_code.searching(Path()), user_code.searching(path.parent):
            return torch.load(file, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise SourceError(
            f"{path} names code that cannot be imported: {cause(error)}\n"
            "Put its module beside the file. For a class that was defined in the script that saved "
            "it, save the state dict and give net.py:Net with --weights."
        ) from error


def module_in(saved: Any) -> torch.nn.Module | None:
    held = [saved.get(key) for key in _HOLDERS] if isinstance(saved, Mapping) else [saved]
    return next((item for item in held if isinstance(item, torch.nn.Module)), None)


def state_in(saved: Any, path: Path) -> State:
    """The state dict itself, or the one in a training checkpoint."""
    if isinstance(saved, torch.nn.Module):
        return saved.state_dict()
    if isinstance(saved, torch.export.ExportedProgram):
        return dict(saved.state_dict)
    if not isinstance(saved, Mapping):
        raise SourceError(f"{path} holds a {type(saved).__name__}, not a model or a state dict.")
    for key in _HOLDERS:
        if isinstance(saved.get(key), Mapping | torch.nn.Module):
            return state_in(saved[key], path)
    inner = [key for key, item in saved.items() if _is_state(item)]
    if _is_state(saved) or (not inner and any(map(torch.is_tensor, saved.values()))):
        return saved  # type: ignore[return-value]
    if len(inner) == 1:
        return saved[inner[0]]
    found = f"several state dicts: {_listed(inner)}" if inner else f"only {_listed(list(saved))}"
    raise SourceError(f"{path} holds {found}.\nSave the model's state dict in a file of its own.")


def _is_state(item: Any) -> bool:
    if not isinstance(item, Mapping) or not item:
        return False
    return all(
        isinstance(key, str) and (torch.is_tensor(value) or key.endswith("_extra_state"))
        for key, value in item.items()
    )


def fill(module: torch.nn.Module, path: Path, trust: bool) -> None:
    """Give the module the file's weights: all that it has, and nothing else."""
    if (form := form_of(path)) is None:
        raise SourceError(f"--weights: {path} is no whole state dict or safetensors file.")
    own = module.state_dict(keep_vars=True)
    state = dict(state_in(load(path, form, trust), path))
    bare = {_WRAPPERS.sub("", str(key)): item for key, item in state.items()}
    inner = {str(key).removeprefix("module."): item for key, item in state.items()}
    whole = [option for option in (state, inner, bare) if len(option) == len(state)]
    state = max(whole, key=lambda option: len(own.keys() & option.keys()))

    # Safetensors holds a shared tensor under one of its names.
    given = {id(own[key]): item for key, item in state.items() if key in own}
    state |= {
        key: given[id(item)] for key, item in own.items() if key not in state and id(item) in given
    }
    try:
        result = module.load_state_dict(state, strict=False)  # its hooks translate older keys
    except RuntimeError as error:
        lines = [line.strip() for line in str(error).splitlines()[1:6]] or [str(error)]
        raise _misfit(path, module, lines) from error
    sides = (("Missing from the file", result.missing_keys), ("Unexpected", result.unexpected_keys))
    if lines := [f"{side}: {_listed(keys)}." for side, keys in sides if keys]:
        raise _misfit(path, module, lines)


def arrays(state: State) -> dict[str, np.ndarray]:
    """Without BatchNorm's step counters."""
    return {
        name: array(item)
        for name, item in state.items()
        if torch.is_tensor(item) and not name.endswith("num_batches_tracked")
    }


def array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16 of its own, so PyTorch refuses to hand it over."""
    if tensor.dtype == torch.bfloat16:
        return array(tensor.view(torch.int16)).view(ir.DataType.BFLOAT16.numpy())
    return tensor.numpy(force=True)


def _misfit(path: Path, module: torch.nn.Module, lines: list[str]) -> SourceError:
    heading = f"The weights in {path} do not fit this {type(module).__name__}."
    advice = "If the class takes settings, give them with --argument NAME=VALUE."
    return SourceError("\n".join([heading, *lines, advice]))


def _listed(keys: Sequence[Any]) -> str:
    return ", ".join(map(repr, keys[:20])) + f" and {len(keys) - 20} more" * (len(keys) > 20)
