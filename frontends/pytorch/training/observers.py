"""Observes what a trace does not record: the gradient mode, custom functions and tensor hooks."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.tracing import upcasts
from irconv.frontends.pytorch.training import gradients
from irconv.frontends.pytorch.training.markers import Findings

aten = torch.ops.aten

IN_STOCK_LAYER = "irconv.in_stock_layer"  # an annotation
STOCK_LAYERS = frozenset(  # the code of layers that only pass their mode to one operator
    layer.forward.__code__
    for layer in (
        *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
        *(nn.AlphaDropout, nn.FeatureAlphaDropout, nn.BatchNorm1d, nn.GRU, nn.LSTM, nn.RNN),
    )
)

_ADDING = Tensor.add_, Tensor.__iadd__, aten.add_.Scalar, aten.add_.Tensor
_CALLED = "irconv.called"  # an annotation of all nodes that the model's own calls made
_IN_CHECKPOINT = "irconv.in_checkpoint"  # an annotation
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # C++ from PyTorch 2.14 on
HOOKING = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook
_COMPARISONS = {  # with whether a small number on the left makes it true
    **dict.fromkeys((torch.lt, Tensor.lt, Tensor.__lt__, torch.le, Tensor.le, Tensor.__le__), True),
    **dict.fromkeys(
        (torch.gt, Tensor.gt, Tensor.__gt__, torch.ge, Tensor.ge, Tensor.__ge__), False
    ),
}


class ModulePaths:
    """Tells which module's code is running."""

    def __init__(self, root: nn.Module) -> None:
        # The tracer may wrap a module in a proxy, which shares its tables.
        self._modules = {id(part._parameters): (path, part) for path, part in root.named_modules()}
        self._root = "", root

    def innermost(self, frames: Iterator[FrameType]) -> tuple[str, nn.Module]:
        """The path and the module of the innermost frame in the model. That frame comes first."""
        for frame in frames:
            if frame.f_code.co_varnames[:1] == ("self",):
                holder = frame.f_locals.get("self")
                if isinstance(holder, nn.Module) and id(holder._parameters) in self._modules:
                    return self._modules[id(holder._parameters)]
        return self._root

    def running(self) -> tuple[str, nn.Module]:
        """The path and the module whose code is running now."""
        return self.innermost(_frames())


class Observer(torch.overrides.TorchFunctionMode):
    """Inside, BatchNorm neither counts batches nor checks their size, and hooks are only noted."""

    def __init__(self, root: nn.Module, findings: Findings) -> None:
        super().__init__()
        self._paths, self._findings = ModulePaths(root), findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # in `torch.cond` and other higher-order operators
            return func(*args, **kwargs)
        if func in HOOKING:
            self._findings.unsupported(self._paths.running()[0], "a hook on a tensor's gradient")
            return RemovableHandle(collections.OrderedDict())
        if func in _ADDING and not args[0].is_floating_point():
            _, part = self._paths.running()
            is_counter = args[0] is part._buffers.get("num_batches_tracked")
            if is_counter and hasattr(part, "running_mean"):
                return args[0]
        if func is F.batch_norm:
            given = inspect.signature(func).bind(*args, **kwargs)
            given.apply_defaults()
            x, mean, variance, weight, bias, *settings = given.args
            func, kwargs = torch.batch_norm, {}
            args = x, weight, bias, mean, variance, *settings, False
        if func in (torch.batch_norm, aten.batch_norm.default):
            args = *args[:3], *map(self._statistic, args[3:5]), *args[5:]
        return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _statistic(self, tensor: Tensor | None) -> Tensor | None:
        return tensor


@contextlib.contextmanager
def tracing(root: nn.Module, findings: Findings) -> Iterator[None]:
    """Annotate the nodes of a trace. Gradients are enabled, whatever irconv's caller has set."""
    with torch.enable_grad(), _TraceObserver(root, findings):
        yield


