"""Loads saved models and state dicts. Without trust, nothing that a file carries is run."""

from __future__ import annotations

import pickle
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from irconv.core import work_limits
from irconv.core.errors import SourceError
from irconv.core.host import user_code
from irconv.core.wording import listed
from irconv.frontends.pytorch.failures import cause, refusing
from irconv.frontends.pytorch.loading import all_weights, checkpoints, prefixes, shards, state_dicts
from irconv.frontends.pytorch.loading.formats import Format, format_of, with_legal_names
from irconv.frontends.pytorch.tensors import array, memory_key

State = dict[str, Any]
Sets = dict[checkpoints.Keys, Any]

_TRUST = "If you trust the file, add --trust."


@dataclass(frozen=True)
class _Origin:
    """What else was in the file that a module's weights came from."""

    notes: list[str]
    other_sets: Callable[[], Sets] = dict


_origins: weakref.WeakKeyDictionary[nn.Module, _Origin] = weakref.WeakKeyDictionary()


def load(path: Path, form: Format, trust: bool) -> Any:
    """Load the file onto the CPU. Without `trust`, refuse one whose loading can run code."""
    if form in (Format.SCRIPT, Format.PROGRAM) and not trust:
        raise SourceError(f"{path} is {form.value}, and loading one can run code.\n{_TRUST}")
    with refusing(f"{path} is {form.value} that cannot be loaded"):
        if form is Format.SAFETENSORS:
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:  # given a name, PyTorch would go by its suffix
            if form is Format.SCRIPT:
                return torch.jit.load(with_legal_names(file), map_location="cpu")
            if form is Format.PROGRAM:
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


def is_state_file(path: Path) -> bool:
    """Whether the file holds one state dict and nothing else."""
    if (form := format_of(path)) is not Format.PICKLE:
        return form is Format.SAFETENSORS
    try:
        return checkpoints.is_state(load(path, form, trust=False))
    except SourceError:
        return False


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `DataParallel`, `DistributedDataParallel` or `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def find_module(saved: Any) -> nn.Module | None:
    """Find the module in a loaded checkpoint. Returns None if it holds only weights."""
    sets = checkpoints.weight_sets(saved)
    if not (modules := {keys: x for keys, x in sets.items() if isinstance(x, nn.Module)}):
        return None
    chosen = checkpoints.choose(modules, "The checkpoint")
    module = unwrapped(modules[chosen])
    _origins[module] = _Origin(checkpoints.notes(sets, chosen))
    return module


def fill(module: nn.Module, path: Path, trust: bool) -> None:
    """Load the weights at `path` into the module. Missing and unexpected keys are refused."""
    sets = _sets_in(_load_weights(path, trust), path)
    chosen = checkpoints.choose(sets, path, lambda state: prefixes.fits(module, state))
    notes = checkpoints.notes(sets, chosen)
    rest = checkpoints.others(sets, chosen)
    place = checkpoints.place(chosen)
    part = prefixes.choose(module, checkpoints.state_of(sets[chosen]), path, place)
    outside = part.outside

    def other_sets() -> Sets:  # read again, as only `npy` needs them
        again = _sets_in(_load_weights(path, trust), path) if rest or outside else {}
        found = {keys: again[keys] for keys in rest}
        if outside:
            state = {str(k): x for k, x in checkpoints.state_of(again[chosen]).items()}
            found[chosen] = {key: state[key] for key in outside}
        return found

    notes += state_dicts.fill(module, part.state, path)
    notes += prefixes.leftovers(module, part, path, place)
    _origins[module] = _Origin(notes, other_sets)


def _load_weights(given: Path, trust: bool) -> Any:
    """Load one file, or join shards into a state dict."""
    files = shards.files(given)
    index = files.pop(0) if shards.is_index(files[0]) else None
    state: State = {}
    for path in files:
        if (form := format_of(path)) is None:
            raise SourceError(f"--weights: {path} is no whole state dict or safetensors file.")
        saved = load(path, form, trust)
        if index is None and len(files) == 1:
            return saved
        if not checkpoints.is_state(saved) or not state.keys().isdisjoint(saved):
            if index is None:
                raise shards.several_sets(given, files)
            raise SourceError(f"{path} is no shard of {index.name}. Save the model again.")
        state |= saved
    if index and (missing := [key for key in shards.weight_map(index) if key not in state]):
        raise SourceError(f"{index} lists {listed(missing)}, which its shards do not hold.")
    return state


def notes_of(module: object) -> list[str]:
    """The report's notes on the checkpoint that this module's weights came from."""
    is_known = isinstance(module, nn.Module) and module in _origins
    return list(_origins[module].notes) if is_known else []  # type: ignore[index]


def all_tensors(saved: Any, path: Path) -> State:
    """Every weight of a model or a checkpoint, as plain tensors.

    The model's own weights keep their names. Any other set has its key in the checkpoint as a
    prefix, and so has every set if it is not clear which one is the model's.
    """
    if isinstance(saved, torch.export.ExportedProgram):
        return dict(all_weights.of(saved))
    if isinstance(saved, nn.Module):
        named = [("", saved)]
        rest = _origins[saved].other_sets() if saved in _origins else {}
    else:
        sets = _sets_in(saved, path)
        first, *rivals = checkpoints.candidates(sets)
        named = [(_prefix(first) if rivals else "", sets[first])]
        rest = {keys: sets[keys] for keys in checkpoints.others(sets, first)}
    state: State = {}
    for prefix, weights in [*named, *((_prefix(keys), item) for keys, item in rest.items())]:
        for name, tensor in all_weights.of(weights, prefix):
            while name in state:
                name += "_"
            state[name] = tensor
    return state


def _prefix(keys: checkpoints.Keys) -> str:
    return "".join(f"{key}." for key in keys)


def _sets_in(saved: Any, path: Path) -> Sets:
    if isinstance(saved, torch.export.ExportedProgram):
        return {(): saved.state_dict}
    if not isinstance(saved, Mapping | nn.Module):
        raise SourceError(f"{path} holds a {type(saved).__name__}, not a model or a state dict.")
    if sets := checkpoints.weight_sets(saved):
        return sets
    raise SourceError(
        f"{path} holds only {listed(saved, 20)}.\n"  # type: ignore[arg-type]
        "Save the model's state dict in a file of its own."
    )


def arrays(state: State) -> dict[str, np.ndarray]:
    """Convert the weights to arrays, leaving out BatchNorm's step counters."""
    tensors = {
        name: item
        for name, item in state.items()
        if torch.is_tensor(item) and not name.endswith("num_batches_tracked")
    }
    # An expanded tensor is saved as the few numbers that it repeats. Tied weights count once.
    views = {memory_key(x): x.nbytes for x in tensors.values()}
    storages = [x.untyped_storage() for x in tensors.values()]
    stored = sum({x.data_ptr(): x.nbytes() for x in storages}.values())
    work_limits.check_unpacked("The weights", sum(views.values()), stored)
    return {name: array(item) for name, item in tensors.items()}
