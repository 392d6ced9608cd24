"""Traces a loop over a free size as two iterations with unknown indices, between markers."""

from __future__ import annotations

import builtins
import contextlib
import enum
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, uninteresting_files
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from irconv.core.host.patching import replaced
from irconv.frontends.pytorch.loops import syntax
from irconv.frontends.pytorch.loops.operators import BOUNDARY, JOINED, STACKED, IrregularLoop
from irconv.frontends.pytorch.loops.variables import Variables
from irconv.frontends.pytorch.quantised import layers as quantised_layers

_LONG = 32  # iterations; unrolling more takes long, and gives code that nobody can read
_JOINS = {getattr(torch, name) for name in syntax.JOINS}


class FoundLoop(BaseException):
    """Ends a trace that is about to unroll a loop. The model's code must not catch it."""

    def __init__(self, frame: FrameType, place: str) -> None:
        super().__init__(place)
        self.scope, self.code, self.place = frame.f_globals, frame.f_code, place


class Style(enum.Enum):
    """The ways to trace the loops, in the order in which they are tried."""

    ALSO_FIXED = enum.auto()  # long loops of a fixed count stay too, beside one over a free size
    PLAIN = enum.auto()
    PEELED = enum.auto()  # the first iteration is traced apart


@dataclass
class _Finished:
    """A traced loop, and the two items that it added to each list."""

    count: Any
    boundary: Tensor
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    is_comprehension: bool = False  # whose list has not been seen yet


