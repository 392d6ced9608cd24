"""The table of irconv's own translations, and the helpers that its entries share.

An entry takes the operator's arguments in the order of its ATen schema, and has one of three forms:

- A `@decomposition` is PyTorch code. It is traced, and the operators that it calls are translated
  in turn. It must not write to a tensor, or branch on a size that may be free.
- A `@translation` gets ONNX values, and emits nodes through `op`.
- An `@expansion` is PyTorch code too, but takes the place of a Python function, with that one's
  arguments, while the model is captured. It is for those that `torch.export` cannot trace.

An entry that returns `NotImplemented` leaves that call to PyTorch's decomposition or onnxscript's
translation. One that raises `Refusal` stops the build.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Entry = Callable[..., Any]
Size = Any  # an int, or a torch.SymInt if it is free
Value = Any  # an ONNX value, or a Python number in its place

aten, prims = torch.ops.aten, torch.ops.prims
op: Any = onnxscript.opset18

DECOMPOSITIONS: dict[Any, Entry] = {}
TRANSLATIONS: dict[Any, Entry] = {}
EXPANSIONS: dict[Any, Entry] = {}


class Refusal(Exception):
    """This use of the operator has no exact translation. The message completes "it has ..."."""


def decomposition(*operators: Any) -> Callable[[Entry], Entry]:
    """Register PyTorch code that computes these operators from others."""
    return _registering(DECOMPOSITIONS, operators)


def translation(*operators: Any) -> Callable[[Entry], Entry]:
    """Register a function that emits the ONNX nodes for these operators."""
    return _registering(TRANSLATIONS, operators)


def expansion(*functions: Any) -> Callable[[Entry], Entry]:
    """Register PyTorch code that is traced instead of these functions."""
    return _registering(EXPANSIONS, functions)


def _registering(table: dict[Any, Entry], operators: Sequence[Any]) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        for operator in operators:
            is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
            overload = operator.default if is_packet else operator
            assert overload not in table, f"{overload} has two entries"
            table[overload] = entry
        return entry

    return register


def always(condition: Any) -> bool:
    """Whether a condition on sizes holds at every size. Unlike `bool`, this adds no guard."""
    return statically_known_true(condition)


def is_fixed(*sizes: Size) -> bool:
    """Whether none of these sizes is free."""
    return all(isinstance(size, int) for size in sizes)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether two shapes are equal at every size."""
    return len(first) == len(second) and all(
        always(a == b) for a, b in zip(first, second, strict=True)
    )


def per_axis(setting: int | Sequence[int], count: int) -> list[int]:
    """A window's setting for each spatial axis. ATen lets one number stand for all."""
    items = [setting] if isinstance(setting, int) else list(setting)
    return items * count if len(items) == 1 else items


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """The tensor with enough trailing axes to broadcast along `axis` of one of that rank."""
    for _ in range(rank - 1 - axis % rank):
        vector = vector.unsqueeze(-1)
    return vector


def positions(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Each element's index on one axis, in a shape that broadcasts against `x`."""
    return along(torch.arange(x.shape[axis]), axis, x.ndim)


def floating(x: torch.Tensor) -> torch.Tensor:
    """Integers and booleans as float32, which is how PyTorch's real functions take them."""
    return x if x.is_floating_point() or x.is_complex() else x.float()


def promoted(first: Any, second: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Two operands, each a tensor or a number, as tensors of their common dtype."""
    dtype = torch.result_type(first, second)
    a, b = (
        x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype)
        for x in (first, second)
    )
    return a, b


def constant(contents: Any, dtype: ir.DataType) -> Value:
    """An ONNX constant of exactly this dtype. A bare Python float would pass through float32."""
    return op.Constant(value=ir.tensor(contents, dtype=dtype))
