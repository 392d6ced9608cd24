"""Evaluates one TorchScript operator on tensors, lists and numbers that may be free sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_DTYPE_CODES = {dtype: torch.ops.prim.dtype(torch.empty(0, dtype=dtype)) for dtype in _DTYPES}
_INTEGERS = int, torch.SymInt


@dataclass(frozen=True)
class _Number:
    """A scalar tensor whose value is known. `torch.jit.trace` computes sizes with these."""

    value: Any
    tensor: torch.Tensor | None = None  # if it is one of the script's constants

    def as_tensor(self) -> torch.Tensor:
        if self.tensor is not None:
            return self.tensor
        is_flag = isinstance(self.value, bool | torch.SymBool)
        dtype = torch.int64 if isinstance(self.value, _INTEGERS) else torch.float64
        return torch.scalar_tensor(self.value, dtype=torch.bool if is_flag else dtype)


def constant(value: Any) -> Any:
    """A constant of the script, in the form that `evaluate` takes."""
    if torch.is_tensor(value) and not value.ndim and value.dtype in (torch.int64, torch.float64):
        return _Number(value.item(), value)
    return value


def as_tensors(result: Any) -> Any:
    """Turn the scalars in a result of `evaluate` back into tensors."""
    return pytree.tree_map_only(_Number, _Number.as_tensor, result)


def evaluate(kind: str, schema: Any, inputs: list[Any]) -> Any:
    """The operator's result, or `NotImplemented`."""
    name = kind.partition("::")[2]
    if kind in _ON_ANYTHING:
        return _ON_ANYTHING[kind](*inputs)
    if not isinstance(schema, torch.FunctionSchema):
        return NotImplemented
    if not any(isinstance(x, torch.Tensor | _Number) for x in inputs):
        if name in _ON_PLAIN_VALUES and str(schema.returns[0].type) != "Tensor":
            return _ON_PLAIN_VALUES[name](*inputs)
    elif (size := _size_arithmetic(name, inputs)) is not None:
        return _Number(size)
    elif name in ("add", "sub", "mul", "div") and _is_float_tensor(inputs[0]):
        inputs = [x.value if isinstance(x, _Number) else x for x in inputs]
    if schema.is_mutable and not isinstance(inputs[0], torch.Tensor):
        return NotImplemented  # the operator would change a copy of the list or the number
    packet = getattr(getattr(torch.ops, kind.partition("::")[0]), name)
    pairs = list(zip(schema.arguments, as_tensors(inputs), strict=True))
    placed = [x for parameter, x in pairs if not parameter.kwarg_only]
    named = {parameter.name: x for parameter, x in pairs if parameter.kwarg_only}
    return getattr(packet, schema.overload_name or "default")(*placed, **named)


def _is_float_tensor(x: Any) -> bool:
    return torch.is_tensor(x) and x.ndim > 0 and x.is_floating_point()


def _size_arithmetic(name: str, inputs: Sequence[Any]) -> Any:
    numbers = [x.value if isinstance(x, _Number) else x for x in inputs]
    if name == "div" and numbers[2:] in (["floor"], ["trunc"]):
        name, mode = "floor_divide", numbers.pop()
        if mode == "trunc" and not all(map(_is_natural, numbers)):
            return None
    if name in _ON_SIZES and all(isinstance(x, _INTEGERS) for x in numbers):
        return _ON_SIZES[name](*numbers)
    return None


def _is_natural(number: Any) -> bool:
    return isinstance(number, _INTEGERS) and statically_known_true(number >= 0)


def _number(x: Any) -> Any:
    return x.value if isinstance(x, _Number) else x.item() if torch.is_tensor(x) else x


def _truth(x: Any) -> Any:
    number = _number(x)
    return number if isinstance(number, bool | torch.SymBool) else number != 0


def _equal(a: Any, b: Any) -> Any:
    """Compare without branching, which Python's `==` would do on lists of free sizes."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and functools.reduce(operator.and_, map(_equal, a, b), True)
    return a == b


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *items: functools.reduce(choose, items if len(items) > 1 else items[0])


def _size(x: Any, axis: int | None = None) -> Any:
    shape = as_tensors(x).shape
    return list(shape) if axis is None else shape[axis]


def _interpolate(x: torch.Tensor, size: Any, factor: Any, *settings: Any) -> torch.Tensor:
    """Unlike `F.interpolate`, the script's own recomputes the scale unless it is told not to."""
    mode, corners, recomputes, *antialias = settings
    is_whole = all(float(n).is_integer() for n in pytree.tree_leaves(factor or []))
    recomputes = not is_whole and recomputes is not False
    return F.interpolate(x, size, factor, mode, corners, recomputes, *antialias)


def _raise(message: str, *kind: Any) -> None:
    raise RuntimeError(message)


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": list,
    "prim::TupleUnpack": list,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda x: x,
    "prim::RaiseException": _raise,
    "prim::NumToTensor": _Number,
    "prim::dtype": lambda x: _DTYPE_CODES[as_tensors(x).dtype],
    "prim::device": lambda x: torch.device("cpu"),
    "prim::is_nested": lambda x: False,
    "aten::warn": lambda *message: None,
    "aten::format": lambda text, *parts: text.format(*parts),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": torch.sym_not,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::list": list,
    "aten::len": lambda x: x.shape[0] if torch.is_tensor(x) else len(x),
    "aten::size": _size,
    "aten::dim": lambda x: len(_size(x)),
    "aten::numel": lambda x: math.prod(_size(x)),
    "aten::Int": lambda x: torch.sym_int(_number(x)),
    "aten::Float": lambda x: torch.sym_float(_number(x)),
    "aten::Bool": _truth,
    "aten::ScalarImplicit": _number,
    "aten::IntImplicit": _number,
    "aten::FloatImplicit": _number,
    "aten::__interpolate": _interpolate,
    "aten::_convolution": lambda *operands: torch.ops.aten.convolution(*operands[:9]),
}
_ON_PLAIN_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "eq": _equal,
    "ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "slice": lambda items, start, end, step: items[start:end:step],
}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "detach": lambda a: a,
}
