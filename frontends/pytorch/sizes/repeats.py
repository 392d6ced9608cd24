"""Traces `torch.stack([x] * n)` and `torch.cat([x] * n)` for a free `n`, which Python would fix."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from irconv.core.errors import SourceError
from irconv.core.host.patching import replaced
from irconv.frontends.pytorch.loops import syntax

_JOINS = {getattr(torch, name) for name in syntax.JOINS}


class RepeatMode(TorchFunctionMode):
    """Leaves the list as it is, and repeats the result of the join that takes it instead."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: list[tuple[Any, torch.SymInt]] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter the mode, and take over the product of a list and a size."""
        with contextlib.ExitStack() as stack:
            for name in ("__mul__", "__rmul__"):
                stock = getattr(torch.SymInt, name)
                stack.enter_context(replaced(torch.SymInt, name, self._product(stock)))
            stack.enter_context(self)
            yield
        if self._pending:  # the join got a copy of the list, so its result is too short
            raise SourceError("forward repeats a list by a free size. Use Tensor.repeat there.")

    def _product(self, stock: Any) -> Any:
        def multiply(count: torch.SymInt, other: Any) -> Any:
            is_tensors = type(other) in (list, tuple) and other and all(map(torch.is_tensor, other))
            if not is_tensors or not syntax.is_joined_at_once(sys._getframe(1), _JOINS):
                return stock(count, other)
            self._pending.append((items := list(other), count))
            return items

        return multiply

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _JOINS and args and self._pending and args[0] is self._pending[-1][0]:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            return _repeated(result, dim, self._pending.pop()[1])
        return result


def _repeated(x: Tensor, dim: int, count: torch.SymInt) -> Tensor:
    return x.repeat([count if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