class LoopMode(TorchFunctionMode):
    """Inside, `range` of a free size is traced as a loop, in the modules of those `found`.

    In any other module it raises `FoundLoop`.
    """

    def __init__(self, found: list[FoundLoop], style: Style) -> None:
        super().__init__()
        self._scopes, self._peels = [loop.scope for loop in found], style is Style.PEELED
        self._functions = [loop.code for loop in found if style is Style.ALSO_FIXED]
        self.has_fixed_loops = False
        self._finished: list[_Finished] = []
        self._is_inside = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter the mode, and replace `range` until the end."""
        as_number = torch.SymInt.__index__
        uninteresting_files().add(__file__)  # or PyTorch would place the model's guards here

        def index(size: torch.SymInt) -> int:
            frame = sys._getframe(1)
            if _may_loop(frame) and _is_free(size) and (site := syntax.site_of(frame)):
                raise FoundLoop(frame, site.place)
            return as_number(size)

        with replaced(torch.SymInt, "__index__", index), contextlib.ExitStack() as stack:
            stack.enter_context(self)
            for scope in self._scopes:
                scope["range"] = self._range
                stack.callback(scope.pop, "range")
            yield
        if self._is_inside:
            raise IrregularLoop("is left before its end")

    def _range(self, *bounds: Any) -> Any:
        is_free = any(map(_is_free, bounds))
        frame = sys._getframe(1)
        may_stay = not is_free and frame.f_code in self._functions and not self._is_inside
        is_long = may_stay and len(builtins.range(*bounds)) > _LONG
        if not (is_free or is_long) or (site := syntax.site_of(frame)) is None:
            return builtins.range(*bounds)
        self.has_fixed_loops |= is_long
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        step = int(step)
        span = stop - start if step > 0 else start - stop
        count = (span + abs(step) - 1) // abs(step)
        return _Range(lambda *args: self._iterations(site, *args), start, step, count)

    def _iterations(self, site: syntax.Site, start: Any, step: int, count: Any) -> Iterator[Any]:
        if self._is_inside:
            raise IrregularLoop("holds another loop over a free size")
        frame, self._is_inside = sys._getframe(1), True
        if self._peels and count > 0:
            yield start
            start, count = start + step, count - 1
        if count > 0:  # a guard, so that the sizes without an iteration are checked
            moments, boundary = [], torch.empty(0)
            for number in range(3):
                moments.append(Variables(frame.f_locals))
                state = moments[-1].tensors()
                boundary = BOUNDARY([*state.values()], json.dumps([*state]), count, boundary)
                if number < 2:
                    index = boundary.item()
                    torch._check(index >= 0)
                    torch._check(index < count)
                    yield start + index * step
            self._finished.append(_finish(site, _Finished(count, boundary), *moments))
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__setitem__:
            self._look_ahead(syntax.caller())
        if func in _JOINS and args and self._finished:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            if parts := self._parts(list(args[0]), dim, func is torch.stack):
                return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        if func is Tensor.__setitem__ and self._is_inside:
            x, index, value = args
            if (view := _view(x, index if type(index) is tuple else (index,))) is not None:
                view.copy_(value) if torch.is_tensor(value) else view.fill_(value)
                return None
        return func(*args, **kwargs)

    def _look_ahead(self, frame: FrameType) -> None:
        """End the trace early, since a fixed loop that fills a tensor is slow to unroll."""
        if _may_loop(frame) and (place := syntax.loop_ahead(frame, _is_free)):
            raise FoundLoop(frame, place)

    def _parts(self, items: list[Tensor], dim: int, is_stack: bool) -> list[Tensor] | None:
        """What to concatenate instead of joining `items`, or None if no loop made any of them."""
        if (last := self._finished[-1]).is_comprehension:
            last.is_comprehension, last.pairs = False, [(items[-2], items[-1])]
        loops = {(id(a), id(b)): loop for loop in self._finished for a, b in loop.pairs}
        if not any((id(a), id(b)) in loops for a, b in itertools.pairwise(items)):
            return None
        parts = []
        while items:
            if loop := loops.get(tuple(map(id, items[:2]))):  # type: ignore[arg-type]
                parts.append(_gathered(loop, items.pop(0), items.pop(0), dim, is_stack))
            else:
                parts.append(items.pop(0).unsqueeze(dim) if is_stack else items.pop(0))
        return parts


@dataclass
class _Range:
    iterations: Callable[[Any, int, Any], Iterator[Any]]
    start: Any
    step: int
    count: Any

    def __iter__(self) -> Iterator[Any]:
        return self.iterations(self.start, self.step, self.count)

    def __reversed__(self) -> Iterator[Any]:
        return self.iterations(self.start + (self.count - 1) * self.step, -self.step, self.count)


def _view(x: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """`x[index]` for numbers and slices. PyTorch cannot assign to one with an unknown number."""
    if not all(item is ... or type(item) in (int, torch.SymInt, slice) for item in index):
        return None
    axis = 0
    for place, item in enumerate(index):
        if item is ...:
            axis = x.ndim - (len(index) - place - 1)
        elif isinstance(item, slice):
            if any(bound is not None for bound in (item.start, item.stop, item.step)):
                step = 1 if item.step is None else item.step
                x = torch.ops.aten.slice(x, axis, item.start, item.stop, step)
            axis += 1
        else:
            x = x.select(axis, item)
    return x


def _always_runs(count: int | torch.SymInt) -> bool:
    """Whether the count is positive, given that each free size is."""
    if isinstance(count, int):
        return count > 0
    ranges = dict.fromkeys(count.node.expr.free_symbols, ValueRanges(1, int_oo))
    return not free_unbacked_symbols(count) and bool(bound_sympy(count.node.expr, ranges).lower > 0)


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _may_loop(frame: FrameType) -> bool:
    """Whether the frame runs code of the model that calls the built-in `range`."""
    is_built_in = "range" in frame.f_code.co_names and "range" not in frame.f_globals
    is_stand_in = frame.f_globals is vars(quantised_layers)  # which take the place of model code
    return is_built_in and (is_stand_in or not syntax.is_library(frame))


def _finish(
    site: syntax.Site, loop: _Finished, before: Variables, between: Variables, after: Variables
) -> _Finished:
    """Check that Python's own state is the same after each iteration, but for lists to stack."""
    if changed := after.changed_since(between):
        raise IrregularLoop(f"changes {changed}, which is no tensor")
    for name in after.grown_since(between):
        items = after.lists[name]
        lengths = [len(moment.lists.get(name, items)) for moment in (before, between)]
        if lengths != [len(items) - 2, len(items) - 1] or items[-2] is items[-1]:
            raise IrregularLoop(f"does not add one new item to {name} in each iteration")
        if not site.is_only_joined(name):
            raise IrregularLoop(f"fills the list {name}, which is not just stacked")
        loop.pairs.append((items[-2], items[-1]))
    loop.is_comprehension = site.is_comprehension
    if site.is_comprehension and not site.is_joined_comprehension():
        raise IrregularLoop("makes a list that is not just stacked")
    return loop


def _gathered(loop: _Finished, first: Tensor, second: Tensor, dim: int, is_stack: bool) -> Tensor:
    """The items of all iterations, joined as `stack` or `cat` would."""
    dim %= second.ndim + is_stack
    shape = list(second.shape)
    varying = [axis for axis, size in enumerate(shape) if free_unbacked_symbols(size)]
    if not varying and _always_runs(loop.count):  # else ONNX would not know the empty shape
        # The reshape tells shape inference how many items there are.
        items = STACKED(first, second, loop.boundary, loop.count).reshape(loop.count, *shape)
        items = items.movedim(0, dim) if dim else items
        return items if is_stack else items.flatten(dim, dim + 1)
    if varying and (is_stack or varying != [dim]):
        raise IrregularLoop("gives items whose shapes may differ")
    if is_stack:
        first, second = first.unsqueeze(dim), second.unsqueeze(dim)
    empty = torch.empty([*second.shape[:dim], 0, *second.shape[dim + 1 :]], dtype=second.dtype)
    return JOINED(first, second, loop.boundary, empty, dim)
