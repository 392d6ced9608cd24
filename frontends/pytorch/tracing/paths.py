"""Traces a `forward` that branches on a tensor's values, by running it once for each path.

All runs go into one trace, and a `choose` operator picks between their results. `joining` later
merges what the paths share, and turns the choices into Ifs. A path that raises an exception is left
out, since a graph cannot raise.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    uninteresting_files,
)
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError
from irconv.core.host.patching import replaced
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.aten.helpers import always, is_traced
from irconv.frontends.pytorch.failures import model_line

MOST_PATHS = 16
MOST_TESTS = 64  # on one path; most are checks whose other side raises
ADVICE = (
    "Write it with torch.where or torch.while_loop, or save the model with torch.jit.script and "
    "give that file."
)

_TESTS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), lambda x: x),
    **dict.fromkeys(
        (Tensor.allclose, torch.allclose),
        lambda *args, **named: torch.isclose(*args, **named).all(),
    ),
}
_DRAWS = torch.rand, torch.randn, torch.randint, torch.bernoulli, Tensor.bernoulli_, Tensor.uniform_
_MACHINERY = "__torch_function__", "__bool__", "_decide", "_truth"


@torch.library.custom_op("irconv::begin_path", mutates_args=())
def _begin_path(x: Tensor) -> Tensor:
    return x.clone()


@torch.library.custom_op("irconv::choose", mutates_args=())
def _choose(condition: Tensor, if_true: Tensor, if_false: Tensor, branch: int) -> Tensor:
    return (if_true if condition else if_false).clone()


@_choose.register_fake
def _(condition: Tensor, if_true: Tensor, if_false: Tensor, branch: int) -> Tensor:
    unknown, pairs = torch.library.get_ctx().new_dynamic_size, (if_true.shape, if_false.shape)
    return if_true.new_empty(
        [a if always(a == b) else unknown() for a, b in zip(*pairs, strict=True)]
    )


_begin_path.register_fake(torch.empty_like)
BEGIN = torch.fx.node.has_side_effect(torch.ops.irconv.begin_path.default)  # a run's own input
CHOOSE = torch.ops.irconv.choose.default  # the results of one branch share its number


def are_needed(error: BaseException | None) -> bool:
    """Whether a trace failed because the model's code read a tensor's values."""
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = error.__cause__
    return error is not None


def run_lazily(target: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
    """Evaluate one call of such a program. An error becomes its result, until a path needs it."""
    if target is CHOOSE and not isinstance(args[0], Exception):
        return args[1] if args[0] else args[2]
    for item in pytree.tree_leaves((args, kwargs)):
        if isinstance(item, Exception):
            return item
    try:
        return call()
    except (RuntimeError, IndexError) as error:
        return error


def are_in(program: ExportedProgram) -> bool:
    """Whether the program holds several runs of `forward`."""
    return bool(program.graph.find_nodes(op="call_function", target=BEGIN))


@contextlib.contextmanager
def exploring(module: nn.Module) -> Iterator[None]:
    """Inside, a call of the module takes every path. Its results must be a flat tuple."""
    call = module._call_impl

    def explore(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            placed, named = pytree.tree_map_only(Tensor, _begin_path, (args, kwargs))
            snapshot = eager.Snapshot(module, skip=torch.is_tensor)
            running = get_proxy_mode().tracer.module_stack  # type: ignore[union-attr]
            depth = len(running)
            try:
                return call(*placed, **named)
            finally:
                snapshot.restore()
                while len(running) > depth:  # the tracer does not leave a module that raises
                    running.popitem()

        with replaced(module, "_call_impl", call):
            outcome = _Explorer(run).outcome([])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with replaced(module, "_call_impl", explore):
        yield


class _Test(NamedTuple):
    condition: Tensor
    code: CodeType  # of the function that tests it
    place: str


class _Run(torch.overrides.TorchFunctionMode):
    """Answers the tests of one run: first with the given decisions, and then with False."""

    def __init__(self, decisions: Sequence[bool]) -> None:
        super().__init__()
        self.decisions = list(decisions)
        self.tests: list[_Test] = []
        self._answers: dict[Any, tuple[Any, bool]] = {}  # a flag that is tested again
        # A test of random numbers alone, as in LayerDrop, is no branch on the data.
        self._drawn: dict[int, Tensor] = {}
        self._drawn_symbols: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = list(filter(torch.is_tensor, args))
        if func in _DRAWS or (tensors and all(id(x) in self._drawn for x in tensors)):
            if torch.is_tensor(result := func(*args, **(kwargs or {}))):
                self._drawn[id(result)] = result
            elif func is Tensor.item:
                self._drawn_symbols.update(free_unbacked_symbols(result))
            return result
        if func in _TESTS and any(map(is_traced, args)):
            x = _TESTS[func](*args, **(kwargs or {}))
            key = id(x), 0 if x.is_inference() else x._version
            return self._decide(
                key, x, lambda: (x if x.dtype == torch.bool else x != 0).reshape(())
            )
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Also answer tests of numbers that come from a tensor, as in `x.max().item() > 1`."""
        stock = torch.SymBool.__bool__
        uninteresting_files().add(__file__)  # or PyTorch would place the model's guards here

        def _truth(flag: Any) -> bool:
            try:
                return stock(flag)
            except GuardOnDataDependentSymNode:
                is_drawn = self._drawn_symbols.issuperset(free_unbacked_symbols(flag))
                if is_drawn or not model_line(_summary(_tester())):
                    raise
            return self._decide(
                flag.node.expr, flag, lambda: torch.scalar_tensor(flag, dtype=torch.bool)
            )

        with self, replaced(torch.SymBool, "__bool__", _truth):
            yield

    def _decide(self, key: Any, tested: Any, condition: Callable[[], Tensor]) -> bool:
        if key not in self._answers:
            tester = _tester()
            frames = (_summary(frame) for frame, _ in traceback.walk_stack(tester))
            place = next(filter(None, map(model_line, frames)), "forward")
            if len(self.tests) == MOST_TESTS:
                raise _too_many([*self.tests, _Test(tested, tester.f_code, place)])
            self.tests.append(_Test(condition().clone(), tester.f_code, place))
            self.decisions += [False] * (len(self.tests) - len(self.decisions))
            self._answers[key] = tested, self.decisions[len(self.tests) - 1]
        return self._answers[key][1]

    def is_rejection(self, error: Exception) -> bool:
        """Whether a `raise` or an `assert` ended the path, and not a failure to trace it."""
        last: Any = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        if not self.tests or dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
            return False
        is_own = code is self.tests[-1].code or model_line(_summary(last.tb_frame))
        return bool(is_own) and error.__context__ is None


