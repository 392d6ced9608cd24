"""A function's local variables between the iterations of a loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from irconv.frontends.pytorch import eager

# The graph shows what becomes of these.
_TRACED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, slice
_PLAIN = int, float, str, torch.dtype, torch.device


class Variables:
    """The variables at one moment. Tuples, lists and dicts are taken apart."""

    def __init__(self, local: Mapping[str, Any]) -> None:
        self.lists = {name: list(item) for name, item in local.items() if type(item) is list}
        self._leaves = {
            (name, pytree.keystr(path)): leaf
            for name, item in local.items()
            for path, leaf in pytree.tree_flatten_with_path(item, lambda x: not _is_opened(x))[0]
        }
        self._leaves |= {(name, "[-1]"): items[-1] for name, items in self.lists.items() if items}
        held = list(self._leaves.values())
        self._objects = eager.Snapshot(held, skip=lambda item: isinstance(item, _TRACED))

    def tensors(self) -> dict[str, torch.Tensor]:
        """The traced tensors, by paths such as `state[0]`."""
        return {"".join(key): x for key, x in self._leaves.items() if isinstance(x, FakeTensor)}

    def grown_since(self, earlier: Variables) -> list[str]:
        """The lists that have more items than they had."""
        common = (name for name in self.lists if name in earlier.lists)
        return [name for name in common if len(self.lists[name]) > len(earlier.lists[name])]

    def changed_since(self, earlier: Variables) -> str | None:
        """A variable that holds another plain value than it did. Lists that grew do not count."""
        grown = self.grown_since(earlier)
        for key in (key for key in self._leaves | earlier._leaves if key[0] not in grown):
            old, new = earlier._leaves.get(key, ...), self._leaves.get(key, ...)
            if isinstance(new, Iterator) and key[0].isidentifier():  # not a comprehension's own
                return key[0]  # nothing shows whether it has advanced
            is_traced = isinstance(old, _TRACED) and isinstance(new, _TRACED)
            is_equal = type(old) is type(new) and isinstance(old, _PLAIN) and old == new
            if not (old is new or is_traced or is_equal):
                return key[0]
        return "an attribute" if earlier._objects.restore() else None


def _is_opened(item: Any) -> bool:
    is_named_tuple = isinstance(item, tuple) and hasattr(item, "_fields")
    return is_named_tuple or type(item) in (tuple, list, dict)