class _TraceObserver(Observer):
    def __init__(self, root: nn.Module, findings: Findings) -> None:
        super().__init__(root, findings)
        self._is_on = True  # whether gradients are on, outside any autograd.Function
        self._draws: list[Tensor] = []  # single uniform numbers
        self._certain: list[tuple[Tensor, bool]] = []

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.__bool__:
            for condition, outcome in self._certain:
                if condition is args[0]:
                    return outcome
        self._note_flags(func, args, kwargs)
        function, caller = _function()
        if func is torch._C._set_grad_enabled and _is_entering_checkpoint(function):
            return func(self._is_on)  # its backward pass runs the code again, as it is outside
        if function in (None, CheckpointFunction):
            is_on = args[0] if func is torch._C._set_grad_enabled else torch.is_grad_enabled()
            if function is None or is_on or not _is_in_checkpoint_code():
                self._is_on = is_on and not torch.is_inference_mode_enabled()
        notes: dict[str, Any] = {_CALLED: True, graphs.WITHOUT_GRADIENT: not self._is_on}
        notes[IN_STOCK_LAYER] = any(frame.f_code in STOCK_LAYERS for frame in _frames())
        if function is CheckpointFunction:
            notes[_IN_CHECKPOINT] = True
        elif function is not None:
            path, _ = self._paths.innermost(_frames(caller))
            notes[gradients.FUNCTION] = path, f"the custom backward of {function.__name__}"
        with upcasts.annotating(notes):
            result = func(*args, **kwargs)
        self._note_draws(func, args, result)
        return result

    def _note_flags(self, func: Any, args: Any, kwargs: Any) -> None:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._findings.unsupported(self._paths.running()[0], gradients.UNSEEN_WRITE)
        elif func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if args[0].requires_grad and not wanted:
                self._findings.unsupported(self._paths.running()[0], "a change of requires_grad")

    def _note_draws(self, func: Any, args: Any, result: Any) -> None:
        """LayerDrop's `if torch.rand([]) < rate` is no real branch at a rate of 0."""
        if func is torch.rand and result.ndim <= 1 and str(result.numel()) == "1":
            self._draws.append(result)
        elif func in _COMPARISONS and any(args[0] is draw for draw in self._draws):
            limit = args[1] if len(args) > 1 else None
            if isinstance(limit, int | float) and not 0 < limit < 1:
                self._certain.append((result, _COMPARISONS[func] == (limit >= 1)))


def annotate_autograd_nodes(graph: Graph) -> None:
    """Annotate the nodes that autograd itself adds to the results of a Function.

    It adds a view of an input that is returned unchanged, which is the only sign of that Function.
    It also detaches a checkpoint's results, because the example inputs require no gradient.
    """
    for node in graph.nodes:
        operands = node.all_input_nodes
        if graphs.annotation(node, _CALLED) or len(operands) != 1:
            continue
        is_checkpointed = graphs.annotation(operands[0], _IN_CHECKPOINT)
        if graphs.name(node).startswith("detach") and is_checkpointed:
            node.target = aten.alias.default
            graphs.annotate(node, graphs.WITHOUT_GRADIENT, False)
        elif graphs.name(node) == "view_as":
            found = graphs.module_path(node), "the custom backward of an autograd.Function"
            graphs.annotate(node, gradients.FUNCTION, found)
            graphs.annotate(node, graphs.WITHOUT_GRADIENT, False)


def _frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _function() -> tuple[Any, FrameType | None]:
    """The autograd.Function whose forward is running, and its frame. A custom one comes first."""
    if _APPLY is not None:
        found = [(frame.f_locals["cls"], frame) for frame in _frames() if frame.f_code is _APPLY]
    else:
        owners = dict(_forwards(torch.autograd.Function))
        found = [(owners[x.f_code], x) for x in _frames() if x.f_code in owners]
    custom = [pair for pair in found if pair[0] is not CheckpointFunction]
    return (custom or found)[-1] if found else (None, None)


def _forwards(base: Any) -> Iterator[tuple[Any, type]]:
    """The code of each subclass's own `forward`, with the subclass."""
    for kind in base.__subclasses__():
        if "forward" in vars(kind):
            yield getattr(inspect.unwrap(vars(kind)["forward"]), "__code__", None), kind
        yield from _forwards(kind)


def _caller() -> FrameType:
    """The innermost frame that is not part of a mode or of `no_grad`."""
    return next(
        frame
        for frame in _frames()
        if frame.f_code.co_name != "__torch_function__"
        and frame.f_globals.get("__name__") not in (__name__, "torch.autograd.grad_mode")
    )


def _is_in_checkpoint_code() -> bool:
    return _caller().f_globals.get("__name__") == CheckpointFunction.__module__


def _is_entering_checkpoint(function: Any) -> bool:
    return function is CheckpointFunction and _is_in_checkpoint_code()
