"""Tells whether a factory loaded its weights, by following where each tensor's values come from.

Making the model twice would not tell: a seed repeats random weights, and the ones and zeros of a
norm that was never loaded look the same each time.
"""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from irconv.core.errors import UsageError
from irconv.core.host.patching import replaced
from irconv.core.wording import listed
from irconv.frontends.pytorch.loading.checkpoints import are_equal

aten = torch.ops.aten
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
_STATISTICS = ("running_mean", "running_var")


class Origin(enum.IntEnum):
    """Where values come from. A result has the highest origin among its operands."""

    CONSTANT = enum.auto()
    FILE = enum.auto()
    PYTHON = enum.auto()  # an array or a list, which may have been read or drawn
    SKIPPED = enum.auto()  # by a `load_state_dict` that was not strict
    RANDOM = enum.auto()


_LOADED = (Origin.FILE, Origin.PYTHON)


class Origins(TorchDispatchMode):
    """Records the origin of each storage. One that no operator has made was read from a file."""

    # Shared, as an imported module may keep its model from one build to the next.
    _known: ClassVar[weakref.WeakKeyDictionary[Any, Origin]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        super().__init__()
        self._filled: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()
        self._given: weakref.WeakSet[Any] = weakref.WeakSet()  # to `load_state_dict`

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record what the code inside does."""
        load = nn.Module.load_state_dict

        def load_and_note(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = load(module, *args, **kwargs)
            self._note_skipped(module, set(result.missing_keys))
            return result

        with replaced(nn.Module, "load_state_dict", load_and_note), self:
            yield

    def of(self, tensor: torch.Tensor) -> Origin:
        """The origin of the tensor's values."""
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return Origin.RANDOM
        storage = _storage(tensor)
        return Origin.FILE if storage is None else self._known.get(storage, Origin.FILE)

    def _note_skipped(self, module: nn.Module, missing: set[str]) -> None:
        state = module.state_dict(keep_vars=True)
        storages = {key: s for key, x in state.items() if (s := _storage(x)) is not None}
        self._given.update(storage for key, storage in storages.items() if key not in missing)
        for storage in storages.values():
            if storage not in self._given and self._known.get(storage, Origin.FILE) != Origin.FILE:
                self._known[storage] = Origin.SKIPPED

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = list(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
        name = getattr(func, "overloadpacket", func)
        if name is aten.lift_fresh and (storage := _storage(result)) is not None:
            is_literal = result.ndim == 0 and storage.resizable()  # NumPy's memory is not
            self._known[storage] = Origin.CONSTANT if is_literal else Origin.PYTHON
        elif name is not aten.set_ and hasattr(func, "_schema"):
            self._note_call(func, operands, result, (kwargs or {}).get("out"))
        return result

    def _note_call(self, func: Any, operands: list[torch.Tensor], result: Any, out: Any) -> None:
        name, held = func.overloadpacket.__name__, list(map(_storage, operands))
        if name.endswith("_like") or name.startswith("new_"):  # these read only a shape
            operands = []
        elif func.overloadpacket in _OVERWRITING:
            operands = operands[1:]
        origin = max((self.of(x) for x in operands if x is not out), default=Origin.CONSTANT)
        if torch.Tag.nondeterministic_seeded in func.tags:
            origin = Origin.RANDOM
        for tensor in pytree.tree_leaves(result):
            if (storage := _storage(tensor)) is None:
                continue
            if not any(storage is other for other in held):
                self._known[storage] = origin
            elif func._schema.is_mutable:
                self._write(tensor, storage, origin)

    def _write(self, tensor: torch.Tensor, storage: Any, origin: Origin) -> None:
        before = self.of(tensor)
        if tensor.nbytes >= storage.nbytes():
            self._known[storage] = origin
            self._filled.pop(storage, None)
        elif origin in _LOADED and before not in _LOADED:  # it may be loaded in slices
            if storage not in self._filled:
                count = storage.nbytes() // tensor.element_size()
                self._filled[storage] = torch.zeros(count, dtype=torch.bool)
            filled = self._filled[storage]
            filled.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)
            self._known[storage] = origin if filled.all() else before
        else:
            self._known[storage] = max(before, origin)


def check(module: nn.Module, name: str, origins: Origins, again: Callable[[], nn.Module]) -> None:
    """Refuse a module with weights that were not loaded. `again` makes another one."""
    parameters, stored = dict(module.named_parameters()), module.state_dict()
    buffers = {key: x for key, x in module.named_buffers() if key in stored}
    found = {key: origins.of(x) for key, x in (parameters | buffers).items()}
    packed = [key for key, x in stored.items() if _is_quantised(x)]
    if not parameters and not packed:  # its buffers may be all that it ever has
        found = {key: origin for key, origin in found.items() if origin is Origin.SKIPPED}
    # NumPy's random numbers, and those that a quantised layer packs, show only in a second model.
    if doubtful := [*packed, *(key for key in stored if found.get(key) is Origin.PYTHON)]:
        other = again().state_dict()
        drawn = [key for key in doubtful if not _are_same(stored[key], other.get(key))]
        found |= dict.fromkeys(drawn, Origin.RANDOM)

    def is_left(key: str) -> bool:
        if found[key] is Origin.CONSTANT:
            return key in parameters or key.endswith(_STATISTICS)
        return found[key] not in _LOADED and not key.endswith("num_batches_tracked")

    if not (left := list(filter(is_left, found))):
        return
    if Origin.SKIPPED in found.values() or any(found[key] is Origin.FILE for key in parameters):
        raise UsageError(
            f"{name} loads only some of its weights, and leaves these as it initialises them: "
            f"{listed(left, 20)}.\nLoad those too, or give all weights with --weights FILE.",
            option="weights",
        )
    raise UsageError(
        f"{name} has parameters, which would be left as it initialises them: {listed(left, 3)}.\n"
        "Give a state dict or a safetensors file with --weights FILE, or load them in a factory.",
        option="weights",
    )


def _is_quantised(entry: Any) -> bool:
    return any(torch.is_tensor(x) and x.is_quantized for x in pytree.tree_leaves(entry))


def _are_same(first: Any, second: Any) -> bool:
    return all(map(are_equal, pytree.tree_leaves(first), pytree.tree_leaves(second)))


def _storage(item: Any) -> Any:
    """None for what has no plain storage, such as a sparse tensor."""
    if not torch.is_tensor(item) or nn.parameter.is_lazy(item):
        return None
    try:
        return item.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return None
