"""Traces a loop that skips the experts to which no token was routed.

    for expert in counts.nonzero(): ...      for expert in range(n):
                                                 if not chosen.any(): continue

Every expert's code is traced. Its writes to tensors are undone where the source would skip it,
which the `optional_code` module has shown to be its only effect.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    uninteresting_files,
)
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from irconv.core.host.patching import replaced
from irconv.frontends.pytorch.aten.helpers import is_traced
from irconv.frontends.pytorch.loops import optional_code, syntax
from irconv.frontends.pytorch.loops.optional_code import OptionalCode

MOST_EXPERTS = 1024
_FINDERS = torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere, torch.where
_RESHAPES = Tensor.flatten, Tensor.squeeze, Tensor.view, Tensor.reshape, Tensor.cpu
_WRITE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|\w+div|mod|pow|and|x?or|[lr]shift))__")
# These fail on a tensor without rows, if they take the axis of the rows away.
_PICKERS = {
    *("__getitem__", "amax", "amin", "aminmax", "argmax", "argmin", "kthvalue", "max", "median"),
    *("min", "mode", "quantile", "select", "topk"),
}


class CannotAlwaysRun(BaseException):
    """Ends a trace whose optional code would fail where it is skipped. It must be a real branch."""


class _Condition(NamedTuple):
    runs: Tensor
    iteration: dict[str, Any]  # the loop's variables; another iteration may test a plain value


class RoutingMode(TorchFunctionMode):
    """Inside, code in a loop that the data may skip is traced as if it always ran."""

    def __init__(self) -> None:
        super().__init__()
        # By id: places that `nonzero` gave, and the vector in which it found them.
        self._places: dict[int, tuple[Tensor, Tensor]] = {}
        self._conditions: dict[tuple[FrameType, range], _Condition] = {}
        self._temporaries: dict[int, Tensor] = {}  # made since the last optional code began

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter the mode. It also answers tests of sizes, as in `if rows.numel() == 0`."""
        stock = torch.SymBool.__bool__
        uninteresting_files().add(__file__)  # or PyTorch would place the model's guards here

        def truth(flag: Any) -> bool:
            try:
                return stock(flag)
            except GuardOnDataDependentSymNode:
                frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
                if (code := optional_code.guarded_by_test(frame)) is None:
                    raise
            return self._begin(frame, code, torch.scalar_tensor(flag, dtype=torch.bool))

        with self, replaced(torch.SymBool, "__bool__", truth):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        if func is Tensor.__bool__ and is_traced(x):
            if code := optional_code.guarded_by_test(frame := syntax.caller()):
                return self._begin(frame, code, args[0].reshape(()).bool())
        elif func in (Tensor.unbind, Tensor.tolist) and id(x) in self._places:
            frame, as_lists = syntax.caller(), func is Tensor.tolist
            if _goes_to_loop(frame, as_lists) and (code := optional_code.loop_body(frame)):
                return self._each_place(frame, code, args[0], as_lists)
        elif func is Tensor.__format__ and self._conditions and not is_traced(x):
            return format(args[0].item(), args[1]) if args[0].ndim == 0 else func(*args)
        result = self._call(func, args, kwargs) if self._conditions else func(*args, **kwargs)
        self._note_places(func, args, result)
        return result

    def _note_places(self, func: Any, args: Any, result: Any) -> None:
        if func in _FINDERS and len(args) == 1 and args[0].ndim == 1:
            if isinstance(count := args[0].shape[0], int) and count <= MOST_EXPERTS:
                places = result[0] if isinstance(result, tuple) else result
                self._places[id(places)] = places, args[0].clone()
        elif func in _RESHAPES and id(args[0]) in self._places:
            places, flags = self._places[id(args[0])]
            if result.ndim and str(result.shape[0]) == str(places.shape[0]):
                self._places[id(result)] = result, flags

    def _each_place(
        self, frame: FrameType, code: OptionalCode, places: Tensor, as_lists: bool
    ) -> Iterator[Any]:
        flags = self._places[id(places)][1].bool()
        for index in range(len(flags)):
            self._begin(frame, code._replace(loop_variables=[]), flags[index])
            item: Any = index
            for _ in range(places.ndim - 1):
                item = [item]
            yield item if as_lists else torch.tensor(item)

    def _begin(self, frame: FrameType, code: OptionalCode, truth: Tensor) -> bool:
        """Note when the code really runs, and return the answer that makes it run now."""
        iteration = {name: frame.f_locals[name] for name in code.loop_variables}
        runs = truth.clone() if code.runs_if else ~truth
        self._conditions[frame, code.lines] = _Condition(runs, iteration)
        self._temporaries.clear()
        return code.runs_if

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        is_write = _WRITE.fullmatch(name.partition(".")[0]) or kwargs.get("inplace")
        x = kwargs.get("out", args[0] if args and is_write else None)
        if torch.is_tensor(x) and id(_base(x)) not in self._temporaries and (runs := self._runs()):
            before = x.clone()
            result = func(*args, **kwargs)
            x.copy_(torch.where(torch.stack(runs).all() if runs[1:] else runs[0], x, before))
            return result
        result = func(*args, **kwargs)
        if name in _PICKERS and _may_fail(name, args, result) and self._runs():
            raise CannotAlwaysRun
        given = [_base(x) for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_alias = name in ("detach", "__get__")  # these share memory, but have no base
        if torch.is_tensor(result) and not (is_alias or any(_base(result) is x for x in given)):
            self._temporaries[id(_base(result))] = _base(result)
        return result

    def _runs(self) -> list[Tensor]:
        """The conditions of the optional code that is running."""
        lines = dict(traceback.walk_stack(syntax.caller()))
        return [
            runs
            for (frame, own), (runs, iteration) in self._conditions.items()
            if lines.get(frame) in own
            and all(frame.f_locals.get(name) is item for name, item in iteration.items())
        ]


def _may_fail(name: str, args: Any, result: Any) -> bool:
    """Whether the call picks from rows that may be none, or at one index that the data gives."""
    if not args or not torch.is_tensor(args[0]):
        return False
    results = list(filter(torch.is_tensor, pytree.tree_leaves(result)))
    if free_unbacked_symbols(args[0].shape) and not free_unbacked_symbols(results):
        return True
    indices = pytree.tree_leaves(args[1:]) if name in ("select", "__getitem__") else []
    return any(
        is_traced(x) and x.ndim == 0 if torch.is_tensor(x) else _is_from_data(x) for x in indices
    )


def _is_from_data(index: Any) -> bool:
    return isinstance(index, torch.SymInt) and bool(free_unbacked_symbols(index))


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _goes_to_loop(frame: FrameType, is_call: bool) -> bool:
    """Whether the frame gives the items straight to a `for`, and not to `enumerate`, say."""
    steps = (x.opname for x in dis.get_instructions(frame.f_code) if x.offset >= frame.f_lasti)
    names = (name for name in steps if name != "PRECALL")
    return next(itertools.islice(names, int(is_call), None), None) == "GET_ITER"