class _Explorer:
    def __init__(self, forward: Callable[[], Any]) -> None:
        self._forward = forward
        self._paths = self._runs = 0

    def outcome(self, decisions: list[bool]) -> Any:
        """The results of all paths that start with these decisions, or what they all raise."""
        run, self._runs = _Run(decisions), self._runs + 1
        try:
            with run.answering():
                result = self._forward()
            self._paths += 1
        except Exception as error:
            if not run.is_rejection(error):
                raise
            result = error
        if self._paths > MOST_PATHS or self._runs > MOST_PATHS + MOST_TESTS:
            raise _too_many(run.tests)
        for index in reversed(range(len(decisions), len(run.tests))):
            number = self._runs
            other = self.outcome([*run.decisions[:index], True])
            result = _chosen(run.tests[index], other, result, number)
        return result


def _chosen(test: _Test, if_true: Any, if_false: Any, number: int) -> Any:
    if isinstance(if_true, Exception) or isinstance(if_false, Exception):
        return if_false if isinstance(if_true, Exception) else if_true
    if len(if_true) != len(if_false) or not all(map(_are_alike, if_true, if_false)):
        raise SourceError(
            f"forward branches on a tensor's values (at {test.place}), and the two sides return "
            "different kinds of results.\nReturn tensors of equal ranks and dtypes on both."
        )
    pairs = zip(if_true, if_false, strict=True)
    return tuple(
        _choose(test.condition, a, b, number) if torch.is_tensor(a) else a for a, b in pairs
    )


def _are_alike(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) and torch.is_tensor(b):
        return (a.ndim, a.dtype) == (b.ndim, b.dtype)
    return not (torch.is_tensor(a) or torch.is_tensor(b)) and always(a == b)


def _too_many(tests: Sequence[_Test]) -> SourceError:
    places = [test.place for test in tests]
    if places.count(most := max(places, key=places.count)) > 1:
        return SourceError(f"forward loops on a tensor's values (at {most}).\n{ADVICE}")
    return SourceError(
        f"forward branches on a tensor's values (at {', '.join(places[:5])}), which gives more "
        f"than {MOST_PATHS} paths.\n{ADVICE}"
    )


def _tester() -> Any:
    """The frame whose code is testing a condition now."""
    frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame.f_code.co_name in _MACHINERY:
        frame = frame.f_back
    return frame


def _summary(frame: Any) -> traceback.FrameSummary:
    return traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, "", lookup_line=False)
